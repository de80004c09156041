#pragma once

#include <queue>

#include "engine/memory/placement.h"

namespace traind {

// Stacks blocks from offset 0 upwards, with time running across. The top of what is stacked so far is a row of ledges.
// The lowest ledge takes the waiting block that suits it best or, if none fits on it, is given up and rises to its
// lower neighbour. One pass takes about O(n log n).
class Skyline {
 public:
  // No lifetime may be empty, and they must be sorted by their beginnings. Memory grows with the last time.
  explicit Skyline(std::vector<Request> blocks);

  // A block's claim to a ledge is its positive priority, multiplied for each step in the skyline that it avoids.
  Placement stack(const std::vector<double>& priorities);

 private:
  static constexpr int kNone = -1;

  // Kept at the time at which it begins.
  struct Ledge {
    int64_t height;
    int previous;
    int end;  // kNone once it has merged into the previous one.
  };

  // Of the waiting blocks under a node of a binary tree. With none, the priority is 0.
  struct Waiting {
    double top_priority;
    int first_end;
  };

  struct Choice {
    int block = kNone;
    double claim = 0;
  };

  int choose(int begin) const;
  void search(int node, int first, int width, const Lifetime& ledge, Choice& best) const;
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
  std::vector<Ledge> ledges_;

  // Heights and beginnings of ledges, some of them out of date.
  using Entry = std::pair<int64_t, int>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lowest_;
};

}  // namespace traind
