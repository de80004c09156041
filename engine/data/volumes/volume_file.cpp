#include "engine/data/volumes/volume_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <system_error>

#include "base/error.h"
#include "engine/data/image.h"
#include "engine/data/masks/image_volume.h"
#include "engine/data/volumes/mask_stream.h"
#include "engine/data/volumes/meta_image.h"
#include "engine/data/volumes/nifti.h"
#include "engine/data/volumes/nrrd.h"

namespace traind {
namespace {

constexpr int64_t kMaxChannels = 1024;
constexpr std::string_view kNpyMagic = "\x93NUMPY";

// A box is turned round this many planes at a time, so that whole cache lines are written.
constexpr int64_t kPlanesAtOnce = 16;
// The values that one read takes from a plane. It is no power of two, which would put all planes in one cache set.
constexpr int64_t kRun = 8192 + 16;
// Passing over the rest of a wider row costs more than another read.
constexpr int64_t kWidestSharedRow = 2048;

int64_t run_for(const Extent& size) { return std::max(kRun, std::ranges::max(size)); }

void store(float value, float& to) { to = value; }
void store(float value, uint8_t& to) { to = static_cast<uint8_t>(value); }

// A loop of its own, which the compiler vectorises for a stride of 1.
template <typename T>
void store_row(const float* from, int64_t count, T* to, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) store(from[i], to[i * stride]);
}

}  // namespace

std::string format_extent(const Extent& extent) { return fmt::to_string(fmt::join(extent, " x ")); }

void require_within_limits(const std::string& name, const std::array<double, 3>& extent, double channels) {
  if (extent[0] * extent[1] * extent[2] * channels > kMaxVoxels) {
    refuse("{} has {:.0f} voxels{}, and the limit is 2^31 ({}) in all; crop or split it", name,
           fmt::join(extent, " x "), channels > 1 ? fmt::format(" in each of {:.0f} channels", channels) : "",
           kMaxVoxels);
  }
  if (channels > kMaxChannels) refuse("{} has {:.0f} channels, and the limit is {}", name, channels, kMaxChannels);
}

int64_t VolumeFile::mask_writer_bytes() const {
  return MaskStream::kBytes + layout_.plane_voxels() * int64_t{sizeof(uint16_t)};
}

ArrayVolume::ArrayVolume(File file, bool is_prepared) : array_(std::move(file)) {
  name_ = array_.name();
  const Shape& shape = array_.shape();
  if (shape.rank() != 3 && shape.rank() != 4) {
    refuse("{} has the shape {}, and a volume's is C,D,H,W or D,H,W", name_, to_string(shape));
  }
  const int first = shape.rank() - 3;
  layout_ = {.extent = {shape[first], shape[first + 1], shape[first + 2]},
             .channels = first == 0 ? 1 : shape[0],
             .reversed = is_prepared || array_.fortran_order()};
  if (is_prepared) layout_.extent = layout_.stored();
  if (is_prepared && shape.rank() == 3) {
    layout_ = {.extent = {shape[1], 1, shape[2]}, .channels = shape[0]};
    if (!array_.is_float()) sample_type_ = array_.bytes_of(1) == 1 ? SampleType::kU8 : SampleType::kU16;
  }
  if (array_.fortran_order() && layout_.channels > 1) {
    refuse("{} has {} channels in Fortran order; save numpy.ascontiguousarray(array) instead", name_, layout_.channels);
  }
  const auto [depth, height, width] = layout_.extent;
  require_within_limits(name_, {1.0 * depth, 1.0 * height, 1.0 * width}, layout_.channels);
}

void ArrayVolume::read_next(std::span<float> values) {
  array_.read(next_, std::ssize(values), values.data());
  next_ += std::ssize(values);
}

std::unique_ptr<MaskWriter> ArrayVolume::mask_writer(File to, const LabelMap& labels) const {
  const LabelValues values = labels.values();
  write_npy_header(to, needs_two_bytes(values) ? "<u2" : "|u1", layout_.extent, layout_.reversed);
  return std::make_unique<MaskStream>(std::move(to), values, Compression::kNone);
}

int64_t ArrayVolume::scratch_bytes(const Extent& size) {
  return kPlanesAtOnce * run_for(size) * int64_t{sizeof(float)};
}

template <typename T>
void ArrayVolume::read_box(int64_t channel, const Extent& start, const Extent& size, BoxTarget<T> target,
                           std::vector<float>& scratch) const {
  Extent begin;
  Extent end;
  for (int axis = 0; axis < 3; ++axis) {
    begin[axis] = std::max<int64_t>(start[axis], 0);
    end[axis] = std::min(start[axis] + size[axis], layout_.extent[axis]);
    target.origin += (begin[axis] - start[axis]) * target.strides[axis];
  }
  begin = layout_.stored(begin);
  end = layout_.stored(end);
  Extent whole = layout_.stored();
  Extent strides = layout_.stored(target.strides);
  // An image's planes are single rows. As the rows of one plane, several are read at once.
  if (!layout_.reversed && whole[1] == 1 && whole[2] <= kWidestSharedRow) {
    for (Extent* axes : {&begin, &end, &whole, &strides}) std::swap((*axes)[0], (*axes)[1]);
  }
  const int64_t columns = end[2] - begin[2];
  const int64_t run = run_for(size);
  const int64_t rows_at_once = (run - columns) / whole[2] + 1;
  const int64_t planes_at_once = layout_.reversed ? kPlanesAtOnce : 1;
  scratch.resize(kPlanesAtOnce * run);

  for (int64_t plane = begin[0]; plane < end[0]; plane += planes_at_once) {
    const int64_t planes = std::min(planes_at_once, end[0] - plane);
    for (int64_t row = begin[1]; row < end[1]; row += rows_at_once) {
      const int64_t rows = std::min(rows_at_once, end[1] - row);
      for (int64_t p = 0; p < planes; ++p) {
        array_.read(((channel * whole[0] + plane + p) * whole[1] + row) * whole[2] + begin[2],
                    (rows - 1) * whole[2] + columns, &scratch[p * run]);
      }
      for (int64_t r = 0; r < rows; ++r) {
        const float* from = &scratch[r * whole[2]];
        T* to = target.origin + (plane - begin[0]) * strides[0] + (row + r - begin[1]) * strides[1];
        if (planes == 1) {
          store_row(from, columns, to, strides[2]);
          continue;
        }
        for (int64_t c = 0; c < columns; ++c) {
          for (int64_t p = 0; p < planes; ++p) store(from[p * run + c], to[p * strides[0] + c * strides[2]]);
        }
      }
    }
  }
}

template void ArrayVolume::read_box(int64_t, const Extent&, const Extent&, BoxTarget<float>, std::vector<float>&) const;
template void ArrayVolume::read_box(int64_t, const Extent&, const Extent&, BoxTarget<uint8_t>,
                                    std::vector<float>&) const;

void write_npy_header(File& file, std::string_view dtype, std::span<const int64_t> shape, bool fortran_order) {
  constexpr int kTextBytes = 118;  // The elements then start at byte 128.
  const std::string text = fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': ({})}}", dtype,
                                       fortran_order ? "True" : "False", fmt::join(shape, ", "));
  const std::string header =
      fmt::format("{}{:c}{:c}{:c}{:c}{:<{}}\n", kNpyMagic, 1, 0, kTextBytes, 0, text, kTextBytes - 1);
  file.write(std::as_bytes(std::span(header)));
}

std::unique_ptr<VolumeFile> open_volume(const File& file, int64_t channels, const Source* source) {
  if (is_image(file)) return open_image_volume(file, channels);
  std::string start(std::min<int64_t>(file.size(), 256), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(start)));
  if (start.starts_with(kNpyMagic)) return std::make_unique<ArrayVolume>(file.share());
  if (start.starts_with(NrrdVolume::kMagic)) return std::make_unique<NrrdVolume>(file, source);
  if (MetaImageVolume::is_start(start)) return std::make_unique<MetaImageVolume>(file, source);
  return std::make_unique<NiftiVolume>(file);
}

File nameless_file(const std::filesystem::path& folder) {
  std::string path = folder / "scratch-XXXXXX";
  const int descriptor = ::mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) {
    const int error = errno;
    fail(error == ENOSPC || error == EDQUOT ? ErrorCode::kResourceExhausted : ErrorCode::kInternal,
         "cannot create a file in {}: {}", folder.string(), std::generic_category().message(error));
  }
  ::unlink(path.c_str());
  return {descriptor, path};
}

}  // namespace traind
