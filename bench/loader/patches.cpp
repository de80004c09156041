// Times the fingerprint of a set of volumes or of images with masks, and its patches with nnU-Net's augmentation and
// with none. Prints the figures as JSON.

#include <fmt/format.h>

#include <ctime>
#include <string>

#include "base/error.h"
#include "engine/data/format.h"
#include "engine/data/roots.h"
#include "engine/data/volumes/dataset_fingerprint.h"
#include "engine/data/volumes/volume_set.h"

namespace traind {
namespace {

constexpr int64_t kLeastPatches = 200;
constexpr int64_t kLeastVoxels = 50'000'000;

double processor_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

double nanoseconds_per_voxel(const VolumeSet& set, const Transform& transform) {
  std::vector<float> image(transform.elements());
  std::vector<uint8_t> mask(transform.extents().count());
  const Sample sample = Sample().add(fields::kImage, std::span(image)).add(fields::kMask, std::span(mask));
  const std::unique_ptr<SampleReader> reader = set.reader(transform);
  const int64_t patches = std::max(kLeastPatches, kLeastVoxels / std::ssize(mask));
  const double start = processor_seconds();
  for (int64_t patch = 0; patch < patches; ++patch) {
    Random random({static_cast<uint64_t>(patch)});
    reader->read(patch % set.info().samples, random, sample);
  }
  return (processor_seconds() - start) * 1e9 / (patches * mask.size());
}

void measure(const std::filesystem::path& folder, const std::filesystem::path& cache, Transform transform) {
  const DataRoots roots({folder});
  const auto scanned =
      recognise_format(roots, folder).scan({.source = roots, .path = folder, .cache = {cache, int64_t{1} << 40}});
  const auto* set = dynamic_cast<const VolumeSet*>(scanned.get());
  if (!set) refuse("{} holds neither volumes nor images with masks", folder.string());
  const double start = processor_seconds();
  const DatasetFingerprint fingerprint = take_fingerprint(*set);
  const double fingerprint_seconds = processor_seconds() - start;
  set->prepare();

  transform.channels = std::ssize(fingerprint.channels);
  transform.foreground_probability = 1.0 / 3;
  const double plain = nanoseconds_per_voxel(*set, transform);
  transform.patch = {.rotate = transform.depth > 0 ? 30.0 : 180.0,
                     .scale = {0.7, 1.4},
                     .elastic = 0.1,
                     .contrast = 0.25,
                     .gamma = 0.5,
                     .blur = 1,
                     .low_resolution = 0.5};
  transform.flip = 0.5;
  transform.brightness = 0.25;
  transform.noise = 0.1;
  fmt::print(R"({{"fingerprint_seconds": {:.2f}, "is_sided": [{}], "plain_ns": {:.1f}, "augmented_ns": {:.1f}, )"
             R"("planned_bytes": {}}})"
             "\n",
             fingerprint_seconds, fmt::join(fingerprint.is_sided, ", "), plain, nanoseconds_per_voxel(*set, transform),
             set->reader_bytes(transform, 1));
}

}  // namespace
}  // namespace traind

int main(int count, char** words) try {
  if (count != 5 && count != 6) traind::refuse("usage: patches_bench FOLDER CACHE [DEPTH] HEIGHT WIDTH");
  traind::measure(words[1], words[2],
                  {.height = std::stoi(words[count - 2]),
                   .width = std::stoi(words[count - 1]),
                   .depth = count == 6 ? std::stoi(words[3]) : 0});
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 2;
}
