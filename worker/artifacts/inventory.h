#pragma once

// A checkpoint's record of its job's data: the samples' names and fingerprints, and which were trained on or held out.
// manifest.proto defines the file.

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "engine/data/split.h"
#include "traind/internal/manifest.pb.h"

namespace traind {

class ProcessGroup;

inline constexpr const char* kInventoryFile = "inventory.pb";

// A data set, as a job uses it.
struct UsedSet {
  // The key of the job file that first names it.
  std::string field;
  std::string path;
  std::shared_ptr<const Dataset> dataset;
  // By a hash of the keys that asked for each.
  std::map<uint64_t, Split> splits;

  // Whether its samples are in a bucket, where a new stamp means other bytes, and reading them to see would be costly.
  bool is_remote() const;
};

// `trained` has the samples that each phase trains on. Gives the file's entry in the manifest, and leaves it unsynced.
internal::StoredFile write_inventory(File& file, std::span<const UsedSet> sets, std::span<const Subset> trained);

// Reads the file anew for each question, so it holds nothing of it.
class Inventory {
 public:
  // One of its chunks, and the chunk that has the same name in a set as it is now.
  struct Match {
    const internal::InventorySet& set;
    const internal::InventoryChunk& chunk;
    int64_t first_sample;
    std::optional<int64_t> now;

    // Sets the flags of the present samples whose bits are set in one of `set`'s bitmaps.
    void copy_bits(const std::string& bitmap, const Dataset& dataset, std::vector<bool>& flags) const;
    bool has_bit(const std::string& bitmap, int64_t sample = 0) const;
  };
  using Choose = std::function<bool(const internal::InventorySet&)>;

  // Empty if the checkpoint has none.
  static std::optional<Inventory> of(const std::filesystem::path& checkpoint);

  void for_each_name(const std::string& path, const std::function<void(const std::string&)>& take) const;
  // Goes through the chunks of the sets that are chosen.
  void match(const Dataset& dataset, const Choose& choose, const std::function<void(const Match&)>& take) const;

  // The samples of the set, as it is now, that this split held out. Empty if there was no such split.
  std::optional<std::vector<bool>> held_out(const UsedSet& set, uint64_t key) const;

  // Gives the set the fingerprints that it had. Throws kFailedPrecondition if it has gained or lost a sample, or if one
  // was edited that is not among the paths in `skipped`. One sample, or up to 1%, may be gone.
  void restore(const UsedSet& set, const std::set<std::string>& skipped) const;

 private:
  explicit Inventory(std::filesystem::path file) : file_(std::move(file)) {}

  using Take = std::function<void(const internal::InventorySet&, const internal::InventoryChunk&, int64_t)>;
  void read(const Choose& choose, const Take& take) const;

  std::filesystem::path file_;
};

// Gives each rank the hashes of what the others have read, as only the first writes checkpoints. All must call it.
void share_hashes(const Dataset& dataset, const ProcessGroup& group);

// For a checkpoint without an inventory, which has only a hash of each set's names: whether this is one of those sets.
bool had_same_names(const std::filesystem::path& checkpoint, const Dataset& dataset);

// Throws kFailedPrecondition if it is not.
void check_same_names(const std::filesystem::path& checkpoint, const UsedSet& set);

// Its samples and the files that its scan left out, each once.
int64_t count_files(const Dataset& dataset);

}  // namespace traind
