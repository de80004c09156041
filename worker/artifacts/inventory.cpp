#include "worker/artifacts/inventory.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "base/utf8.h"
#include "engine/collectives/process_group.h"
#include "engine/data/photo_set.h"
#include "engine/data/remote_scan.h"
#include "engine/tensor/arithmetic.h"
#include "worker/artifacts/weights_file.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
namespace protobuf = google::protobuf;
using internal::InventoryChunk;
using internal::InventorySet;

int64_t chunks_of(const Dataset& dataset) { return ceil_div(dataset.info().samples, dataset.info().samples_per_chunk); }

std::string chunk_name(const Dataset& dataset, int64_t chunk) {
  return dataset.name(chunk * dataset.info().samples_per_chunk);
}

// Photos that stay samples only because the checkpoint lists them have no stamp.
int64_t count_unreadable(const Dataset& dataset) {
  int64_t count = 0;
  for (int64_t chunk = 0; chunk < dataset.fingerprints().size(); ++chunk) {
    if (dataset.fingerprints().get(chunk).stamp == Stamp()) ++count;
  }
  return count;
}

void set_bits(const Subset& samples, std::string& bitmap) {
  bitmap.resize(ceil_div(samples.dataset().info().samples, int64_t{8}));
  for (int64_t position = 0; position < samples.size(); ++position) {
    bitmap[samples[position] / 8] |= 1 << samples[position] % 8;
  }
}

InventorySet describe(const UsedSet& set, std::span<const Subset> trained) {
  InventorySet header;
  header.set_path(set.path);
  header.set_samples(set.dataset->info().samples);
  header.set_samples_per_chunk(set.dataset->info().samples_per_chunk);
  for (const Subset& samples : trained) {
    if (&samples.dataset() == set.dataset.get()) set_bits(samples, *header.mutable_trained());
  }
  for (const auto& [key, split] : set.splits) {
    internal::InventorySplit& stored = *header.add_splits();
    stored.set_key(key);
    set_bits(split.held_out, *stored.mutable_held_out());
  }
  return header;
}

class MessageWriter {
 public:
  explicit MessageWriter(File& file) : file_(file) { XXH3_64bits_reset(hash_.get()); }

  void add(const protobuf::MessageLite& message) {
    constexpr size_t kBlockBytes = 64 << 10;
    {
      protobuf::io::StringOutputStream stream(&one_);
      protobuf::util::SerializeDelimitedToZeroCopyStream(message, &stream);
    }
    block_ += one_;
    one_.clear();
    if (block_.size() >= kBlockBytes) flush();
  }

  internal::StoredFile finish() {
    flush();
    internal::StoredFile stored;
    stored.set_name(file_.path().filename());
    stored.set_bytes(file_.size());
    stored.set_xxh3(fmt::format("{:016x}", XXH3_64bits_digest(hash_.get())));
    return stored;
  }

 private:
  void flush() {
    XXH3_64bits_update(hash_.get(), block_.data(), block_.size());
    file_.write(std::as_bytes(std::span(block_)));
    block_.clear();
  }

  File& file_;
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash_{XXH3_createState(), XXH3_freeState};
  std::string one_;
  std::string block_;
};

[[noreturn]] void fail_data_changed(const UsedSet& set, std::string_view how) {
  fail(ErrorCode::kFailedPrecondition,
       "the data has changed since the checkpoint: {} {}; put it back, or submit a new job with resume_from", set.field,
       how);
}

// Chooses the first set that was at this path.
Inventory::Choose first_at(const std::string& path) {
  return [&path, seen = false](const InventorySet& set) mutable {
    return set.path() == path && !std::exchange(seen, true);
  };
}

// Where a set keeps its targets apart from its files, their hash takes the upper half of a chunk's stored version. So
// an edited label shows even if its photo was never read, and the chunk's own hash stays that of the photo.
uint64_t stored_version(uint64_t version, std::optional<uint32_t> targets) {
  return targets ? uint64_t{*targets} << 32 | static_cast<uint32_t>(version) : version;
}

// As the cursor lists a file that was skipped.
std::string path_of(const UsedSet& set, int64_t chunk) {
  const auto* photos = dynamic_cast<const PhotoSet*>(set.dataset.get());
  return escaped_utf8(photos != nullptr ? photos->path_of(chunk).string()
                                        : set.path + "/" + chunk_name(*set.dataset, chunk));
}

// A file that was only touched or moved has another stamp too, so its content decides.
bool was_edited(const UsedSet& set, int64_t chunk, const Fingerprint& before, const Fingerprint& now) {
  if (before.stamp == now.stamp || before.stamp == Stamp()) return false;
  if (before.stamp.bytes != now.stamp.bytes) return true;
  return before.hash != 0 ? before.hash != set.dataset->hash_chunk(chunk) : set.is_remote();
}

}  // namespace

// A table's photos need not be where the table is.
bool UsedSet::is_remote() const {
  return dataset->source() != nullptr ? traind::is_remote(*dataset) : is_bucket_uri(path);
}

internal::StoredFile write_inventory(File& file, std::span<const UsedSet> sets, std::span<const Subset> trained) {
  MessageWriter writer(file);
  InventoryChunk stored;
  for (const UsedSet& set : sets) {
    writer.add(describe(set, trained));
    const Fingerprints& fingerprints = set.dataset->fingerprints();
    for (int64_t chunk = 0; chunk < chunks_of(*set.dataset); ++chunk) {
      const Fingerprint fingerprint = chunk < fingerprints.size() ? fingerprints.get(chunk) : Fingerprint();
      stored.set_name(chunk_name(*set.dataset, chunk));
      stored.set_bytes(fingerprint.stamp.bytes);
      stored.set_version(stored_version(fingerprint.stamp.version, set.dataset->hash_targets(chunk)));
      stored.set_xxh3(fingerprint.hash);
      writer.add(stored);
    }
  }
  return writer.finish();
}

bool Inventory::Match::has_bit(const std::string& bitmap, int64_t sample) const {
  const int64_t bit = first_sample + sample;
  return bit / 8 < std::ssize(bitmap) && (bitmap[bit / 8] >> bit % 8 & 1) != 0;
}

void Inventory::Match::copy_bits(const std::string& bitmap, const Dataset& dataset, std::vector<bool>& flags) const {
  if (!now) return;
  const int64_t first = *now * dataset.info().samples_per_chunk;
  for (int64_t sample = 0; sample < std::min(set.samples_per_chunk(), std::ssize(flags) - first); ++sample) {
    if (has_bit(bitmap, sample)) flags[first + sample] = true;
  }
}

std::optional<Inventory> Inventory::of(const fs::path& checkpoint) {
  if (checkpoint.empty() || !fs::exists(checkpoint / kInventoryFile)) return std::nullopt;
  return Inventory(checkpoint / kInventoryFile);
}

void Inventory::read(const Choose& choose, const Take& take) const {
  const File file = File::open(file_, O_RDONLY);
  protobuf::io::FileInputStream stream(file.descriptor());
  bool has_ended = false;
  const auto next = [&](protobuf::MessageLite& message) {
    message.Clear();
    return protobuf::util::ParseDelimitedFromZeroCopyStream(&message, &stream, &has_ended);
  };
  const auto fail_damaged = [&] { fail(ErrorCode::kDataLoss, "{} is damaged", file_.string()); };
  InventorySet set;
  InventoryChunk chunk;
  while (next(set)) {
    if (set.samples_per_chunk() < 1 || std::max(set.samples(), set.samples_per_chunk()) > INT32_MAX) fail_damaged();
    const bool is_chosen = choose(set);
    for (int64_t first = 0; first < set.samples(); first += set.samples_per_chunk()) {
      if (!next(chunk)) fail_damaged();
      if (is_chosen) take(set, chunk, first);
    }
  }
  if (!has_ended) fail_damaged();
}

void Inventory::for_each_name(const std::string& path, const std::function<void(const std::string&)>& take) const {
  read(first_at(path), [&](const InventorySet&, const InventoryChunk& chunk, int64_t) { take(chunk.name()); });
}

void Inventory::match(const Dataset& dataset, const Choose& choose,
                      const std::function<void(const Match&)>& take) const {
  using Entry = std::pair<uint64_t, int64_t>;
  std::vector<Entry> by_name(chunks_of(dataset));
  for (int64_t chunk = 0; chunk < std::ssize(by_name); ++chunk)
    by_name[chunk] = {hash_of(chunk_name(dataset, chunk)), chunk};
  std::ranges::sort(by_name);
  read(choose, [&](const InventorySet& set, const InventoryChunk& chunk, int64_t first) {
    const auto found = std::ranges::equal_range(by_name, hash_of(chunk.name()), {}, &Entry::first);
    take({set, chunk, first, found.empty() ? std::nullopt : std::optional(found.front().second)});
  });
}

std::optional<std::vector<bool>> Inventory::held_out(const UsedSet& set, uint64_t key) const {
  std::optional<std::vector<bool>> flags;
  const std::string* bitmap = nullptr;
  const auto has_split = [&](const InventorySet& stored) {
    const auto found = std::ranges::find(stored.splits(), key, &internal::InventorySplit::key);
    if (flags || stored.path() != set.path || found == stored.splits().end()) return false;
    flags.emplace(set.dataset->info().samples);
    bitmap = &found->held_out();
    return true;
  };
  match(*set.dataset, has_split, [&](const Match& one) { one.copy_bits(*bitmap, *set.dataset, *flags); });
  return flags;
}

void Inventory::restore(const UsedSet& set, const std::set<std::string>& skipped) const {
  const Dataset& dataset = *set.dataset;
  const bool has_single_samples = dataset.info().samples_per_chunk == 1;
  std::vector<bool> is_listed(chunks_of(dataset));
  int64_t samples = 0;
  std::string difference;
  match(dataset, first_at(set.path), [&](const Match& one) {
    samples = one.set.samples();
    if (one.now) is_listed[*one.now] = true;
    if (!one.now && difference.empty()) difference = fmt::format("{:?} is gone", one.chunk.name());
  });
  if (const auto added = std::find(is_listed.begin(), is_listed.end(), false); added != is_listed.end()) {
    difference = fmt::format("{:?} is new", chunk_name(dataset, added - is_listed.begin()));
  }
  const int64_t unreadable = count_unreadable(dataset);
  if (difference.empty() && unreadable > std::max<int64_t>(samples / 100, 1) && !dataset.info().skipped.empty()) {
    const SkippedFile& first = dataset.info().skipped.front();
    difference = fmt::format("over 1% cannot be read, such as {} ({})", first.path, first.reason);
  }
  if (samples != dataset.info().samples || !difference.empty()) {
    fail_data_changed(set, fmt::format("had {} samples, and now has {}{}", samples, dataset.info().samples - unreadable,
                                       has_single_samples ? fmt::format(": {}", difference) : ""));
  }

  Fingerprints& fingerprints = dataset.fingerprints();
  read(first_at(set.path), [&](const InventorySet& stored, const InventoryChunk& chunk, int64_t first) {
    const int64_t index = first / stored.samples_per_chunk();
    if (index >= fingerprints.size()) return;
    Fingerprint before{{chunk.bytes(), chunk.version()}, chunk.xxh3()};
    const Fingerprint now = fingerprints.get(index);
    if (const std::optional<uint32_t> targets = dataset.hash_targets(index)) {
      if (chunk.version() >> 32 != *targets) {
        fail_data_changed(set, fmt::format("gives {:?} other labels or values than it did", chunk.name()));
      }
      const bool is_same = chunk.version() == stored_version(now.stamp.version, targets);
      before.stamp.version = is_same ? now.stamp.version : static_cast<uint32_t>(chunk.version());
    }
    if (now.stamp == Stamp() || (now.stamp != before.stamp && skipped.contains(path_of(set, index)))) {
      fingerprints.set(index, before);  // It is checked if it can ever be read again.
    } else if (was_edited(set, index, before, now)) {
      fail_data_changed(set,
                        has_single_samples ? fmt::format("has another {:?} than it had", chunk.name()) : "was edited");
    } else if (now.hash == 0) {
      fingerprints.set(index, {now.stamp, before.hash});
    }
  });
}

void share_hashes(const Dataset& dataset, const ProcessGroup& group) {
  if (group.ranks() == nullptr) return;
  Fingerprints& fingerprints = dataset.fingerprints();
  int64_t known = 0;
  while (known < fingerprints.size() && fingerprints.get(known).hash != 0) ++known;
  if (!group.any(known < fingerprints.size())[0]) return;
  constexpr int64_t kAtOnce = 2048;
  for (int64_t first = 0; first < fingerprints.size(); first += kAtOnce) {
    std::vector<uint64_t> hashes(std::min(kAtOnce, fingerprints.size() - first));
    const size_t bytes = std::span(hashes).size_bytes();
    for (int64_t i = 0; i < std::ssize(hashes); ++i) hashes[i] = fingerprints.get(first + i).hash;
    for (const std::string& theirs : group.ranks()->gather({reinterpret_cast<const char*>(hashes.data()), bytes})) {
      if (theirs.size() != bytes) fail(ErrorCode::kFailedPrecondition, "the ranks do not see the same samples");
      std::memcpy(hashes.data(), theirs.data(), bytes);
      for (int64_t i = 0; i < std::ssize(hashes); ++i) {
        const Fingerprint own = fingerprints.get(first + i);
        if (own.hash == 0 && hashes[i] != 0) fingerprints.set(first + i, {own.stamp, hashes[i]});
      }
    }
  }
}

bool had_same_names(const fs::path& checkpoint, const Dataset& dataset) {
  uint64_t hash = 0;
  for (int64_t index = 0; index < dataset.info().samples; ++index) hash = hash_of(dataset.name(index), hash);
  const SafetensorsReader optimizer(File::open(checkpoint / kOptimizerFile, O_RDONLY));
  return std::ranges::any_of(optimizer.metadata(), [text = fmt::format("{:016x}", hash)](const auto& entry) {
    return entry.first.ends_with(".xxh3") && entry.second == text;
  });
}

void check_same_names(const fs::path& checkpoint, const UsedSet& set) {
  if (had_same_names(checkpoint, *set.dataset)) return;
  fail_data_changed(set,
                    fmt::format("now has {} samples, which are not those that it had", set.dataset->info().samples));
}

int64_t count_files(const Dataset& dataset) {
  return dataset.info().samples + std::ssize(dataset.info().skipped) - count_unreadable(dataset);
}

}  // namespace traind
