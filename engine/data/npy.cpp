#include <algorithm>
#include <array>

#include "base/error.h"
#include "engine/data/augment.h"
#include "engine/data/formats.h"
#include "engine/data/npy_array.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

class Npy final : public Dataset {
 public:
  Npy(const DataRoots& roots, const fs::path& folder, bool allows_rows)
      : x_(roots.open(folder / "x.npy")), y_(roots.open(folder / "y.npy")) {
    for (const NpyArray* array : {&x_, &y_}) {
      if (array->fortran_order()) {
        refuse("{} is in Fortran order; save numpy.ascontiguousarray(array) instead", array->name());
      }
    }
    describe_inputs(allows_rows);
    describe_targets();
  }

  std::unique_ptr<SampleReader> reader(const Transform& transform) const override {
    return std::make_unique<Reader>(*this, transform);
  }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

 private:
  class Reader final : public SampleReader {
   public:
    Reader(const Npy& set, Transform transform) : set_(set), transform_(std::move(transform)) {}

    std::optional<SkippedFile> read(int64_t index, Random& random, std::span<std::byte> input,
                                    std::span<std::byte> target) override {
      set_.read_input(index, view_as<float>(input).data());
      set_.read_target(index, target);
      augment_values(transform_, random, view_as<float>(input),
                     set_.info().labels_each_voxel() ? view_as<uint8_t>(target) : std::span<uint8_t>());
      return std::nullopt;
    }

   private:
    const Npy& set_;
    Transform transform_;
  };

  Shape extents() const {
    const Shape& x = x_.shape();
    return x.rank() > 3 ? Shape(std::span(x.begin() + 2, x.end())) : Shape{1, x.rank() == 3 ? x[2] : 1};
  }

  void describe_inputs(bool allows_rows) {
    const Shape& x = x_.shape();
    if (x.rank() < (allows_rows ? 2 : 4) || x.rank() > 5) {
      refuse("{} has the shape {}, and must have the axes {}N,C,H,W or N,C,D,H,W", x_.name(), to_string(x),
             allows_rows ? "N,C or N,C,W or " : "");
    }
    if (x[0] > INT32_MAX) refuse("{} has {} samples, and the limit is {}", x_.name(), x[0], INT32_MAX);
    info_ = {.samples = x[0], .input = {DType::kF32, extents()}};
    info_.input.shape.push_back(x[1]);
    if (x.rank() > 3 && (x.back() == 1 || x.back() == 3) && x[1] > 4) {
      info_.warnings.push_back(fmt::format(
          "{} is read with its channels second, so it has {}; if they are last, save numpy.moveaxis(x, -1, 1) instead",
          x_.name(), x[1]));
    }
  }

  void describe_targets() {
    const Shape& y = y_.shape();
    if (y[0] != info_.samples) refuse("{} has {} samples, and {} has {}", x_.name(), info_.samples, y_.name(), y[0]);
    per_sample_ = y.count() / y[0];
    if (y.rank() <= 2 && y_.is_float()) {
      info_.target = {DType::kF32, {per_sample_}};
      info_.outputs = per_sample_;
      return;
    }
    if (y.rank() > 2 || per_sample_ > 1) {
      const Shape voxels = extents();
      // A mask may keep an axis of one channel.
      if (y.rank() <= voxels.rank() || per_sample_ != voxels.count() ||
          !std::equal(voxels.begin(), voxels.end(), y.end() - voxels.rank())) {
        refuse(
            "{} has the shape {}; integer labels need the shape N, or {} for each sample, and float targets N or N,K",
            y_.name(), to_string(y), to_string(voxels));
      }
      if (y_.is_float()) refuse("{} has a float for each voxel; save labels as y.astype('uint8')", y_.name());
      info_.target = {DType::kU8, {}};
    }
    read_labels(0, y.count(), info_.labels_each_voxel() ? kMaxVoxelClasses : kMaxClasses,
                [&](int32_t label) { info_.outputs = std::max<int64_t>(info_.outputs, label + 1); });
  }

  void read_input(int64_t index, float* out) const {
    const int64_t channels = x_.shape()[1];
    const int64_t voxels = extents().count();
    for (int64_t channel = 0; channel < channels; ++channel) {
      x_.read((index * channels + channel) * voxels, voxels, out + channel, channels);
    }
  }

  // Labels are checked again, since the file may have changed since the scan.
  void read_target(int64_t index, std::span<std::byte> target) const {
    if (y_.is_float()) {
      y_.read(index * per_sample_, per_sample_, view_as<float>(target).data());
    } else if (info_.labels_each_voxel()) {
      uint8_t* next = view_as<uint8_t>(target).data();
      read_labels(index * per_sample_, per_sample_, info_.outputs, [&](int32_t label) { *next++ = label; });
    } else {
      read_labels(index, 1, info_.outputs, [&](int32_t label) { store_label(label, target); });
    }
  }

  template <typename Take>
  void read_labels(int64_t first, int64_t count, int64_t classes, Take take) const {
    std::array<float, 4096> labels;  // A float holds every label below kMaxClasses exactly.
    for (const int64_t end = first + count; first < end;) {
      const int64_t part = std::min(std::ssize(labels), end - first);
      y_.read(first, part, labels.data());
      for (const float label : std::span(labels).first(part)) {
        if (label < 0 || label >= classes) {
          refuse("{} gives sample {} the label {:.0f}, out of the range 0 to {}", y_.name(), first / per_sample_, label,
                 classes - 1);
        }
        take(static_cast<int32_t>(label));
        ++first;
      }
    }
  }

  NpyArray x_;
  NpyArray y_;
  // The values of y that belong to one sample.
  int64_t per_sample_ = 0;
};

}  // namespace

std::shared_ptr<const Dataset> open_npy(const DataRoots& roots, const fs::path& folder, bool allows_rows) {
  if (roots.list(folder).empty()) refuse("{} is empty; it must hold x.npy and y.npy", folder.string());
  return std::make_shared<Npy>(roots, folder, allows_rows);
}

}  // namespace traind
