#pragma once

#include <cstdint>

#include "engine/data/dataset.h"

namespace traind {

// Whether one request is better than two for a sample and the one that is stored after it.
bool are_neighbours(const StoredRange& one, const StoredRange& next);

// How a set's samples lie in its files, judged by a few hundred of them.
struct Packing {
  static Packing of(const Subset& samples);

  // The mean, with what lies between neighbours. 0 if the set does not say where its samples lie.
  int64_t sample_bytes = 0;
  // How many neighbours make a request of a good size.
  int64_t run_length = 1;
};

// The order in which each epoch takes the positions from 0 to `size`. It needs no table, so any thread can work on any
// part of any epoch.
//
// With a run length above 1, what is shuffled is runs of neighbouring positions, and the positions within each run.
// The runs are dealt into lanes, and the epoch takes one position from each lane in turn. So a batch holds one sample
// from each of many runs, and only a run for each lane is open at a time. A lane always feeds the same place of a
// batch, so each run is read by one rank.
class EpochOrder {
 public:
  struct Options {
    int64_t size = 0;
    bool shuffle = false;
    int64_t run_length = 1;
    // Over all ranks.
    int64_t batch = 1;
  };
  struct Entry {
    int64_t position;
    // The entries of an epoch that have the same value here are near each other, in the set and in the order.
    int64_t run;
  };

  explicit EpochOrder(const Options& options);

  // `key` is the epoch's random key.
  Entry at(int64_t turn, uint64_t key) const;

  // Small sets have shorter runs than were asked for.
  int64_t run_length() const { return run_length_; }
  // The runs that are open at a time, over all ranks.
  int64_t lanes() const { return lanes_; }

 private:
  Entry in_lanes(int64_t turn, uint64_t key) const;

  Options options_;
  int64_t run_length_;
  int64_t lanes_ = 1;
};

}  // namespace traind
