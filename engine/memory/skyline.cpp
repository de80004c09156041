#include "engine/memory/skyline.h"

#include <bit>
#include <limits>

namespace traind {
namespace {

constexpr int64_t kWall = std::numeric_limits<int64_t>::max();  // The height before the first time and after the last.
constexpr int kNever = std::numeric_limits<int>::max();

// A block's bonus for reaching an end of the segment. It applies again if the block is level with that neighbour.
constexpr double kFlushFactor = 8;

}  // namespace

Skyline::Skyline(std::vector<Request> blocks)
    : blocks_(std::move(blocks)), leaves_(static_cast<int>(std::bit_ceil(blocks_.size()))) {
  for (const Request& block : blocks_) end_ = std::max(end_, block.lifetime.end);
  ending_at_.resize(end_ + 1);
  for (int block = 0; block < std::ssize(blocks_); ++block) {
    first_from_.resize(blocks_[block].lifetime.begin + 1, block);
    ending_at_[blocks_[block].lifetime.end].push_back(block);
  }
  first_from_.resize(end_ + 1, static_cast<int>(blocks_.size()));
}

Placement Skyline::stack(const std::vector<double>& priorities) {
  waiting_.assign(2 * leaves_, {0, kNever});
  for (size_t block = 0; block < blocks_.size(); ++block) {
    waiting_[leaves_ + block] = {priorities[block], blocks_[block].lifetime.end};
  }
  for (int node = leaves_ - 1; node > 0; --node) update(node);
  segments_.assign(end_ + 1, {kWall, kNone, kNone});
  segments_[0] = {0, kNone, end_};
  lowest_ = {};
  lowest_.emplace(0, 0);

  Placement result{.offsets = std::vector<int64_t>(blocks_.size())};
  while (waiting_[1].first_end != kNever) {
    const auto [height, begin] = lowest_.top();
    lowest_.pop();
    const Segment segment = segments_[begin];
    if (segment.end == kNone || segment.height != height) continue;

    const int block = choose(begin);
    if (block == kNone) {
      raise(begin, std::min(begin == 0 ? kWall : segments_[segment.previous].height, segments_[segment.end].height));
      continue;
    }
    const auto& [bytes, lifetime] = blocks_[block];
    result.offsets[block] = height;
    result.bytes = std::max(result.bytes, height + bytes);
    waiting_[leaves_ + block] = {0, kNever};
    for (int node = (leaves_ + block) / 2; node > 0; node /= 2) update(node);
    if (lifetime.end < segment.end) {
      split(begin, lifetime.end);
      lowest_.emplace(height, lifetime.end);
    }
    if (lifetime.begin > begin) {
      split(begin, lifetime.begin);
      lowest_.emplace(height, begin);
    }
    raise(lifetime.begin, height + bytes);
  }
  return result;
}

int Skyline::choose(int begin) const {
  const auto [height, previous, end] = segments_[begin];
  Choice best;
  const auto consider = [&](int block) {
    const auto& [bytes, lifetime] = blocks_[block];
    if (lifetime.begin < begin || lifetime.end > end) return;
    const auto factor = [&](int neighbour) {
      const bool is_level = neighbour != kNone && segments_[neighbour].height == height + bytes;
      return is_level ? kFlushFactor * kFlushFactor : kFlushFactor;
    };
    double score = waiting_[leaves_ + block].top_priority;
    if (lifetime.begin == begin) score *= factor(previous);
    if (lifetime.end == end) score *= factor(end);
    if (score > best.score) best = {block, score};
  };
  for (int block = first_from_[begin]; block < first_from_[begin + 1]; ++block) consider(block);
  for (const int block : ending_at_[end]) consider(block);

  // The search starts at the smallest subtree that has all the blocks that begin on the segment.
  const int first = first_from_[begin];
  const int last = first_from_[end] - 1;
  if (first > last) return kNone;
  const int levels = std::bit_width<unsigned>(first ^ last);
  search((leaves_ + first) >> levels, first >> levels << levels, 1 << levels, {begin, end}, best);
  return best.block;
}

// The node has the blocks [first, first + width).
void Skyline::search(int node, int first, int width, const Lifetime& segment, Choice& best) const {
  const auto [top_priority, first_end] = waiting_[node];
  if (top_priority <= best.score || first_end > segment.end || first + width <= first_from_[segment.begin]) return;
  if (width == 1) {
    best = {first, top_priority};
    return;
  }
  const int half = width / 2;
  const int likelier = waiting_[2 * node + 1].top_priority > waiting_[2 * node].top_priority ? 1 : 0;
  for (const int side : {likelier, 1 - likelier}) search(2 * node + side, first + side * half, half, segment, best);
}

void Skyline::update(int node) {
  const Waiting& left = waiting_[2 * node];
  const Waiting& right = waiting_[2 * node + 1];
  waiting_[node] = {std::max(left.top_priority, right.top_priority), std::min(left.first_end, right.first_end)};
}

void Skyline::split(int begin, int at) {
  Segment& segment = segments_[begin];
  segments_[at] = {segment.height, begin, segment.end};
  segments_[segment.end].previous = at;
  segment.end = at;
}

void Skyline::raise(int begin, int64_t height) {
  Segment& segment = segments_[begin];
  segment.height = height;
  if (segments_[segment.end].height == height) merge_into_previous(segment.end);
  if (begin > 0 && segments_[segment.previous].height == height) {
    merge_into_previous(begin);
  } else {
    lowest_.emplace(height, begin);
  }
}

void Skyline::merge_into_previous(int begin) {
  Segment& segment = segments_[begin];
  segments_[segment.previous].end = segment.end;
  segments_[segment.end].previous = segment.previous;
  segment.end = kNone;
}

}  // namespace traind
