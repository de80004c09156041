#pragma once

#include <zlib.h>

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/data/volumes/volume_file.h"

namespace traind {

// zlib's stream, which also reads and writes plain files.
using GzipStream = std::unique_ptr<gzFile_s, int (*)(gzFile_s*)>;

// A NIfTI-1 or NIfTI-2 file, plain or gzipped. Its values come scaled, and the axes after the third are channels.
class NiftiVolume final : public VolumeFile {
 public:
  // Reads only the header.
  explicit NiftiVolume(const File& file);

  void read_next(std::span<float> values) override;
  std::unique_ptr<MaskWriter> mask_writer(File to, const LabelMap& labels) const override;

  bool compressed() const;

 private:
  template <typename Header>
  void read_header(int version, const File& file);
  void read_bytes(void* into, int64_t bytes);
  void require_intact() const;

  GzipStream stream_;
  // All that precedes the voxels in a mask of one byte a voxel, and of two.
  std::array<std::string, 2> mask_headers_;
  void (*convert_)(const std::byte* from, std::span<float> to, double slope, double intercept) = nullptr;
  int element_bytes_ = 0;
  bool swapped_ = false;
  double slope_ = 1;
  double intercept_ = 0;
  // The header's extensions, until they have been passed over.
  int64_t bytes_before_voxels_ = 0;
  int64_t values_left_ = 0;
};

}  // namespace traind
