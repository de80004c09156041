#include "engine/data/volumes/stored_case.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "base/cache_counts.h"
#include "base/cache_entries.h"
#include "base/error.h"
#include "engine/data/cache_entry.h"
#include "engine/data/masks/image_volume.h"
#include "engine/data/volumes/cache.h"
#include "engine/data/volumes/preprocess.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Smaller label files are scanned faster than the result could be saved.
constexpr int64_t kLeastVoxelsToRemember = int64_t{1} << 22;
// Of a .npy file.
constexpr int64_t kMostHeaderBytes = 256;

// Ends what is being done with a case.
struct Damaged {
  SkippedFile file;
};

[[noreturn]] void fail_as_changed(const std::string& path) {
  fail(ErrorCode::kFailedPrecondition, "{} has changed while the job read it; resume the job to read it anew", path);
}

std::string key_of(uint64_t hash, const Turn& turn) {
  return fmt::format("{:x} {} {}", hash, fmt::join(turn.from, ""), fmt::join(turn.flipped, ","));
}

void give_planes(const VolumeLayout& layout, const Turn& turn, int64_t first_channel, const PlaneSink& read,
                 const StoredPlaneSink& sink) {
  std::vector<float> plane(layout.plane_voxels());
  for (int64_t channel = 0; channel < layout.channels; ++channel) {
    for (int64_t index = 0; index < layout.planes(); ++index) {
      read(plane);
      sink({layout, turn, first_channel + channel, index, plane});
    }
  }
}

}  // namespace

// Runs `read`, and throws Damaged if that finds the file at `path` damaged or gone.
template <typename Read>
auto StoredCase::reading(const std::string& path, const Read& read) const {
  try {
    return read();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kNotFound) {
      // No case is skipped because a folder that all cases share was moved or unmounted, even for a moment.
      fs::path shared = fs::path(path).parent_path();
      if (shared.filename() == name_) shared = context_->folder;
      if (context_->source->why_absent(path, shared) == Source::Absence::kOutOfReach) {
        fail(ErrorCode::kUnavailable, "{} is out of reach; resume the job once it is back", shared.string());
      }
      throw Damaged{as_gone()};
    }
    if (error.code() != ErrorCode::kDataLoss) throw;
    const std::string reason = error.what();
    throw Damaged{{path, reason.starts_with(path) ? "it" + reason.substr(path.size()) : reason}};
  }
}

// It names the case and no file, so that it counts once, whichever files go and whenever that is noticed.
SkippedFile StoredCase::as_gone() const { return {context_->folder / name_, "its image or its labels are gone"}; }

StoredCase::StoredCase(const std::string& name, const Context& context)
    : context_(&context), name_(name), damage_(as_gone()) {}

StoredCase::StoredCase(const CaseFiles& files, const Context& context) : context_(&context), name_(files.name) {
  files_.reserve(files.images.size() + 1);
  for (const fs::path& path : files.images) files_.push_back({path});
  files_.push_back({files.labels});
  read_headers();
}

void StoredCase::read_headers() {
  note_damage([&] {
    for (Part& part : files_) {
      reading(part.path, [&] {
        part.stamp = stamp_of(context_->source->open(part.path));
        const std::unique_ptr<VolumeFile> volume = open_volume(part);
        part.detached_path = volume->detached_path();
        part.stamp = with_detached(part.stamp, part);
        part.layout = volume->layout();
        part.geometry = volume->geometry();
        part.sample_type = volume->sample_type();
        part.exif_orientation = volume->exif_orientation();
        part.bytes = volume->bytes();
      });
    }
  });
}

void StoredCase::note_damage(const std::function<void()>& action) {
  try {
    action();
  } catch (const Damaged& damaged) {
    damage_ = damaged.file;
  }
}

int64_t StoredCase::channels() const {
  int64_t count = 0;
  for (const Part& image : images()) count += image.layout.channels;
  return count;
}

bool StoredCase::is_byte_image() const {
  return context_->has_images && image_files() == 1 && files_.front().sample_type == SampleType::kU8;
}

bool StoredCase::is_misaligned() const {
  return std::ranges::any_of(
      files_, [&](const Part& part) { return turn_onto(part.geometry, files_.front().geometry) != part.turn; });
}

bool StoredCase::is_turned_ambiguously() const {
  constexpr int kFirstTransposed = 5;
  const int image = files_.front().exif_orientation;
  const int mask = files_.back().exif_orientation;
  const Extent& extent = files_.front().layout.extent;
  return image != mask && (extent[0] == extent[2] || (image >= kFirstTransposed) == (mask >= kFirstTransposed));
}

void StoredCase::require_same_size(const Part& part) const {
  const Extent& own = part.layout.extent;
  const Extent& image = files_.front().layout.extent;
  if (own == image) return;
  refuse("{} is {} x {} pixels, and {} is {} x {}; {}", part.path, own[2], own[0], image_path(), image[2], image[0],
         own[0] == image[2] && own[2] == image[0]
             ? "each is taken upright, as its EXIF orientation says, so turn one of them"
             : "give them one size, and resize a mask with nearest neighbours");
}

void StoredCase::place() {
  if (const int64_t count = files_.back().layout.channels; count != 1) {
    refuse("{} has {} channels; labels must have one, with a class's value at each voxel", labels_path(), count);
  }
  const Preprocessing preprocessing = context_->is_preprocessed ? context_->options.preprocessing : Preprocessing();
  const Part& first = files_.front();
  const Regridding regridding = regridding_of(first.path, first.geometry, channels(), preprocessing);
  extent_ = regridding.extent;
  reversed_ = files_.back().layout.reversed;
  for (Part& part : files_) {
    if (context_->has_images) require_same_size(part);
    part.turn = alignment_of(part.path, part.geometry, first.path, first.geometry, preprocessing).then(regridding.turn);
  }
}

std::unique_ptr<VolumeFile> StoredCase::open_volume(const Part& part) const {
  File file = context_->source->open(part.path);
  if (!context_->is_preprocessed) return std::make_unique<ArrayVolume>(std::move(file));
  if (context_->has_images) {
    return open_image_volume(file,
                             &part == &files_.back() ? 1 : image_channels(context_->options.channels, image_files()));
  }
  std::unique_ptr<VolumeFile> volume = traind::open_volume(file, 0, context_->source.get());
  if (volume->is_image()) refuse("{} is a 2D image, whatever its name says; save it as that format", part.path);
  if (volume->is_array()) refuse("{} is a NumPy array, whatever its name says; save it as that format", part.path);
  return volume;
}

Stamp StoredCase::with_detached(Stamp stamp, const Part& part) const {
  const std::string& path = part.detached_path;
  return path.empty() ? stamp : combined(stamp, reading(path, [&] { return stamp_of(context_->source->open(path)); }));
}

uint64_t StoredCase::hash_now(const std::string& path) const {
  return content_hash(context_->source->open(path), context_->hold);
}

uint64_t StoredCase::hash_now(const Part& part) const {
  const uint64_t hash = hash_now(part.path);
  return part.detached_path.empty() ? hash : hash_of(std::to_string(hash), hash_now(part.detached_path));
}

// An entry is named after `part.hash`, so it must not be made from any other content.
void StoredCase::read(const Part& part, const std::function<void(VolumeFile&)>& use) const {
  reading(part.path, [&] {
    const std::unique_ptr<VolumeFile> volume = open_volume(part);
    if (volume->geometry() != part.geometry || volume->layout() != part.layout) fail_as_changed(part.path);
    use(*volume);
    if (part.hash != 0 && hash_now(part) != part.hash) fail_as_changed(part.path);
  });
}

LabelValues StoredCase::scan_labels() {
  const Part& labels = files_.back();
  LabelValues values;
  const auto scan = [&] {
    read(labels, [&](VolumeFile& volume) { values = traind::scan_labels(volume); });
    return fmt::to_string(fmt::join(values, " "));
  };
  note_damage([&] {
    if (stored_voxels() < kLeastVoxelsToRemember) {
      scan();
      return;
    }
    const std::string key = fmt::format("{} {}", labels.stamp.bytes, labels.stamp.version);
    std::istringstream text(remembered(context_->hold, key, "values", scan));
    values.assign(std::istream_iterator<int32_t>(text), {});
  });
  return values;
}

Census StoredCase::take_census() {
  Census census;
  note_damage([&] {
    census = reading(labels_path(), [&] { return traind::take_census(context_->source->open(labels_path())); });
  });
  return census;
}

std::optional<Geometry> StoredCase::stored_grid() const {
  if (damage_) return std::nullopt;
  const Part& image = files_.front();
  return Geometry{image.turn.permuted(image.geometry.extent), image.turn.permuted(image.geometry.spacing)};
}

void StoredCase::with_classes(const std::function<void(const PlaneSink& read_plane)>& use) const {
  const LabelMap& map = context_->options.labels;
  read(files_.back(), [&](VolumeFile& volume) {
    if (context_->has_images) {
      MaskClasses mask(context_->source->open(labels_path()), map);
      return use([&](std::span<float> row) { mask.read(row); });
    }
    ClassFinder finder(map);
    use([&](std::span<float> plane) {
      volume.read_next(plane);
      round_labels(plane, labels_path());
      for (float& label : plane) label = finder.find(static_cast<Label>(label), labels_path());
    });
  });
}

bool StoredCase::read_classes(const StoredPlaneSink& sink) const {
  const Part& part = files_.back();
  try {
    with_classes([&](const PlaneSink& read_plane) { give_planes(part.layout, part.turn, 0, read_plane, sink); });
  } catch (const Damaged&) {
    return false;
  }
  return true;
}

bool StoredCase::read_image(const StoredPlaneSink& sink) const {
  int64_t channel = 0;
  try {
    for (const Part& part : images()) {
      read(part, [&](VolumeFile& volume) {
        give_planes(part.layout, part.turn, channel, [&](std::span<float> plane) { volume.read_next(plane); }, sink);
      });
      channel += part.layout.channels;
    }
  } catch (const Damaged&) {
    return false;
  }
  return true;
}

std::string StoredCase::stored_key() const {
  std::string key = context_->options.labels.key() + std::to_string(channels());
  for (const Part& part : files_) key += fmt::format(" {} {}", part.stamp.bytes, key_of(part.stamp.version, part.turn));
  return key;
}

Stamp StoredCase::first_stamp() const {
  Stamp stamp;
  if (damage_) return stamp;
  for (const Part& part : files_) stamp = combined(stamp, part.stamp);
  return stamp;
}

std::optional<SkippedFile> StoredCase::read_stamp(Stamp& stamp) const {
  stamp = {};
  try {
    for (const Part& part : files_) {
      const auto read = [&] { return with_detached(stamp_of(context_->source->open(part.path)), part); };
      stamp = combined(stamp, reading(part.path, read));
    }
  } catch (const Damaged& damaged) {
    return damaged.file;
  }
  return std::nullopt;
}

uint64_t StoredCase::hash() const {
  if (damage_) fail(ErrorCode::kDataLoss, "{}: {}", damage_->path, damage_->reason);
  std::string hashes;
  for (const Part& part : files_) hashes += fmt::format("{:016x}", hash_now(part));
  return hash_of(hashes);
}

uint64_t StoredCase::copy_key(Effort effort) const {
  if (damage_) return hash_of(name_);
  std::string keys;
  for (const Part& image : images()) {
    uint64_t key = image.stamp.bytes;
    const std::string& voxels = image.detached_path.empty() ? image.path : image.detached_path;
    if (effort == Effort::kProbe) {
      const File file = context_->source->open(voxels);
      key = copy_key_of(file, 0, file.size(), effort);
    }
    if (effort == Effort::kWhole) key = hash_now(voxels);
    keys += fmt::format("{:016x}", key);
  }
  return hash_of(keys);
}

void StoredCase::hold_entries() {
  note_damage([&] {
    for (Part& part : files_) part.hash = reading(part.path, [&] { return hash_now(part); });
    for (const std::string& entry : {image_entry(), labels_entry("labels"), labels_entry("foreground")}) {
      context_->hold.keep(entry);
    }
  });
}

void StoredCase::prepare() {
  const VolumeOptions& options = context_->options;
  const auto write_image = [&](File& file) {
    const SampleType widest = std::ranges::max(images(), {}, &Part::sample_type).sample_type;
    ImageWriter writer(channels(), extent_, options.preprocessing, file, widest);
    for (const Part& image : images()) read(image, [&](VolumeFile& volume) { writer.add(volume, image.turn); });
  };
  const auto write_labels = [&](File& file) {
    const Part& labels = files_.back();
    with_classes(
        [&](const PlaneSink& read_plane) { write_classes(labels.layout, read_plane, {labels.turn, extent_}, file); });
  };
  const auto write_foreground = [&](File& file) {
    ArrayVolume classes(open_entry(labels_entry("labels")));
    ForegroundIndex::write(classes, std::ssize(options.labels.classes), file);
  };
  bool is_hit = true;
  const auto fill = [&](const std::string& entry, int64_t most_bytes, const std::function<void(File&)>& write) {
    context_->hold.fill(entry, most_bytes, [&](File& file) {
      is_hit = false;
      write(file);
    });
  };
  note_damage([&] {
    if (context_->is_preprocessed) fill(image_entry(), image_bytes(), write_image);
    fill(labels_entry("labels"), labels_bytes(), write_labels);
    fill(labels_entry("foreground"), foreground_bytes(), write_foreground);
    count_cache_read(CacheKind::kVolumes, is_hit);
  });
}

// As ImageWriter writes it: only an image that is not resampled keeps its samples' width.
int64_t StoredCase::image_bytes() const {
  const SampleType widest = std::ranges::max(images(), {}, &Part::sample_type).sample_type;
  const bool is_narrow = context_->has_images && files_.front().layout.extent == extent_ && widest < SampleType::kI16;
  const int64_t sample_bytes = is_narrow ? (widest == SampleType::kU8 ? 1 : 2) : 4;
  return kMostHeaderBytes + channels() * (voxels_in(extent_) * sample_bytes + int64_t{sizeof(ChannelMoments)});
}

int64_t StoredCase::labels_bytes() const { return kMostHeaderBytes + voxels_in(extent_); }

int64_t StoredCase::foreground_bytes() const {
  return ForegroundIndex::most_file_bytes(std::ssize(context_->options.labels.classes));
}

int64_t StoredCase::cache_bytes() const {
  if (damage_) return 0;
  return (context_->is_preprocessed ? disk_bytes(image_bytes()) : 0) + disk_bytes(labels_bytes()) +
         disk_bytes(foreground_bytes());
}

int64_t StoredCase::preparation_bytes() const {
  int64_t most = 0;
  for (const Part& part : files_) {
    const bool is_mask = context_->has_images && &part == &files_.back();
    const int64_t more = part.bytes - VolumeFile::kBytes + (is_mask ? MaskRows::bytes(part.layout.extent[2]) : 0);
    most = std::max(most, preprocessing_bytes(part.layout, {part.turn, extent_}) + more);
  }
  return most;
}

std::string StoredCase::image_entry() const {
  std::string key = format_extent(extent_);
  for (int64_t channel = 0; channel < channels(); ++channel) {
    key += fmt::format(" {}", fmt::join(context_->options.preprocessing.clip_of(channel).value_or(Bounds{}), " "));
  }
  for (const Part& image : images()) key += ' ' + key_of(image.hash, image.turn);
  return cache_entry_name(key, "image");
}

std::string StoredCase::labels_entry(std::string_view extension) const {
  const Part& labels = files_.back();
  return cache_entry_name(
      fmt::format("{} {} {}", format_extent(extent_), key_of(labels.hash, labels.turn), context_->options.labels.key()),
      extension);
}

File StoredCase::open_entry(const std::string& name) const {
  return File::open(context_->hold.path_of(name), O_RDONLY);
}

PreparedCase StoredCase::open() const {
  return {context_->is_preprocessed ? PreparedImage(open_entry(image_entry()), context_->options.preprocessing)
                                    : PreparedImage(context_->source->open(image_path())),
          ArrayVolume(open_entry(labels_entry("labels"))), ForegroundIndex(open_entry(labels_entry("foreground")))};
}

}  // namespace traind
