#pragma once

#include <cublasLt.h>

#include "engine/backends/cuda/imports.h"
#include "engine/backends/gpu/driver.h"

namespace traind::gpu::cuda {

// cuBLASLt's kernels for matmul and pointwise convolutions. They accumulate in fp32, and never use TF32. This object
// must outlive its candidates and their kernels.
class Cublas {
 public:
  // Opens the library and returns its version. Call it before constructing a Cublas.
  static std::string load();

  Cublas(cudaStream_t stream, const GpuFeatures& disabled);

  static int64_t workspace_bytes(const Launch& launch);

  // Empty for other ops, and for an operand whose rows and columns are both strided, or overlap.
  std::vector<Candidate> candidates(const Launch& launch, int64_t workspace_bytes, const Wanted& wanted) const;

 private:
  OWNED_IMPORTED(cublasLtHandle_t, cublasLtDestroy) handle_;
  cudaStream_t stream_;
  bool uses_tensor_cores_;
};

}  // namespace traind::gpu::cuda
