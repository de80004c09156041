#include "engine/memory/placement.h"

#include <limits>
#include <numeric>

namespace traind {

// Largest first, each into the tightest gap that its neighbours in time leave.
Placement place(const std::vector<Request>& requests) {
  std::vector<size_t> order(requests.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t index) { return requests[index].bytes; });

  struct Placed {
    int64_t offset;
    Request request;
  };
  std::vector<Placed> placed;  // By offset.
  Placement result{.offsets = std::vector<int64_t>(requests.size())};
  for (const size_t index : order) {
    const Request& request = requests[index];
    if (request.lifetime.empty()) continue;
    std::optional<int64_t> best;
    int64_t best_gap = std::numeric_limits<int64_t>::max();
    int64_t free_from = 0;
    for (const Placed& other : placed) {
      if (!other.request.lifetime.overlaps(request.lifetime)) continue;
      const int64_t gap = other.offset - free_from;
      if (gap >= request.bytes && gap < best_gap) {
        best = free_from;
        best_gap = gap;
      }
      free_from = std::max(free_from, other.offset + other.request.bytes);
    }
    const int64_t offset = result.offsets[index] = best.value_or(free_from);
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::offset), {offset, request});
    result.bytes = std::max(result.bytes, offset + request.bytes);
  }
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
