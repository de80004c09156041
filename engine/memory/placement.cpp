#include "engine/memory/placement.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "engine/memory/skyline.h"
#include "engine/tensor/random.h"

namespace traind {
namespace {

// The search settles for more waste, as a share of the live bytes, the more blocks it has stacked.
constexpr double kGoodWaste = 0.005;
constexpr double kFairWaste = 0.015;
constexpr int64_t kBlocksForGood = 20'000;
constexpr int64_t kBlocksForFair = 400'000;
constexpr int kMostPasses = 1200;

// Renumbers the times at which anything happens as 0, 1, 2...
void compact_times(std::vector<Request>& blocks) {
  std::vector<int> times;
  for (const auto& [bytes, lifetime] : blocks) times.insert(times.end(), {lifetime.begin, lifetime.end});
  std::ranges::sort(times);
  times.erase(std::unique(times.begin(), times.end()), times.end());
  const auto rank = [&](int time) { return static_cast<int>(std::ranges::lower_bound(times, time) - times.begin()); };
  for (auto& [bytes, lifetime] : blocks) lifetime = {rank(lifetime.begin), rank(lifetime.end)};
}

// Long live ranges go lowest, which stacks a step's saved activations with no gaps. Where recomputation leaves little
// room, large blocks must also go in before small ones fragment the skyline. So three weightings alternate.
std::array<std::vector<double>, 3> first_priorities(const std::vector<Request>& blocks) {
  std::array<std::vector<double>, 3> priorities;
  for (const auto& [bytes, lifetime] : blocks) {
    const double length = lifetime.end - lifetime.begin;
    priorities[0].push_back(length * std::sqrt(bytes));
    priorities[1].push_back(length);
    priorities[2].push_back(length * bytes);
  }
  return priorities;
}

// After each pass, the blocks that stuck out get more priority.
Placement search(const std::vector<Request>& blocks, int64_t bytes_below) {
  const int64_t bound = std::ranges::max(live_bytes_over_time(blocks));
  std::array weightings = first_priorities(blocks);
  Skyline skyline(blocks);
  Random random{0};
  Placement best;
  for (int pass = 0;; ++pass) {
    std::vector<double>& priorities = weightings[pass % weightings.size()];
    const Placement latest = skyline.stack(priorities);
    if (pass == 0 || latest.bytes < best.bytes) best = latest;

    const int64_t stacked = (pass + 1) * std::ssize(blocks);
    const double waste = stacked < kBlocksForGood ? kGoodWaste : kFairWaste;
    if (best.bytes - bound <= waste * (bytes_below + bound) || stacked >= kBlocksForFair || pass == kMostPasses) {
      return best;
    }
    const int64_t goal = std::midpoint(bound, best.bytes);
    for (size_t block = 0; block < blocks.size(); ++block) {
      if (latest.offsets[block] + blocks[block].bytes > goal) priorities[block] *= random.uniform(1, 5);
    }
  }
}

}  // namespace

Placement place(const std::vector<Request>& requests) {
  Lifetime always{std::numeric_limits<int>::max(), 0};
  for (const auto& [bytes, lifetime] : requests) {
    if (!lifetime.empty()) always = {std::min(always.begin, lifetime.begin), std::max(always.end, lifetime.end)};
  }

  // What is always alive loses nothing by lying at the bottom.
  Placement result{.offsets = std::vector<int64_t>(requests.size())};
  std::vector<size_t> others;
  for (size_t index = 0; index < requests.size(); ++index) {
    const auto& [bytes, lifetime] = requests[index];
    if (lifetime.empty() || bytes == 0) continue;
    if (lifetime.begin == always.begin && lifetime.end == always.end) {
      result.offsets[index] = std::exchange(result.bytes, result.bytes + bytes);
    } else {
      others.push_back(index);
    }
  }

  std::ranges::stable_sort(others, {}, [&](size_t index) { return requests[index].lifetime.begin; });
  std::vector<Request> blocks;
  blocks.reserve(others.size());
  for (const size_t index : others) blocks.push_back(requests[index]);
  compact_times(blocks);
  const Placement above = search(blocks, result.bytes);
  for (size_t block = 0; block < blocks.size(); ++block)
    result.offsets[others[block]] = result.bytes + above.offsets[block];
  result.bytes += above.bytes;
  return result;
}

std::vector<Request> requests_of(const Program& program) {
  std::vector<Request> requests;
  for (const Lifetime& lifetime : find_lifetimes(program)) {
    requests.push_back({program.buffers[requests.size()].bytes, lifetime});
  }
  return requests;
}

std::vector<int64_t> live_bytes_over_time(const std::vector<Request>& requests) {
  std::vector<int64_t> changes(1);
  for (const auto& [bytes, lifetime] : requests) {
    if (lifetime.empty()) continue;
    changes.resize(std::max<size_t>(changes.size(), lifetime.end + 1));
    changes[lifetime.begin] += bytes;
    changes[lifetime.end] -= bytes;
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

}  // namespace traind
