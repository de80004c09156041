#pragma once

#include <queue>

#include "engine/memory/placement.h"

namespace traind {

// Best-fit skyline packing. Blocks are stacked from offset 0 upwards, with time running across, and the top of the
// stack is a row of level segments. The lowest segment takes the unplaced block that scores best on it or, if none
// fits, is raised to its lower neighbour. One pass takes about O(n log n).
class Skyline {
 public:
  // The blocks' lifetimes must be non-empty and sorted by their starts. Memory use grows with the last
  // time.
  explicit Skyline(std::vector<Request> blocks);

  // A block's score on a segment is its priority, which must be positive, times a bonus for each step in the skyline
  // that it avoids.
  Placement stack(const std::vector<double>& priorities);

 private:
  static constexpr int kNone = -1;

  // A level part of the skyline, indexed by the time at which it begins.
  struct Segment {
    int64_t height;
    int previous;
    int end;  // kNone once the segment has merged into the previous one.
  };

  // A summary of the unplaced blocks under one node of a binary tree. With none, the priority is 0.
  struct Waiting {
    double top_priority;
    int first_end;
  };

  struct Choice {
    int block = kNone;
    double score = 0;
  };

  int choose(int begin) const;
  void search(int node, int first, int width, const Lifetime& segment, Choice& best) const;
  void update(int node);
  void split(int begin, int at);
  void raise(int begin, int64_t height);
  void merge_into_previous(int begin);

  std::vector<Request> blocks_;
  int end_ = 0;
  std::vector<int> first_from_;              // By time: the first block that begins then or later.
  std::vector<std::vector<int>> ending_at_;  // By time.

  int leaves_;
  std::vector<Waiting> waiting_;  // The root is 1, and block i is leaves_ + i.
  std::vector<Segment> segments_;

  // A min-heap of the segments' heights and beginnings. Some entries are stale.
  using Entry = std::pair<int64_t, int>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lowest_;
};

}  // namespace traind
