#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "engine/data/label_map.h"
#include "engine/data/npy_array.h"
#include "engine/data/volumes/orientation.h"

namespace traind {

class Source;

// "35 x 52 x 34".
std::string format_extent(const Extent& extent);

// Refuses a volume over the limits. The sizes are doubles, as a header may claim more than an integer holds.
void require_within_limits(const std::string& name, const std::array<double, 3>& extent, double channels);

// Writes the mask of one volume to a file.
class MaskWriter {
 public:
  virtual ~MaskWriter() = default;

  // Takes the classes of the next plane, in the volume's stored order.
  virtual void write(std::span<const float> classes) = 0;
  // The file is whole once this has returned.
  virtual void finish() = 0;
};

// The narrowest of these that holds any value that a file can give.
enum class SampleType { kU8, kU16, kI16, kF32 };
// What an image's samples of this type are divided by.
inline float white_of(SampleType type) {
  if (type == SampleType::kU8) return UINT8_MAX;
  return type == SampleType::kU16 ? UINT16_MAX : 1;
}

// A volume that is read from its start to its end. A damaged file throws kDataLoss.
class VolumeFile {
 public:
  // The most that an open scan or array holds, its stack buffers included.
  static constexpr int64_t kBytes = 256 << 10;

  virtual ~VolumeFile() = default;

  const std::string& name() const { return name_; }
  // The path of the file that holds the voxels, if that is another.
  const std::string& detached_path() const { return detached_path_; }
  const VolumeLayout& layout() const { return layout_; }
  Geometry geometry() const { return {layout_.extent, spacing_, affine_}; }
  SampleType sample_type() const { return sample_type_; }
  // By which an image was turned upright. 1 is not at all.
  virtual int exif_orientation() const { return 1; }
  // An array is used as it is. Any other file is preprocessed.
  virtual bool is_array() const { return false; }
  // An image is H x 1 x W, and gives its samples divided by white_of(sample_type()).
  virtual bool is_image() const { return false; }

  virtual void read_next(std::span<float> values) = 0;
  // The most that it holds while it is read.
  virtual int64_t bytes() const { return kBytes; }

  // For a mask in this file's format, which lies in space as this file does. `to` is empty.
  virtual std::unique_ptr<MaskWriter> mask_writer(File to, const LabelMap& labels) const = 0;
  // The most that such a writer holds.
  virtual int64_t mask_writer_bytes() const;

 protected:
  std::string name_;
  std::string detached_path_;
  VolumeLayout layout_;
  Spacing spacing_{1, 1, 1};
  std::optional<Affine> affine_;
  SampleType sample_type_ = SampleType::kF32;
};

// Where the voxels of a box go: `strides` apart along D, H and W, from `origin` on.
template <typename T>
struct BoxTarget {
  T* origin;
  Extent strides;
};

// A volume in a .npy file, [C,]D,H,W, any part of which can be read.
class ArrayVolume final : public VolumeFile {
 public:
  // What an ImageWriter wrote has the axes C,W,H,D, or for an image C,H,W.
  explicit ArrayVolume(File file, bool is_prepared = false);

  bool is_array() const override { return true; }
  void read_next(std::span<float> values) override;
  std::unique_ptr<MaskWriter> mask_writer(File to, const LabelMap& labels) const override;

  // Leaves alone what lies outside the volume. For float, and for uint8_t with classes.
  template <typename T>
  void read_box(int64_t channel, const Extent& start, const Extent& size, BoxTarget<T> target,
                std::vector<float>& scratch) const;
  static int64_t scratch_bytes(const Extent& size);

 private:
  NpyArray array_;
  int64_t next_ = 0;
};

// Writes what comes before an array's elements in a .npy file. `dtype` is NumPy's code, such as "<f4".
void write_npy_header(File& file, std::string_view dtype, std::span<const int64_t> shape, bool fortran_order = false);

// Tells the format by the content, and reads only the header. An image is converted to `channels`, if that is 1 or 3.
// A header whose voxels lie in a file beside it is refused, unless `file` came from `source`, which then opens that.
std::unique_ptr<VolumeFile> open_volume(const File& file, int64_t channels = 0, const Source* source = nullptr);
// That argument for each of a case's files, if the model takes this many channels.
inline int64_t image_channels(int64_t channels, int64_t files) {
  if (files == channels) return 1;
  return files == 1 ? channels : 0;
}

// A new file to write and read, whose space is given back when it is closed.
File nameless_file(const std::filesystem::path& folder);

}  // namespace traind
