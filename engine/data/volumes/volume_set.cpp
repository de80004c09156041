#include "engine/data/volumes/volume_set.h"

#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "base/channel_files.h"
#include "base/error.h"
#include "engine/data/parallel.h"
#include "engine/data/volumes/patches.h"
#include "engine/data/volumes/preprocess.h"
#include "engine/data/volumes/stored_case.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Where dataset.json names the classes, labels are checked on opening only up to this many: a second or two.
constexpr int64_t kMostVoxelsToCheck = int64_t{1} << 29;
// Listing a file takes most of this, and the allocator may keep it.
constexpr int64_t kBytesPerFile = 2048;

using ClassNames = std::map<int32_t, std::string>;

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

LabelValues values_of(const ClassNames& names) {
  LabelValues values;
  for (const auto& [value, name] : names) values.push_back(value);
  return values;
}

// A class without a name goes by its value. Those that only fill a larger model, after the last name, get none.
std::vector<std::string> class_names(const LabelValues& values, const ClassNames& names) {
  std::vector<std::string> classes;
  for (const int32_t value : values) {
    if (!names.empty() && value > names.rbegin()->first && values.back() + 1 == std::ssize(values)) break;
    classes.push_back(names.contains(value) ? names.at(value) : std::to_string(value));
  }
  return classes;
}

class Volumes final : public VolumeSet {
 public:
  Volumes(const Source& source, const fs::path& folder, VolumeOptions options)
      : context_{source.share(), folder, std::move(options)} {
    std::set<std::string> earlier;
    if (const auto for_each_name = std::exchange(context_.options.for_each_earlier_name, nullptr)) {
      for_each_name([&](const std::string& name) { earlier.insert(name); });
    }
    CaseListing listing = list_cases(source, folder, earlier);
    context_.is_preprocessed = listing.is_preprocessed;
    info_.warnings = std::move(listing.warnings);
    check_preprocessing(context_.options.preprocessing);
    cases_.reserve(listing.cases.size());
    for (const CaseFiles& files : listing.cases) {
      cases_.emplace_back(files, context_);
      files_ += std::ssize(files.images) + 1;
    }
    set_damaged_aside();
    place_cases();
    name_channels(listing.description.channel_names);
    const std::string& regions = listing.description.regions_refusal;
    if (!regions.empty() && context_.options.label_values.empty()) refuse("{}", regions);
    settle_classes(folder, listing.description.classes);
    info_.schema = labelled_image({DType::kF32, {0, 0, 0, cases_.front().channels()}}, fields::kMask);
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
  bool is_colour() const override { return false; }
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
    const std::string stem(case_name_of(name));
    for (const std::string& wanted : {stem, "case_" + stem}) {
      const auto found = std::ranges::lower_bound(cases_, wanted, {}, &StoredCase::name);
      if (found != cases_.end() && found->name() == wanted) return found - cases_.begin();
    }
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
    return most * context_.options.threads;
  }

  void prepare(const std::function<void(int64_t)>& on_progress) const override {
    const VolumeOptions& options = context_.options;
    if (options.cache.empty()) fail(ErrorCode::kInternal, "volumes cannot be prepared without a cache folder");
    if (!hold_) hold_.emplace(options.cache);
    const auto prepare_case = [&](int64_t index) {
      const std::optional<SkippedFile> damage = check(index);
      damage ? cases_[index].give_up(*damage) : cases_[index].prepare(*hold_);
    };
    for_each_index(std::ssize(cases_), options.threads, prepare_case, on_progress);
    ::malloc_trim(0);
  }

 private:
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

  // Refuses a value that is not among the options' label values or, if there are none, among any that are `named`.
  LabelValues scan_labels(const fs::path& folder, const LabelValues& named) {
    const LabelValues& given = context_.options.label_values;
    FoundLabels found;
    std::mutex mutex;
    for_each_index(std::ssize(cases_), context_.options.threads, [&](int64_t index) {
      StoredCase& one = cases_[index];
      const LabelValues values = one.scan_labels();
      if (!given.empty()) {
        require_known(values, given, one.labels_path());
      } else if (!named.empty()) {
        require_known(values, named, one.labels_path(), "dataset.json names");
      }
      std::vector<float> labels(values.begin(), values.end());
      const std::scoped_lock lock(mutex);
      found.add(labels, one.labels_path());
    });
    set_damaged_aside();
    if (found.values().size() == 1) {
      info_.warnings.push_back(fmt::format("no case in {} has any foreground: every label is 0", folder.string()));
    }
    return found.values();
  }

  void settle_classes(const fs::path& folder, const ClassNames& names) {
    VolumeOptions& options = context_.options;
    const auto ignored = std::ranges::find(names, "ignore", &ClassNames::value_type::second);
    if (ignored != names.end() && options.label_values.empty()) {
      refuse(
          R"({} has nnU-Net's label "ignore", and traind cannot leave voxels out of the loss; label those voxels, or )"
          "list {} in data.label_values to train it as a class",
          (folder / "dataset.json").string(), ignored->first);
    }
    const LabelValues named = values_of(names);
    int64_t voxels = 0;
    for (const StoredCase& one : cases_) voxels += one.stored_voxels();
    const LabelValues found = named.empty() || voxels <= kMostVoxelsToCheck ? scan_labels(folder, named) : named;
    if (options.label_values.empty()) {
      options.label_values = choose_label_values(named.empty() ? found : named, options.classes, folder.string());
    }
    info_.label_values = options.label_values;
    info_.outputs = std::ssize(options.label_values);
    info_.classes = class_names(options.label_values, names);

    // Two sets that number their classes differently would score one organ against another.
    for (const auto& [value, name] : names) {
      const size_t index = std::ranges::find(options.class_names, name) - options.class_names.begin();
      if (index >= std::min(options.class_names.size(), options.label_values.size())) continue;
      if (index < info_.classes.size() && info_.classes[index] == name) continue;
      refuse("{} gives {:?} the label {}, and in the job's training set it is {}; renumber these labels",
             (folder / "dataset.json").string(), name, value, options.label_values[index]);
    }
  }

  StoredCase::Context context_;
  // Sorted by name. `prepare` changes each on one thread, before any is read.
  mutable std::vector<StoredCase> cases_;
  // On the cases' entries in the cache.
  mutable std::optional<CacheHold> hold_;
  // Those that the scan found damaged, by name.
  std::map<std::string, SkippedFile> damaged_;
  std::vector<std::string> channel_names_;
  int64_t files_ = 0;
};

}  // namespace

std::shared_ptr<const VolumeSet> open_volumes(const Source& source, const fs::path& folder,
                                              const VolumeOptions& options) {
  return std::make_shared<Volumes>(source, folder, options);
}

}  // namespace traind
