#pragma once

#include <functional>

#include "engine/graph/graph.h"

namespace traind {

// Averages tensors over the ranks, many at a time. A full bucket travels while the graph goes on, and is taken back
// when the next one leaves. So two are alive at most, and the links have work while backward does.
class Buckets {
 public:
  // Appends what is done with a mean.
  using Use = std::function<void(Value mean)>;

  // A bucket leaves once it holds `bytes`.
  Buckets(int ranks, int64_t bytes) : ranks_(ranks), full_bytes_(bytes) {}

  // Calls `use` from a later add() or from finish(); at once if there is only one rank.
  void add(Value own, Use use);
  void finish();

 private:
  struct Entry {
    Value share;  // A vector.
    Shape shape;
    Use use;
    int64_t offset = 0;
  };
  struct Bucket {
    std::vector<Entry> entries;
    int64_t bytes = 0;
    Value pending;
  };

  void send();
  void receive();

  int ranks_;
  int64_t full_bytes_;
  Bucket filling_;
  Bucket travelling_;
};

}  // namespace traind
