#pragma once

#include <array>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "engine/collectives/ranks.h"

namespace traind {

// The collectives that a job's ranks run on the host, beside a step's all-reduce. All ranks must make the same calls in
// the same order, and each call waits for the others. A worker that is alone is a group of one, and waits for nothing.
class ProcessGroup {
 public:
  using Texts = std::map<std::string, std::string>;

  ProcessGroup() = default;
  // `ranks` must outlive this.
  explicit ProcessGroup(Ranks& ranks) : ranks_(&ranks) {}

  // Null in a group of one.
  Ranks* ranks() const { return ranks_; }
  int rank() const { return ranks_ ? ranks_->rank() : 0; }
  int size() const { return ranks_ ? ranks_->count() : 1; }
  // Rank 0 reports for the job, and writes its checkpoints.
  bool leads() const { return rank() == 0; }

  // For each flag, whether any rank has set it. Quick enough for every step.
  template <typename... Flags>
  std::array<bool, sizeof...(Flags)> any(Flags... flags) const {
    std::array votes{static_cast<float>(flags)...};
    if (ranks_) ranks_->sum(votes);
    return std::apply([](auto... count) { return std::array{count > 0 ...}; }, votes);
  }

  // Replaces each value by its sum over the ranks. All ranks get the same bits.
  void all_reduce(std::span<double> values) const;
  // Every rank's bytes, by rank.
  std::vector<std::string> all_gather(const std::string& own) const;
  // Every rank's entries. Of two with the same key, the lower rank's is kept.
  Texts merge(const Texts& own) const;

 private:
  Ranks* ranks_ = nullptr;
};

}  // namespace traind
