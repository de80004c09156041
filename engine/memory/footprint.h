#pragma once

// Sets of bytes that strided views touch. Whole tensors and slices along one axis take constant time, whatever their
// size; other mixtures are walked run by run.

#include <map>

#include "engine/passes/program.h"

namespace traind {

// The bytes of one view: equal runs, repeated by a nest of loops.
struct Footprint {
  struct Repeat {
    int64_t stride;
    int64_t count;

    auto operator<=>(const Repeat&) const = default;
  };

  // The footprint of a non-empty view whose buffer starts at `base`.
  static Footprint of(const View& view, int64_t base);

  int64_t end() const;

  // `*this` must be the footprint of a writable view, whose loops do not interleave.
  bool intersects(const Footprint& other) const;

  int64_t begin;
  int64_t run_bytes;
  std::vector<Repeat> repeats;  // By falling stride. Each stride is longer than a run.
};

// The union of the footprints of writes.
class Coverage {
 public:
  void add(Footprint written);
  bool contains(const Footprint& read) const;
  bool empty() const { return runs_.empty(); }

 private:
  bool contains_run(int64_t begin, int64_t end) const;

  // For each loop nest, maps the beginnings of its first runs to their ends. Runs that touch are merged.
  std::map<std::vector<Footprint::Repeat>, std::map<int64_t, int64_t>> runs_;
};

}  // namespace traind
