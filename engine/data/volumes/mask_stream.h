#pragma once

#include <zlib.h>

#include <string_view>
#include <vector>

#include "engine/data/volumes/volume_file.h"

namespace traind {

enum class Compression { kNone, kGzip, kZlib };

// Appends a mask's values to a file, in the machine's byte order: one byte a voxel, or two if they need it.
class MaskStream final : public MaskWriter {
 public:
  // Without the bytes of a plane.
  static constexpr int64_t kBytes = 320 << 10;

  // `header` comes first, and is compressed with the voxels.
  MaskStream(File to, LabelValues values, Compression compression, std::string_view header = {});
  MaskStream(const MaskStream&) = delete;
  MaskStream& operator=(const MaskStream&) = delete;
  ~MaskStream() override;

  void write(std::span<const float> classes) override;
  void finish() override;

 private:
  void append(std::span<const std::byte> bytes, int flush);

  File file_;
  const LabelValues values_;
  const bool is_compressed_;
  z_stream stream_{};
  std::vector<std::byte> plane_;
};

}  // namespace traind
