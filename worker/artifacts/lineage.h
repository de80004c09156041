#pragma once

#include <filesystem>
#include <vector>

#include "worker/artifacts/inventory.h"

namespace traind {

// Which samples of a set the checkpoint that a job starts from was trained on. Validating on those would flatter it.
// They are known by their names where the set is the same one, and else by their content.
class Lineage {
 public:
  // `set` must outlive this.
  Lineage(const std::filesystem::path& checkpoint, const UsedSet& set);

  // May read the sample.
  bool was_trained_on(int64_t index) const;
  int64_t bytes() const;

 private:
  void read(const Inventory& inventory, const std::string& path);
  void infer(const std::filesystem::path& checkpoint, const v1::DataSpec& earlier);

  const Dataset& dataset_;
  // By sample: whether the checkpoint knows its name, and has it as trained on.
  std::vector<bool> is_known_;
  std::vector<bool> is_trained_;
  // The size and the hash of each file that it was trained on, sorted.
  std::vector<std::pair<int64_t, uint64_t>> contents_;
};

}  // namespace traind
