// A folder with x.npy and y.npy, read as samples are needed. It gives f32 of the stored shape. A graph that is fed
// by name has a file for each input instead of x.npy.

#include <algorithm>

#include "base/error.h"
#include "engine/data/array_set.h"
#include "engine/data/augment.h"
#include "engine/data/named_arrays.h"
#include "engine/data/npy_targets.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Grey and alpha, RGB, or RGBA.
constexpr int64_t kMostColours = 4;

// Images are often saved as N,H,W,C, which is also a valid N,C,H,W.
bool has_channels_last(const NpyArray& x, int64_t channels) {
  const Shape& shape = x.shape();
  if (shape.rank() < 4 || channels == shape[1]) return false;
  if (channels > 0) return channels == shape.back();
  if (shape.back() > kMostColours || *std::min_element(shape.begin() + 1, shape.end() - 1) <= kMostColours)
    return false;
  refuse(
      "{0} has the shape {1}, so it could have {2} channels on its last axis, or {3} on its second; set "
      "model.in_channels to {2} or to {3}",
      x.name(), to_string(shape), shape.back(), shape[1]);
}

// [D,]H,W,C.
Shape shape_of_sample(const NpyArray& x, bool allows_rows, bool channels_last) {
  const Shape& shape = x.shape();
  if (x.fortran_order()) refuse("{} is in Fortran order; save numpy.ascontiguousarray(array) instead", x.name());
  if (shape.rank() < (allows_rows ? 2 : 4) || shape.rank() > 5) {
    refuse("{} has the shape {}, and must have the axes {}N,C,H,W or N,C,D,H,W", x.name(), to_string(shape),
           allows_rows ? "N,C or N,C,W or " : "");
  }
  if (shape[0] > INT32_MAX) refuse("{} has {} samples, and the limit is {}", x.name(), shape[0], INT32_MAX);
  Shape sample = shape.rank() > 3 ? Shape(std::span(shape.begin() + (channels_last ? 1 : 2), shape.end()))
                                  : Shape{1, shape.rank() == 3 ? shape[2] : 1};
  if (!channels_last) sample.push_back(shape[1]);
  return sample;
}

class Npy final : public ArraySet {
 public:
  explicit Npy(const ScanRequest& request)
      : x_(request.source.open(request.path / "x.npy")),
        channels_last_(has_channels_last(x_, request.channels)),
        sample_(shape_of_sample(x_, request.takes_rows, channels_last_)),
        per_sample_(sample_.count()),
        y_(request.source.open(request.path / "y.npy"), request, x_.shape()[0], sample_) {
    y_.describe({DType::kF32, sample_}, info_);
    take_arrays(request.source, {&x_, &y_.array()});
  }

  std::unique_ptr<SampleReader> reader(const Transform& transform) const override {
    return std::make_unique<Reader>(*this, transform);
  }

  int32_t class_of(int64_t index) const override { return y_.class_of(index); }
  void read_targets(int64_t index, const Sample& sample) const override {
    if (!info_.schema.has(fields::kMask)) y_.read(index, sample);
  }
  uint64_t copy_key(int64_t index, Effort effort) const override {
    return copy_key_of(x_.file(), x_.offset_of(index * per_sample_), x_.bytes_of(per_sample_), effort);
  }

 private:
  class Reader final : public SampleReader {
   public:
    Reader(const Npy& set, Transform transform) : set_(set), transform_(std::move(transform)) {}

    std::optional<SkippedFile> read(int64_t index, Random& random, const Sample& sample) override {
      set_.check(index);
      set_.read_input(index, sample.view<float>(fields::kImage).data());
      set_.y_.read(index, sample);
      augment_values(transform_, random, sample.view<float>(fields::kImage), sample.view<uint8_t>(fields::kMask));
      return std::nullopt;
    }

   private:
    const Npy& set_;
    Transform transform_;
  };

  void read_input(int64_t index, float* out) const {
    if (channels_last_) return x_.read(index * per_sample_, per_sample_, out);
    const int64_t channels = x_.shape()[1];
    const int64_t voxels = per_sample_ / channels;
    for (int64_t channel = 0; channel < channels; ++channel) {
      x_.read((index * channels + channel) * voxels, voxels, out + channel, channels);
    }
  }

  NpyArray x_;
  bool channels_last_;
  Shape sample_;
  // The values of x that belong to one sample.
  int64_t per_sample_;
  NpyTargets y_;
};

bool recognises(const Source& source, const fs::path& path) {
  int arrays = 0;
  if (source.is_folder(path)) {
    source.visit(path, [&](const Source::Entry& entry) { arrays += entry.name == "x.npy" ? 1 : 0; });
  }
  return arrays > 0;
}

std::optional<Survey> survey(const Source& source, const fs::path& folder) {
  if (!recognises(source, folder)) return std::nullopt;
  const Shape shape = NpyArray(source.open(folder / "x.npy")).shape();
  if (shape.rank() < 5) return Survey{folder};
  return Survey{.train = folder, .extents = {shape.end() - 3, shape.end()}};
}

std::shared_ptr<const Dataset> scan(const ScanRequest& request) {
  if (!request.inputs.empty()) return scan_named_arrays(request);
  if (request.source.list(request.path).empty()) {
    refuse("{} is empty; it must hold x.npy and y.npy", request.path.string());
  }
  return std::make_shared<Npy>(request);
}

}  // namespace

const FormatDef& npy_format() {
  static const FormatDef format{
      .name = "npy",
      .layout = "a folder with x.npy and y.npy, or with NAME.npy for each input of a graph",
      .targets = {fields::kLabel, fields::kTags, fields::kValues, fields::kMask},
      .keys = {"label_values"},
      .feeds_by_name = true,
      .recognises = recognises,
      .survey = survey,
      .scan = scan,
  };
  return format;
}

}  // namespace traind
