#include "engine/backends/gpu/layers/mma.h"

#include <charconv>

#include "embedded/mma.h"
#include "embedded/mma_amd.h"
#include "embedded/mma_cdna.h"
#include "embedded/mma_nvidia.h"
#include "embedded/mma_rdna.h"

namespace traind::gpu {

std::optional<MatrixFamily> matrix_family(const DeviceInfo& device, DType dtype) {
  if (dtype != DType::kBF16 && dtype != DType::kF16) return std::nullopt;
  const std::string& name = device.architecture;
  if (name.starts_with("sm_")) {
    int capability = 0;
    std::from_chars(name.data() + 3, name.data() + name.size(), capability);
    if (capability >= 80) return MatrixFamily::kNvidia;
  }
  // gfx90a's MFMA flushes subnormals, which in f16 is all below 6e-5: many weights and gradients.
  const bool is_cdna = name.starts_with("gfx942") || (name.starts_with("gfx90a") && dtype == DType::kBF16);
  if (is_cdna && device.lanes == 64) return MatrixFamily::kCdna;
  if (name.starts_with("gfx110") && device.lanes == 32) return MatrixFamily::kRdna;
  return std::nullopt;
}

Source& add_mma(Source& source, MatrixFamily family, DType dtype) {
  source.flag("kIsBf16", dtype == DType::kBF16);
  if (family == MatrixFamily::kNvidia) {
    source.code(embedded::mma_nvidia);
  } else {
    source.code(embedded::mma_amd).code(family == MatrixFamily::kCdna ? embedded::mma_cdna : embedded::mma_rdna);
  }
  return source.code(embedded::mma);
}

}  // namespace traind::gpu
