#include "engine/memory/footprint.h"

namespace traind {
namespace {

using Repeats = std::span<const Footprint::Repeat>;

// Turns each innermost loop that leaves no gaps into a longer run. Says whether there was one.
bool fold(Footprint& footprint) {
  auto& [begin, run_bytes, repeats] = footprint;
  const size_t before = repeats.size();
  for (; !repeats.empty() && repeats.back().stride <= run_bytes; repeats.pop_back()) {
    run_bytes += (repeats.back().count - 1) * repeats.back().stride;
  }
  return repeats.size() < before;
}

// The start of the first run that ends after `position`.
std::optional<int64_t> next_run(int64_t begin, int64_t run_bytes, Repeats repeats, int64_t position) {
  if (repeats.empty()) return begin + run_bytes > position ? std::optional(begin) : std::nullopt;
  const auto [stride, count] = repeats.front();
  for (int64_t i = std::clamp<int64_t>((position - begin) / stride, 0, count - 1); i < count; ++i) {
    if (const auto found = next_run(begin + i * stride, run_bytes, repeats.subspan(1), position)) return found;
  }
  return std::nullopt;
}

// Whether holds(start) for the start of every run.
template <typename Predicate>
bool all_runs(int64_t begin, Repeats repeats, const Predicate& holds) {
  if (repeats.empty()) return holds(begin);
  for (int64_t i = 0; i < repeats.front().count; ++i) {
    if (!all_runs(begin + i * repeats.front().stride, repeats.subspan(1), holds)) return false;
  }
  return true;
}

}  // namespace

Footprint Footprint::of(const View& view, int64_t base) {
  const auto& [shape, strides, offset] = view.layout;
  const int64_t element = size_of(view.dtype);
  int64_t begin = base + offset * element;
  std::vector<Repeat> axes;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 1 || strides[axis] == 0) continue;
    if (strides[axis] < 0) begin += (shape[axis] - 1) * strides[axis] * element;
    axes.push_back({std::abs(strides[axis]) * element, shape[axis]});
  }
  std::ranges::sort(axes, std::greater{});

  Footprint result{begin, element};
  for (const Repeat& axis : axes) {
    if (!result.repeats.empty() && result.repeats.back().stride == axis.stride * axis.count) {
      result.repeats.back() = {axis.stride, axis.count * result.repeats.back().count};
    } else {
      result.repeats.push_back(axis);
    }
  }
  fold(result);
  return result;
}

int64_t Footprint::end() const {
  int64_t last = begin;
  for (const auto& [stride, count] : repeats) last += (count - 1) * stride;
  return last + run_bytes;
}

bool Footprint::intersects(const Footprint& other) const {
  if (other.begin >= end() || begin >= other.end()) return false;
  if (repeats.size() == 1 && repeats == other.repeats) {
    const int64_t both = std::max(begin + run_bytes, other.begin + other.run_bytes) - std::min(begin, other.begin);
    if (both <= repeats[0].stride) return both < run_bytes + other.run_bytes;
  }
  return !all_runs(other.begin, other.repeats, [&](int64_t start) {
    const std::optional<int64_t> own = next_run(begin, run_bytes, repeats, start);
    return !own || *own >= start + other.run_bytes;
  });
}

void Coverage::add(Footprint written) {
  std::map<int64_t, int64_t>& runs = runs_[written.repeats];
  int64_t end = written.begin + written.run_bytes;
  for (auto run = runs.upper_bound(end); run != runs.begin() && std::prev(run)->second >= written.begin;) {
    --run;
    written.begin = std::min(written.begin, run->first);
    end = std::max(end, run->second);
    run = runs.erase(run);
  }
  written.run_bytes = end - written.begin;
  if (fold(written)) return add(std::move(written));
  runs.emplace(written.begin, end);
}

bool Coverage::contains(const Footprint& read) const {
  const auto has_first_run = [&](const std::vector<Footprint::Repeat>& repeats, int64_t end) {
    const auto nest = runs_.find(repeats);
    if (nest == runs_.end()) return false;
    const auto after = nest->second.upper_bound(read.begin);
    return after != nest->second.begin() && std::prev(after)->second >= end;
  };
  return has_first_run({}, read.end()) || has_first_run(read.repeats, read.begin + read.run_bytes) ||
         all_runs(read.begin, read.repeats, [&](int64_t start) { return contains_run(start, start + read.run_bytes); });
}

bool Coverage::contains_run(int64_t begin, int64_t end) const {
  while (begin < end) {
    int64_t reach = begin;
    for (const auto& [repeats, runs] : runs_) {
      for (const auto& [first, last] : runs) {
        const std::optional<int64_t> start = next_run(first, last - first, repeats, begin);
        if (start && *start <= begin) reach = std::max(reach, *start + last - first);
      }
    }
    if (reach == begin) return false;
    begin = reach;
  }
  return true;
}

}  // namespace traind
