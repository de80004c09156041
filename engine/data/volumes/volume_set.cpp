#include "engine/data/volumes/volume_set.h"

#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/channel_files.h"
#include "base/error.h"
#include "engine/data/format.h"
#include "engine/data/masks/mask_classes.h"
#include "engine/data/masks/pairs.h"
#include "engine/data/parallel.h"
#include "engine/data/remote_scan.h"
#include "engine/data/volumes/patches.h"
#include "engine/data/volumes/preprocess.h"
#include "engine/data/volumes/stored_case.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Listing a file takes most of this, and the allocator may keep it.
constexpr int64_t kBytesPerFile = 2048;

// Of two that are equally common, the one that comes first.
std::string commonest_orientation(std::span<const StoredCase> cases) {
  std::vector<std::pair<std::string, int64_t>> counts;
  for (const StoredCase& one : cases) {
    const std::string orientation = one.orientation();
    if (orientation.empty()) continue;
    const auto found = std::ranges::find(counts, orientation, &decltype(counts)::value_type::first);
    ++(found == counts.end() ? counts.emplace_back(orientation, 0) : *found).second;
  }
  if (counts.empty()) return std::string(kAsStored);
  return std::ranges::max_element(counts, {}, &decltype(counts)::value_type::second)->first;
}

class Volumes final : public VolumeSet {
 public:
  Volumes(const Source& source, const fs::path& folder, VolumeOptions options, bool has_images)
      : context_{.source = source.share(), .folder = folder, .options = std::move(options), .has_images = has_images} {
    std::set<std::string> earlier;
    if (const auto for_each_name = std::exchange(context_.options.for_each_earlier_name, nullptr)) {
      for_each_name([&](const std::string& name) { earlier.insert(name); });
    }
    CaseListing listing = has_images ? list_pairs(source, folder, earlier) : list_cases(source, folder, earlier);
    context_.is_preprocessed = listing.is_preprocessed;
    info_.warnings = std::move(listing.warnings);
    check_preprocessing(context_.options.preprocessing);
    read_headers(listing.cases);
    set_damaged_aside();
    if (has_images) unify_channels();
    place_cases();
    name_channels(listing.description.channel_names);
    settle_classes(listing.description);
    TensorType image{DType::kF32, Shape::filled(has_images ? 2 : 3, 0)};
    image.shape.push_back(cases_.front().channels());
    info_.schema = labelled_image(image, fields::kMask);
    has_byte_images_ = std::ranges::all_of(cases_, &StoredCase::is_byte_image);
    keep_numbers(std::move(earlier));

    info_.samples = std::ssize(cases_);
    fingerprints().reset(info_.samples);
    for (int64_t index = 0; index < info_.samples; ++index) fingerprints().set(index, {cases_[index].first_stamp()});
  }

  std::string name(int64_t index) const override { return cases_[index].name(); }
  uint64_t copy_key(int64_t index, Effort effort) const override { return cases_[index].copy_key(effort); }
  uint64_t hash_chunk(int64_t index) const override { return cases_[index].hash(); }
  bool is_preprocessed() const override { return context_.is_preprocessed; }
  const std::string& orientation() const override { return context_.options.preprocessing.orientation; }
  VolumeLayout label_layout(int64_t index) const override { return cases_[index].label_layout(); }
  PreparedCase open(int64_t index) const override { return cases_[index].open(); }
  const VolumeOptions& options() const override { return context_.options; }
  std::vector<std::string> channel_names() const override { return channel_names_; }
  bool has_byte_images() const override { return has_byte_images_; }
  std::optional<Geometry> stored_grid(int64_t index) const override { return cases_[index].stored_grid(); }
  std::string stored_key(int64_t index) const override { return cases_[index].stored_key(); }

  bool read_stored_classes(int64_t index, const StoredPlaneSink& sink) const override {
    return cases_[index].read_classes(sink);
  }
  bool read_stored_image(int64_t index, const StoredPlaneSink& sink) const override {
    return cases_[index].read_image(sink);
  }

  std::optional<SkippedFile> check(int64_t index) const override {
    const StoredCase& one = cases_[index];
    if (one.damage()) return one.damage();
    Stamp now;
    if (auto gone = one.read_stamp(now)) return gone;
    check_unchanged(index, now);
    return std::nullopt;
  }

  std::optional<int64_t> find(std::string_view name) const override {
    if (context_.has_images) {
      const auto [stem, whole] = case_names_of_image(name);
      return find_among({name, stem, whole});
    }
    const std::string stem(case_name_of(name));
    if (const std::optional<int64_t> index = find_among({stem, "case_" + stem})) return index;
    const std::optional<ChannelFile> part = as_channel_file(name);
    return part ? find(part->whole) : std::nullopt;
  }

  std::optional<std::string> resolve_name(std::string_view written) const override {
    const std::optional<int64_t> index = find(written);
    return index ? std::optional(name(*index)) : std::nullopt;
  }

  std::unique_ptr<SampleReader> reader(const Transform& transform) const override {
    return make_patch_reader(*this, transform);
  }
  int64_t reader_bytes(const Transform& transform, int readers) const override {
    return readers * patch_reader_bytes(transform);
  }
  int64_t bytes() const override { return files_ * kBytesPerFile; }

  int64_t preparation_bytes() const override {
    int64_t most = VolumeFile::kBytes + label_scan_bytes(info_.outputs);
    for (const StoredCase& one : cases_) most = std::max(most, one.preparation_bytes());
    return most * context_.options.threads + class_finding_bytes_;
  }

  int64_t cache_bytes() const override {
    int64_t bytes = 0;
    for (const StoredCase& one : cases_) bytes += one.cache_bytes();
    return bytes;
  }

  void prepare(const std::function<void(int64_t)>& on_progress) const override {
    const VolumeOptions& options = context_.options;
    if (options.cache.root.empty()) fail(ErrorCode::kInternal, "volumes cannot be prepared without a cache folder");
    const auto for_each_case = [&](void (StoredCase::*step)(), const std::function<void(int64_t)>& on_done) {
      const auto take_step = [&](int64_t index) {
        const std::optional<SkippedFile> damage = check(index);
        damage ? cases_[index].give_up(*damage) : (cases_[index].*step)();
      };
      for_each_index(std::ssize(cases_), options.threads, take_step, on_done);
    };
    // Otherwise the room for one case might be taken from a later one.
    for_each_case(&StoredCase::hold_entries, [&](int64_t /*done*/) {
      if (on_progress) on_progress(0);
    });
    for_each_case(&StoredCase::prepare, on_progress);
    ::malloc_trim(0);
  }

 private:
  // A volume's header takes more memory to read than a photo's.
  int header_readers() const { return context_.source->is_remote(context_.folder) ? kRemoteReaders / 4 : 1; }

  void read_headers(const std::vector<CaseFiles>& listed) {
    cases_.reserve(listed.size());
    for (const CaseFiles& files : listed) {
      cases_.emplace_back(files.name, context_);
      files_ += std::ssize(files.images) + 1;
    }
    for_each_index(std::ssize(listed), header_readers(),
                   [&](int64_t index) { cases_[index] = StoredCase(listed[index], context_); });
  }

  std::optional<int64_t> find_among(std::initializer_list<std::string_view> names) const {
    for (const std::string_view wanted : names) {
      const auto found = std::ranges::lower_bound(cases_, wanted, std::less<>(), &StoredCase::name);
      if (found != cases_.end() && found->name() == wanted) return found - cases_.begin();
    }
    return std::nullopt;
  }

  // Unless the model says otherwise, grey images among RGB ones become RGB.
  void unify_channels() {
    const auto is_rgb = [](const StoredCase& one) { return one.image_files() == 1 && one.channels() == 3; };
    if (context_.options.channels != 0 || std::ranges::none_of(cases_, is_rgb)) return;
    context_.options.channels = 3;
    for_each_index(std::ssize(cases_), header_readers(), [&](int64_t index) {
      if (!is_rgb(cases_[index])) cases_[index].read_headers();
    });
    set_damaged_aside();
  }

  void set_damaged_aside() {
    for (const StoredCase& one : cases_) {
      if (!one.damage()) continue;
      info_.skipped.push_back(*one.damage());
      damaged_.emplace(one.name(), *one.damage());
    }
    std::erase_if(cases_, [](const StoredCase& one) { return one.damage().has_value(); });
    if (cases_.empty()) {
      refuse("none of the {} cases in {} can be read; for {}, {}", info_.skipped.size(), context_.folder.string(),
             info_.skipped.front().path, info_.skipped.front().reason);
    }
  }

  // Adds the cases of these names that cannot be read now.
  void keep_numbers(std::set<std::string> names) {
    for (const StoredCase& one : cases_) names.erase(one.name());
    for (const std::string& name : names) {
      StoredCase& one = cases_.emplace_back(name, context_);
      const auto found = damaged_.find(name);
      found != damaged_.end() ? one.give_up(found->second) : info_.skipped.push_back(*one.damage());
    }
    std::ranges::sort(cases_, {}, &StoredCase::name);
  }

  void place_cases() {
    Preprocessing& preprocessing = context_.options.preprocessing;
    if (preprocessing.orientation.empty() || !is_preprocessed())
      preprocessing.orientation = commonest_orientation(cases_);
    const StoredCase& first = cases_.front();
    for (StoredCase& one : cases_) {
      one.place();
      if (one.channels() == first.channels()) continue;
      refuse("the case of {} has {} channels, and that of {} has {}", one.image_path(), one.channels(),
             first.image_path(), first.channels());
    }
    check_channels(preprocessing, first.channels());
    if (const auto found = std::ranges::find_if(cases_, &StoredCase::is_turned_ambiguously); found != cases_.end()) {
      info_.warnings.push_back(fmt::format(
          "EXIF turns {} images, such as {}, and not their masks, which are taken to fit the turned images; if they "
          "were drawn on the stored pixels, remove the images' EXIF orientation",
          std::ranges::count_if(cases_, &StoredCase::is_turned_ambiguously), found->image_path()));
    }
    if (preprocessing.orientation != kAsStored) return;
    if (const auto found = std::ranges::find_if(cases_, &StoredCase::is_misaligned); found != cases_.end()) {
      info_.warnings.push_back(fmt::format(
          "in {} cases, such as {}, the labels have another affine than the image; as data.orientation is {:?}, they "
          "are paired voxel by voxel",
          std::ranges::count_if(cases_, &StoredCase::is_misaligned), found->name(), kAsStored));
    }
  }

  void name_channels(const std::vector<std::string>& names) {
    const StoredCase& first = cases_.front();
    if (std::ssize(names) == first.channels()) {
      channel_names_ = names;
    } else if (!names.empty()) {
      info_.warnings.push_back(
          fmt::format("dataset.json names {} channels ({}), and the case of {} has {}, so the names are not used",
                      names.size(), fmt::join(names, ", "), first.image_path(), first.channels()));
    }
  }

  void settle_classes(const DatasetJson& description) {
    SetClasses set = (context_.has_images ? classes_of_images : classes_of_volumes)(cases_, context_, description);
    set_damaged_aside();
    const std::string folder = context_.folder.string();
    const int64_t classes = std::ssize(set.labels.classes);
    if (!set.has_foreground) {
      if (context_.options.needs_foreground || classes < 2) refuse_without_foreground(folder, cases_.size());
      info_.warnings.push_back(fmt::format("no case in {} has any foreground", folder));
    }
    info_.has_ignored = !set.labels.ignored.empty();
    if (info_.has_ignored && classes > kIgnoredClass) {
      refuse("{} has {} classes, and beside a label that is ignored the limit is {}", folder, classes, kIgnoredClass);
    }
    std::ranges::move(set.warnings, std::back_inserter(info_.warnings));
    info_.outputs = classes;
    info_.classes = std::move(set.names);
    info_.label_values = std::move(set.values);
    info_.labels = context_.options.labels = std::move(set.labels);
    class_finding_bytes_ = set.bytes;
    require_same_names(context_, description);
  }

  StoredCase::Context context_;
  // Sorted by name. `prepare` changes each on one thread, before any is read.
  mutable std::vector<StoredCase> cases_;
  // Those that the scan found damaged, by name.
  std::map<std::string, SkippedFile> damaged_;
  std::vector<std::string> channel_names_;
  bool has_byte_images_ = false;
  int64_t files_ = 0;
  int64_t class_finding_bytes_ = 0;
};

}  // namespace

std::shared_ptr<const VolumeSet> open_volumes(const Source& source, const fs::path& folder,
                                              const VolumeOptions& options) {
  return std::make_shared<Volumes>(source, folder, options, false);
}

std::shared_ptr<const VolumeSet> open_masks(const Source& source, const fs::path& folder,
                                            const VolumeOptions& options) {
  return std::make_shared<Volumes>(source, folder, options, true);
}

VolumeOptions volume_options(const ScanRequest& request) {
  return {.preprocessing = request.preprocessing,
          .cache = request.cache,
          .threads = request.threads,
          .label_values = request.label_values,
          .classes = request.outputs,
          .class_names = request.classes,
          .for_each_earlier_name = request.for_each_earlier_name,
          .labels = request.labels,
          .labels_of_weights = request.labels_of_weights,
          .is_training_set = request.is_training_set,
          .needs_foreground = request.needs_foreground,
          .channels = request.channels};
}

}  // namespace traind
