#pragma once

#include <array>
#include <memory>
#include <string>

#include "engine/data/volumes/scan_file.h"

namespace traind {

// A NIfTI-1 or NIfTI-2 file, plain or gzipped. Its values come scaled, and the axes after the third are channels.
class NiftiVolume final : public ScanFile {
 public:
  // Reads only the header.
  explicit NiftiVolume(const File& file);

  std::unique_ptr<MaskWriter> mask_writer(File to, const LabelMap& labels) const override;

 private:
  template <typename Header>
  void read_header(std::span<const char> start, int version, bool is_compressed);

  // All that precedes the voxels in a mask of one byte a voxel, and of two.
  std::array<std::string, 2> mask_headers_;
};

}  // namespace traind
