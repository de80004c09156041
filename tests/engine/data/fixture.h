#pragma once

#include <fcntl.h>
#include <zlib.h>

#include <numeric>

#include "engine/data/format.h"
#include "engine/data/loader.h"
#include "engine/data/photo_set.h"
#include "engine/data/renderer.h"
#include "engine/data/roots.h"
#include "tests/engine/data/files.h"

namespace traind {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Pixels = std::vector<uint8_t>;

template <typename T>
std::vector<T> values_of(const Batch::Tensor& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
  return values;
}

inline const Batch::Tensor& images_of(const Batch& batch) { return batch.tensors.at(fields::kImage); }

// For a batch that has one tensor beside its images.
inline const Batch::Tensor& targets_of(const Batch& batch) {
  return std::ranges::find_if(batch.tensors, [](const auto& tensor) { return tensor.first != fields::kImage; })->second;
}

inline std::shared_ptr<const Dataset> make_synthetic(int64_t samples, int64_t classes, int spatial_axes = 2,
                                                     std::string_view target = {}) {
  return find_format("synthetic")
      .scan({.source = DataRoots({}),
             .target = target,
             .spatial_axes = spatial_axes,
             .outputs = classes,
             .samples = samples});
}

inline std::shared_ptr<const PhotoSet> open_image_folder(const Source& source, const fs::path& folder,
                                                         const std::vector<std::string>& classes = {}) {
  return std::dynamic_pointer_cast<const PhotoSet>(
      find_format("image_folder").scan({.source = source, .path = folder, .classes = classes}));
}

inline Batch whole_set(const std::shared_ptr<const Dataset>& set, const Transform& transform) {
  return Loader(Subset(set), {.transform = transform, .batch = set->info().samples, .training = false}).next();
}

inline Pixels render(const fs::path& path, const Transform& transform, uint64_t seed = 0) {
  Pixels pixels(transform.elements());
  Random random({seed});
  Renderer(transform).render(*open_image(File::open(path, O_RDONLY)), random, pixels);
  return pixels;
}

// The largest and the mean.
inline std::pair<int, double> difference(const Pixels& one, const Pixels& other) {
  EXPECT_EQ(one.size(), other.size());
  int largest = 0;
  double sum = 0;
  for (size_t i = 0; i < one.size(); ++i) {
    largest = std::max(largest, std::abs(one[i] - other[i]));
    sum += std::abs(one[i] - other[i]);
  }
  return {largest, sum / one.size()};
}

class Data : public testing::Test {
 protected:
  static fs::path created(const fs::path& folder) {
    fs::create_directory(folder);
    return folder;
  }

  using Adjust = std::function<void(ScanRequest&)>;

  std::shared_ptr<const Dataset> scan(std::string_view format, const fs::path& path, const Adjust& adjust = {}) const {
    ScanRequest request{roots, path};
    if (adjust) adjust(request);
    return find_format(format).scan(request);
  }

  std::shared_ptr<const Dataset> npy(const std::string& x, const std::string& y, const Adjust& adjust = {}) {
    write_file(root / "x.npy", x);
    write_file(root / "y.npy", y);
    return scan("npy", root, adjust);
  }

  std::shared_ptr<const Dataset> idx(const std::string& images, const std::string& labels) {
    write_file(root / "a-images-idx3-ubyte", images);
    write_file(root / "a-labels-idx1-ubyte", labels);
    return scan("idx", root / "a-images-idx3-ubyte");
  }

  // Each sample's label is its index.
  std::shared_ptr<const Dataset> numbered(uint32_t count) {
    std::string labels(count, '\0');
    std::iota(labels.begin(), labels.end(), 0);
    return idx(idx_file({count, 6, 6}, noise(count * 36, 1)), idx_file({count}, labels));
  }

  std::string gzipped(const std::string& bytes) {
    const fs::path path = scratch.path / "gz";
    gzFile file = gzopen(path.c_str(), "wb");
    gzwrite(file, bytes.data(), bytes.size());
    gzclose(file);
    return File::open(path, O_RDONLY).read_all();
  }

  ScratchFolder scratch;
  fs::path root = created(scratch.path / "root");
  DataRoots roots{{root}};
};

}  // namespace traind
