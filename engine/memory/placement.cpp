#include "engine/memory/placement.h"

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
constexpr int64_t kBlocksForGood = 40'000;
constexpr int64_t kBlocksForFair = 400'000;
constexpr int kMostPasses = 1000;

// Renumbers the times at which anything happens as 0, 1, 2...
void compact_times(std::vector<Request>& blocks) {
  std::vector<int> times;
  for (const auto& [bytes, lifetime] : blocks) times.insert(times.end(), {lifetime.begin, lifetime.end});
  std::ranges::sort(times);
  times.erase(std::unique(times.begin(), times.end()), times.end());
  const auto rank = [&](int time) { return static_cast<int>(std::ranges::lower_bound(times, time) - times.begin()); };
  for (auto& [bytes, lifetime] : blocks) lifetime = {rank(lifetime.begin), rank(lifetime.end)};
}

// The longest lives go lowest, which stacks a step's saved activations with no gaps and is often enough. Each further
// pass gives more priority to the blocks that stuck out in the one before.
Placement search(const std::vector<Request>& blocks, int64_t bytes_below) {
  const int64_t bound = std::ranges::max(live_bytes_over_time(blocks));
  std::vector<double> priorities;
  priorities.reserve(blocks.size());
  for (const auto& [bytes, lifetime] : blocks) priorities.push_back(lifetime.end - lifetime.begin);

  Skyline skyline(blocks);
  Random random{0};
  Placement latest = skyline.stack(priorities);
  Placement best = latest;
  for (int passes = 1; passes < kMostPasses; ++passes) {
    const int64_t stacked = passes * std::ssize(blocks);
    const double waste = stacked < kBlocksForGood ? kGoodWaste : kFairWaste;
    if (best.bytes - bound <= waste * (bytes_below + bound) || stacked >= kBlocksForFair) break;

    const int64_t goal = std::midpoint(bound, best.bytes);
    for (size_t block = 0; block < blocks.size(); ++block) {
      if (latest.offsets[block] + blocks[block].bytes > goal) priorities[block] *= 1 + 1.5 * random.uniform();
    }
    latest = skyline.stack(priorities);
    if (latest.bytes < best.bytes) best = latest;
  }
  return best;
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
