#pragma once

// What NIfTI, NRRD and MetaImage have in common: a header, and then the voxels, with the first axis fastest.

#include <bit>
#include <optional>
#include <span>
#include <string>

#include "base/error.h"
#include "engine/data/volumes/byte_stream.h"
#include "engine/data/volumes/volume_file.h"

namespace traind {

struct VoxelType {
  int bytes = 0;
  SampleType sample = SampleType::kF32;
  void (*convert)(const std::byte* from, std::span<float> to, double slope, double intercept) = nullptr;
};

// For the integers of 8 to 64 bits, float and double.
template <typename Stored>
VoxelType voxel_type();

struct VoxelEncoding {
  VoxelType type;
  // Where the stream starts in the file, and how many of its bytes precede the voxels.
  int64_t offset = 0;
  int64_t skip = 0;
  // Whether the voxels are the file's last bytes instead.
  bool is_at_end = false;
  bool is_compressed = false;
  // Whether the byte order is not the machine's.
  bool is_swapped = false;
  // Whether each voxel's channels lie together. The stream is then read once for each channel.
  bool is_interleaved = false;
  double slope = 1;
  double intercept = 0;
};

inline constexpr bool kIsLittleEndian = std::endian::native == std::endian::little;

class ScanFile : public VolumeFile {
 public:
  void read_next(std::span<float> values) final;
  bool compressed() const { return encoding_.is_compressed; }

 protected:
  explicit ScanFile(const File& file);

  // Takes the voxels from the file of this name beside the header. `ending` is that of the format's whole files.
  void detach(std::string name, const Source* source, std::string_view ending);
  // Refuses a volume that is over the limits, or that the file is too short for.
  void set_voxels(const std::array<double, 3>& extent, double channels, VoxelEncoding encoding);
  // Keeps `affine` only if it spans space.
  void set_affine(const Affine& affine);

  using Vector = std::array<double, 3>;
  // From the step along each of two or three axes, and the first voxel's place. `signs` turn their coordinates to RAS.
  // All is rounded as in NIfTI-1, so that a scan is resampled to the same grid from any format.
  void set_place(std::span<const Vector> steps, const Vector& origin, const Vector& signs);
  void set_spacing(int axis, double step);

  template <typename... Args>
  [[noreturn]] static void damaged(fmt::format_string<Args...> format, Args&&... args) {
    fail(ErrorCode::kDataLoss, format, std::forward<Args>(args)...);
  }

 private:
  void start_pass(std::span<std::byte> buffer);

  File file_;
  VoxelEncoding encoding_;
  std::optional<ByteStream> stream_;
  // The values that have been read.
  int64_t done_ = 0;
};

// The lines of text at the start of a file.
class HeaderLines {
 public:
  static constexpr size_t kMaxLength = 512;

  // `file` must outlive this.
  explicit HeaderLines(const File& file);

  // Without its line break, and cut to kMaxLength. Unset at the end of the file. Refuses a header of over 4 MiB.
  std::optional<std::string> next();
  // Of what follows the last line that was given.
  int64_t offset() const { return offset_; }

 private:
  std::string name_;
  ByteStream stream_;
  std::array<std::byte, 4096> buffer_{};
  std::span<const std::byte> unread_;
  int64_t offset_ = 0;
};

// Without white space at either end.
std::string stripped(std::string text);

// How a user turns a scan that is refused for the way that it is stored into one that is not.
std::string conversion_advice(std::string_view ending);

}  // namespace traind
