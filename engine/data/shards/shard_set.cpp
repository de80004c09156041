#include "engine/data/shards/shard_set.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "base/error.h"
#include "engine/data/parallel.h"
#include "engine/data/shards/index_store.h"
#include "engine/data/shards/sample_file.h"
#include "engine/data/shards/shard_labels.h"
#include "engine/data/shards/shard_list.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLocalReadBytes = 1 << 20;
// Shared by the shards that are indexed at once. The source fetches a long read in several ranges at a time.
constexpr int64_t kRemoteReadBytes = 32 << 20;
constexpr int kRemoteShardsAtOnce = 8;

// Users write ".cls" and "cls.txt" for "cls".
std::string field_called(std::string_view written) {
  if (written.starts_with('.')) written.remove_prefix(1);
  if (written.ends_with(".txt")) written.remove_suffix(4);
  return std::string(written);
}

IndexOptions index_options(const ScanRequest& request, const Description& description) {
  const std::vector<std::string>& targets = request.table.target_columns;
  if (targets.size() > 1) refuse("data.target_columns has {} names, and shards have one label", targets.size());
  const std::string& photo = request.table.image_column;
  return {.photo_field = photo.empty() ? description.photo_field : field_called(photo),
          .label_field = targets.empty() ? description.label_field : field_called(targets.front()),
          .drops_alpha = !request.decoding.background};
}

struct Shard {
  std::string name;
  Stamp stamp;
  // Its labels are dropped, as the samples get the set's numbers for them, and in the end their classes.
  ShardIndex index;
  // The number of its first sample in the set.
  int64_t first = 0;
};

// Numbers the labels of all shards as they come. Thread-safe.
class LabelTally {
 public:
  void add(int64_t number, Shard& shard, const fs::path& path) {
    std::vector<Entry*> entries;
    const std::scoped_lock lock(mutex_);
    for (StoredLabel& label : std::exchange(shard.index.labels, {})) {
      entries.push_back(
          &entries_.try_emplace(std::move(label), Entry{static_cast<int32_t>(entries_.size())}).first->second);
    }
    for (ShardSample& sample : shard.index.samples) {
      if (sample.label < 0) continue;
      Entry& entry = *entries[sample.label];
      sample.label = entry.number;
      ++entry.samples;
      if (number >= entry.first_shard) continue;
      entry.first_shard = number;
      entry.place = fmt::format("{}/{}", path.string(), shard.index.key_of(sample));
    }
  }

  bool empty() const { return entries_.empty(); }

  // Its `of_label` goes by the numbers that `add` gave. The order in which the shards came makes no difference.
  ShardClasses settle(const LabelFacts& facts, const ScanRequest& request) const {
    std::vector<FoundLabel> sorted;
    sorted.reserve(entries_.size());
    for (const auto& [label, entry] : entries_) sorted.push_back({label, entry.place, entry.samples});
    ShardClasses classes = settle_classes(sorted, facts, request);
    const std::vector<int32_t> by_position = classes.of_label;
    for (auto next = by_position.begin(); const auto& [label, entry] : entries_)
      classes.of_label[entry.number] = *next++;
    return classes;
  }

 private:
  struct Entry {
    int32_t number;
    int64_t samples = 0;
    int64_t first_shard = INT64_MAX;
    std::string place;
  };

  std::mutex mutex_;
  std::map<StoredLabel, Entry> entries_;
};

class ShardSet final : public PhotoSet {
 public:
  explicit ShardSet(const ScanRequest& request)
      : source_(request.source.share()), store_(request.cache, request.own_indexes) {
    const ShardList list = list_shards(*source_, request.path, request.is_only_scored);
    folder_ = list.folder;
    info_.is_sharded = true;
    info_.warnings = list.warnings;
    LabelTally labels;
    read_indexes(request, list, labels);
    check_counts(list);
    if (labels.empty()) refuse_empty(request.path);

    ShardClasses classes = labels.settle(label_facts(request, list), request);
    info_.classes = std::move(classes.names);
    info_.outputs = std::ssize(info_.classes);
    std::ranges::move(classes.warnings, std::back_inserter(info_.warnings));
    number_samples(classes.of_label, damaged_that_stay(request));
    if (request.for_each_earlier_name) check_none_is_lost(request);
    take_fingerprints();
  }

  std::string name(int64_t index) const override { return name_of(shard_of(index), sample_at(index)); }
  fs::path path_of(int64_t index) const override { return path_within(name(index)); }
  int32_t class_of(int64_t index) const override { return std::max(sample_at(index).label, 0); }
  PhotoTraits traits(int64_t index) const override { return sample_at(index).traits; }

  uint64_t copy_key(int64_t index, Effort /*effort*/) const override {
    return sample_at(index).label < 0 ? index : sample_at(index).photo_hash;
  }
  uint64_t hash_chunk(int64_t chunk) const override { return sample_at(chunk).photo_hash; }
  std::optional<uint32_t> hash_targets(int64_t chunk) const override {
    const int32_t label = sample_at(chunk).label;
    return label < 0 ? std::nullopt : std::optional<uint32_t>(label);
  }

  const Source* source() const override { return source_.get(); }
  StoredRange range_of(int64_t index) const override {
    return {&shard_of(index) - shards_.data(), sample_at(index).offset, sample_at(index).bytes};
  }
  fs::path path_of_file(int64_t file) const override { return path_within(shards_[file].name); }

  File open(int64_t index) const override {
    const Shard& shard = shard_of(index);
    const ShardSample& sample = sample_at(index);
    if (sample.label < 0) throw Error(ErrorCode::kDataLoss, shard.index.damage.at(sample.offset));
    File file = reopen(shard);
    const Stamp now = stamp_of(file);
    if (now.bytes != shard.stamp.bytes) {
      fail(ErrorCode::kFailedPrecondition,
           "the shard {} was {}: it had {} bytes, and now has {}; put it back, and resume the job",
           file.path().string(), now.bytes < shard.stamp.bytes ? "truncated" : "changed", shard.stamp.bytes, now.bytes);
    }
    return open_sample(std::move(file), shard.index.kind, sample, now != shard.stamp, path_of(index));
  }

 private:
  const Shard& shard_of(int64_t index) const { return *--std::ranges::upper_bound(shards_, index, {}, &Shard::first); }
  const ShardSample& sample_at(int64_t index) const {
    const Shard& shard = shard_of(index);
    return shard.index.samples[index - shard.first];
  }
  static std::string name_of(const Shard& shard, const ShardSample& sample) {
    return shard.name + "/" + shard.index.key_of(sample);
  }
  fs::path path_within(const std::string& name) const { return folder_ / name; }

  // A shard holds too many samples to go on without.
  File reopen(const Shard& shard) const {
    const fs::path path = path_within(shard.name);
    try {
      return source_->open(path);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound) throw;
      if (source_->why_absent(path, folder_) == Source::Absence::kOutOfReach) {
        fail(ErrorCode::kUnavailable, "{} is out of reach; resume the job once it is back", folder_.string());
      }
      fail(ErrorCode::kFailedPrecondition, "the shard {} is gone; put it back, and resume the job", path.string());
    }
  }

  void read_indexes(const ScanRequest& request, const ShardList& list, LabelTally& labels) {
    const IndexOptions options = index_options(request, list.description);
    const bool is_remote = source_->is_remote(folder_);
    const int64_t count = std::ssize(list.shards);
    const int threads = std::clamp<int64_t>(is_remote ? kRemoteShardsAtOnce : request.threads, 1, count);
    shards_.resize(count);
    for_each_index(count, threads, [&](int64_t number) {
      const std::string& name = list.shards[number].name;
      const File file = source_->open(path_within(name));
      shards_[number] = {name, stamp_of(file),
                         store_.get(file, options, is_remote ? kRemoteReadBytes / threads : kLocalReadBytes)};
      labels.add(number, shards_[number], path_within(name));
    });
  }

  // A TFRecord file that was cut between two records shows it in no other way.
  void check_counts(const ShardList& list) {
    bool has_warned = false;
    for (size_t number = 0; number < shards_.size(); ++number) {
      const int64_t found = std::ssize(shards_[number].index.samples);
      const std::optional<int64_t> listed = list.shards[number].samples;
      if (listed && found != *listed) {
        refuse("{} has {} samples, and {} says that it has {}{}", path_of_file(number).string(), found,
               list.description.file.filename().string(), *listed,
               found < *listed ? ", so it is truncated; copy it again" : "");
      }
      if (!listed && found == 0 && !std::exchange(has_warned, true)) {
        info_.warnings.push_back(fmt::format("the shard {} has no samples", path_of_file(number).string()));
      }
    }
  }

  [[noreturn]] void refuse_empty(const fs::path& path) const {
    for (const Shard& shard : shards_) {
      if (shard.index.samples.empty()) continue;
      const ShardSample& sample = shard.index.samples.front();
      refuse("{} has 0 readable images; for {}, {}", path.string(), name_of(shard, sample),
             shard.index.damage.at(sample.offset));
    }
    refuse("{} has 0 samples; a sample is a record, or members such as 01.jpg and 01.cls", path.string());
  }

  LabelFacts label_facts(const ScanRequest& request, const ShardList& list) const {
    const auto has_labels = [](const Shard& shard) { return !shard.index.label_field.empty(); };
    const Shard& first = *std::ranges::find_if(shards_, has_labels);
    const std::string& field = first.index.label_field;
    for (const Shard& shard : shards_) {
      if (!has_labels(shard) || shard.index.label_field == field) continue;
      refuse("the labels of {} are in {:?}, and those of {} in {:?}; choose with data.target_columns", first.name,
             field, shard.name, shard.index.label_field);
    }
    // A list that does not say what it is for is not for a coarser label that the job has chosen.
    const bool was_chosen = !request.table.target_columns.empty() || !list.description.label_field.empty();
    const bool is_usual = !was_chosen || field == kWebDatasetLabel || field == kImagenetLabel || field == "label";
    ClassList classes = find_class_list(*source_, list, field, is_usual);
    const bool is_described = !list.description.file.empty() || list.description.class_counts.contains(field);
    return {field, std::move(classes), is_described};
  }

  // The names of the damaged samples that the job's checkpoint lists.
  std::set<std::string> damaged_that_stay(const ScanRequest& request) const {
    std::set<std::string> damaged;
    for (const Shard& shard : shards_) {
      for (const ShardSample& sample : shard.index.samples) {
        if (sample.label < 0) damaged.insert(name_of(shard, sample));
      }
    }
    std::set<std::string> staying;
    if (damaged.empty() || !request.for_each_earlier_name) return staying;
    request.for_each_earlier_name([&](const std::string& name) { staying.insert(damaged.extract(name)); });
    return staying;
  }

  void number_samples(const std::vector<int32_t>& classes, const std::set<std::string>& staying) {
    for (Shard& shard : shards_) {
      shard.first = info_.samples;
      std::vector<ShardSample>& samples = shard.index.samples;
      auto kept = samples.begin();
      for (ShardSample sample : samples) {
        if (sample.label < 0) {
          const std::string name = name_of(shard, sample);
          info_.skipped.push_back({path_within(name), shard.index.damage.at(sample.offset)});
          if (staying.contains(name)) *kept++ = sample;
        } else if (sample.label = classes[sample.label]; sample.label >= 0) {
          *kept++ = sample;
        }
      }
      samples.erase(kept, samples.end());
      info_.samples += std::ssize(samples);
    }
    if (info_.samples > INT32_MAX) refuse("there are {} samples, and the limit is {}", info_.samples, INT32_MAX);
  }

  // Only the checkpoint knows of a shard that was in no series, or of records that were cut off whole.
  void check_none_is_lost(const ScanRequest& request) const {
    std::vector<size_t> earlier(shards_.size());
    request.for_each_earlier_name([&](const std::string& name) {
      for (size_t slash = name.find('/'); slash != std::string::npos; slash = name.find('/', slash + 1)) {
        const auto found = std::ranges::equal_range(shards_, std::string_view(name).substr(0, slash), {}, &Shard::name);
        if (found.empty()) continue;
        ++earlier[found.begin() - shards_.begin()];
        return;
      }
      fail(ErrorCode::kFailedPrecondition,
           "the data has changed since the checkpoint: the shard of {} is gone; put it back, or submit a new job with "
           "resume_from",
           path_within(name).string());
    });
    for (size_t number = 0; number < shards_.size(); ++number) {
      if (shards_[number].index.samples.size() >= earlier[number]) continue;
      fail(ErrorCode::kFailedPrecondition,
           "the data has changed since the checkpoint: the shard {} had {} samples, and is truncated to {}; put it "
           "back, or submit a new job with resume_from",
           path_of_file(number).string(), earlier[number], shards_[number].index.samples.size());
    }
  }

  // A stamp depends on the photo's bytes alone, so it is the same from every source.
  void take_fingerprints() {
    fingerprints().reset(info_.samples);
    for (const Shard& shard : shards_) {
      for (int64_t index = shard.first - 1; const ShardSample& sample : shard.index.samples) {
        ++index;
        if (sample.label < 0) continue;
        fingerprints().set(index, {{sample.photo_bytes, sample.photo_hash}, sample.photo_hash});
        plan_for({.width = sample.traits.width,
                  .height = sample.traits.height,
                  .buffer_bytes = int64_t{sample.decoder_kib} << 10});
        longest_range_ = std::max<int64_t>(longest_range_, sample.bytes);
      }
    }
  }

  // It counts no path, so that the plan is the same from every source.
  int64_t listing_bytes() const override {
    constexpr int64_t kPerShard = sizeof(Shard) + 256;  // With its place in the hold, and the heap's overhead.
    constexpr int64_t kPerClass = 96;
    constexpr int64_t kPerDamage = 512;
    int64_t total = info_.outputs * kPerClass;
    for (const Shard& shard : shards_) {
      total += kPerShard + shard.name.size() + shard.index.samples.capacity() * sizeof(ShardSample) +
               shard.index.keys.size() + shard.index.damage.size() * kPerDamage;
    }
    return total;
  }
  int64_t open_file_bytes() const override { return std::min(longest_range_, kSampleWindowBytes); }

  std::shared_ptr<const Source> source_;
  IndexStore store_;
  fs::path folder_;
  std::vector<Shard> shards_;
  int64_t longest_range_ = 0;
};

}  // namespace

std::shared_ptr<const Dataset> scan_shards(const ScanRequest& request) { return std::make_shared<ShardSet>(request); }

}  // namespace traind
