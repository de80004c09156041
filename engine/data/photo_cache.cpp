#include "engine/data/photo_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <ranges>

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

// Checkpoints need the disk more than the copy does, so a tenth of it stays free, within bounds.
bool has_room(const File& file, int64_t bytes) {
  struct statvfs disk{};
  if (::fstatvfs(file.descriptor(), &disk) != 0) return false;
  const auto spared = std::clamp<int64_t>(disk.f_blocks * disk.f_frsize / 10, int64_t{1} << 30, int64_t{8} << 30);
  return static_cast<int64_t>(disk.f_bavail * disk.f_frsize) >= bytes + spared;
}

}  // namespace

PhotoCache::PhotoCache(const PhotoSet& photos, Subset samples, Transform transform, const DataCache& cache)
    : photos_(photos),
      samples_(std::move(samples)),
      has_whole_set_(2 * samples_.size() > photos.info().samples),
      transform_(std::move(transform)),
      settings_(settings_of(transform_)) {
  if (cache.root.empty() || photos.fingerprints().size() == 0 || count() == 0) return;
  const uint64_t layout = lay_out();
  state_ = bytes_ > cache.limit_bytes ? CacheStatus::kOverLimit : open(cache, layout);
  if (file_.descriptor() < 0) {
    hold_.reset();
    return;
  }
  hold_->end_turn();
  ::posix_fadvise(file_.descriptor(), 0, 0, POSIX_FADV_RANDOM);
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

// The file gets its whole size at once, and so counts against the limit before it has filled. Where the file system can
// allocate it too, writing is quicker.
CacheStatus::State PhotoCache::open(const DataCache& cache, uint64_t layout) {
  const std::filesystem::path path = cache.photos() / fmt::format("{:016x}.pixels", layout);
  hold_.emplace(cache.photos());
  if (!hold_->add(path) || !hold_->take_turn()) return CacheStatus::kUnavailable;
  File file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600), path);
  if (file.descriptor() < 0) return CacheStatus::kUnavailable;
  if (const int64_t missing = bytes_ - file.size(); missing > 0) {
    const auto give_up = [&](CacheStatus::State why) {
      ::unlink(path.c_str());
      return why;
    };
    if (!make_room(cache, missing)) return give_up(CacheStatus::kCrowdedOut);
    if (!has_room(file, missing)) return give_up(CacheStatus::kDiskFull);
    if (::fallocate(file.descriptor(), 0, 0, bytes_) != 0 &&
        (errno != EOPNOTSUPP || ::ftruncate(file.descriptor(), bytes_) != 0))
      return give_up(CacheStatus::kUnavailable);
  }
  file_ = std::move(file);
  return CacheStatus::kInUse;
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
  } else if (!has_room(file_, 0)) {
    state_ = CacheStatus::kDiskFull;
  }
  return state_ == CacheStatus::kInUse;
}

}  // namespace traind
