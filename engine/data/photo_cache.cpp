#include "engine/data/photo_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/cache_counts.h"
#include "base/cache_entries.h"
#include "engine/data/bands.h"
#include "engine/data/boxes/box_renderer.h"
#include "engine/data/renderer.h"

namespace traind {
namespace {

// Raise it when a photo would be decoded or resized to other pixels, or be laid out otherwise.
constexpr int kFormatVersion = 2;
constexpr int64_t kMostOffsets = 4096;
constexpr int kMostShrink = 8;
// So many of the crops, which are the smallest, may need a scale that is not kept. It would take four times the room.
constexpr double kRareCrops = 0.1;

bool keeps_whole_photos(const Transform& transform) { return transform.crop_scale || transform.boxes; }

uint64_t settings_of(const Transform& transform) {
  const Decoding& decoding = transform.decoding;
  std::string text = fmt::format("{} {} {}", TRAIND_VERSION, kFormatVersion, decoding.background.has_value());
  if (keeps_whole_photos(transform)) return hash_of(text);
  text += fmt::format(" {} {}", decoding.background.value_or(0), fmt::join(decoding.range.value_or(PixelRange{}), " "));
  return hash_of(fmt::format("{} {} {} {} {} {} {}", text, transform.height, transform.width, transform.channels,
                             static_cast<int>(transform.interpolation), static_cast<int>(transform.crop_mode),
                             transform.crop_pct));
}

// The least and the most that the decoder shrinks this photo by for the usual random crops.
std::pair<int, int> usual_shrinks(const PhotoTraits& traits, const Transform& transform) {
  if (!traits.shrinks) return {1, 1};
  if (transform.boxes) {
    const int only = BoxRenderer::shrink_for(*transform.boxes, traits.width, traits.height, kMostShrink);
    return {only, only};
  }
  const auto [least, most] = *transform.crop_scale;
  const double across = static_cast<double>(traits.width) / transform.width;
  const double down = static_cast<double>(traits.height) / transform.height;
  const double whole = std::min(across, down);
  const auto shrink_at = [&](double share) {
    const double area = transform.crop_mode == CropMode::kSquash ? whole * whole : across * down;
    return Renderer::shrink_for(std::min(std::sqrt(area * share), whole), kMostShrink);
  };
  return {shrink_at(std::lerp(least, most, kRareCrops)), shrink_at(most)};
}

BandLayout layout_of(const PhotoTraits& traits, int shrink) {
  const int64_t width = traits.is_turned ? traits.height : traits.width;
  const int64_t height = traits.is_turned ? traits.width : traits.height;
  BandLayout layout = BandLayout::of({.width = width, .height = height, .planes = traits.planes}, shrink);
  layout.pixel_bytes = traits.pixel_bytes;
  return layout;
}

// The loader fetches a remote photo's bytes even when it has the pixels. So the copies of the objects come first: they
// are the smaller, and alone save fetching.
int64_t remote_bytes(const Dataset& set) {
  const Source* source = set.source();
  if (source == nullptr || !source->is_remote(set.path_of_file(set.range_of(0).file))) return 0;
  int64_t bytes = 0;
  for (int64_t index = 0; index < set.info().samples; ++index) {
    bytes += set.info().is_sharded ? set.range_of(index).bytes : disk_bytes(set.range_of(index).bytes);
  }
  // For what lies between the samples, and the room that objects leave to indexes.
  return bytes + bytes / 16;
}

}  // namespace

PhotoCache::PhotoCache(const PhotoSet& photos, Subset samples, Transform transform, const DataCache& cache)
    : photos_(photos),
      samples_(std::move(samples)),
      has_whole_set_(2 * samples_.size() > photos.info().samples),
      transform_(std::move(transform)),
      settings_(settings_of(transform_)),
      hold_(cache, CacheKind::kPhotos) {
  if (cache.root.empty() || photos.fingerprints().size() == 0 || count() == 0) return;
  const uint64_t layout = lay_out();
  beside_bytes_ = remote_bytes(photos);
  state_ = beside_bytes_ > 0 && bytes_ + beside_bytes_ > cache.limit_bytes ? CacheStatus::kOverLimit : open(layout);
}

int64_t PhotoCache::slot_bytes(const PhotoTraits& traits, int shrink) const {
  if (traits.width == 0) return 0;
  if (!keeps_whole_photos(transform_)) return shrink == 1 ? CacheSlot::bytes(1, transform_.elements()) : 0;
  const auto [least, most] = usual_shrinks(traits, transform_);
  if (shrink < least || shrink > most) return 0;
  const BandLayout layout = layout_of(traits, shrink);
  return CacheSlot::bytes(layout.count(), layout.bytes());
}

int64_t PhotoCache::bytes_before(const PhotoTraits& traits, int shrink) const {
  int64_t bytes = 0;
  for (int larger = 1; larger < shrink; larger *= 2) bytes += slot_bytes(traits, larger);
  return bytes;
}

int64_t PhotoCache::photo_bytes(int64_t position) const {
  return bytes_before(photos_.traits(index_at(position)), 2 * kMostShrink);
}

// The hash only keeps sets from overwriting each other's slots. What a slot holds is told by its own key.
uint64_t PhotoCache::lay_out() {
  uint64_t hash = hash_of(photos_.path_of(index_at(0)).native(), settings_);
  stride_ = (count() + kMostOffsets - 1) / kMostOffsets;
  for (int64_t position = 0; position < count(); ++position) {
    if (position % stride_ == 0) offsets_.push_back(bytes_);
    bytes_ += photo_bytes(position);
    hash = Random({hash, static_cast<uint64_t>(index_at(position)), static_cast<uint64_t>(bytes_)}).next();
  }
  return hash;
}

CacheStatus::State PhotoCache::open(uint64_t layout) {
  using Admission = CacheHold::Admission;
  const std::string name = fmt::format("{:016x}.pixels", layout);
  switch (hold_.allocate(name, bytes_)) {
    case Admission::kOverLimit: return CacheStatus::kOverLimit;
    case Admission::kCrowdedOut: return CacheStatus::kCrowdedOut;
    case Admission::kDiskFull: return CacheStatus::kDiskFull;
    case Admission::kUnavailable: return CacheStatus::kUnavailable;
    case Admission::kAdmitted: break;
  }
  const std::filesystem::path path = hold_.path_of(name);
  file_ = File(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW), path);
  if (file_.descriptor() < 0) return CacheStatus::kUnavailable;
  ::posix_fadvise(file_.descriptor(), 0, 0, POSIX_FADV_RANDOM);
  return CacheStatus::kInUse;
}

void PhotoCache::count_read(bool is_hit) {
  ++(is_hit ? hits_ : misses_);
  if (!hold_.cache().root.empty()) count_cache_read(CacheKind::kPhotos, is_hit);
}

std::optional<CacheSlot> PhotoCache::slot(int64_t index, const Image::Header& header, int shrink, uint64_t hash) const {
  if (!keeps_whole_photos(transform_)) shrink = 1;
  const PhotoTraits traits = photos_.traits(index);
  if (file_.descriptor() < 0 || traits != PhotoTraits::of(header) || slot_bytes(traits, shrink) == 0)
    return std::nullopt;
  const auto positions = std::views::iota(int32_t{0}, static_cast<int32_t>(count()));
  const int64_t position =
      std::ranges::lower_bound(positions, index, {}, [&](int32_t at) { return index_at(at); }) - positions.begin();
  if (position == count() || index_at(position) != index) return std::nullopt;

  int64_t offset = offsets_[position / stride_] + bytes_before(traits, shrink);
  for (int64_t earlier = position / stride_ * stride_; earlier < position; ++earlier) offset += photo_bytes(earlier);
  const BandLayout layout = layout_of(traits, shrink);
  const uint64_t key =
      Random({settings_, hash, static_cast<uint64_t>(shrink), static_cast<uint64_t>(layout.planes)}).next();
  return CacheSlot(file_, offset, keeps_whole_photos(transform_) ? layout.bytes() : transform_.elements(), key);
}

bool PhotoCache::may_write() {
  if (state_ != CacheStatus::kInUse) return false;
  struct stat status{};
  if (::fstat(file_.descriptor(), &status) != 0 || status.st_nlink == 0) {
    state_ = CacheStatus::kUnavailable;
  } else if (!disk_has_room(file_.path(), 0)) {
    state_ = CacheStatus::kDiskFull;
  }
  return state_ == CacheStatus::kInUse;
}

}  // namespace traind
