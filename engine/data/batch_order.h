#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/data/epoch_order.h"
#include "engine/data/loader.h"
#include "engine/data/read_ahead.h"

namespace traind {

// Which samples each batch of a run gets, and with which random draws. Batches are numbered from the start of epoch 0.
// Thread-safe.
class BatchOrder {
 public:
  // Where a batch lies in the run. A mixing group is handed out from both ends inwards (first, last, second, ...), so a
  // batch is next to the one that holds its partners, and a group of any length needs room for two.
  struct Origin {
    uint64_t epoch;
    // The group's first batch and this one, in the epoch's order of samples.
    int64_t group;
    int64_t batch;
    // The number of the batch that it is mixed with, which may be its own.
    int64_t partner;
  };

  struct Draw {
    // The sample's own index, and then those of a mosaic's other photos.
    std::vector<int64_t> parts;
    // For its augmentation.
    Random random;
    // EpochOrder's, made unique across epochs.
    int64_t run;
  };

  // Both must outlive it.
  BatchOrder(const Subset& samples, const LoaderOptions& options);

  Origin origin_of(int64_t number) const;
  // Empty for a place past the epoch's end.
  std::optional<Draw> draw(int64_t number, int64_t place_in_whole) const;
  Random mixing_random(const Origin& origin) const;

  // A rank's places are counted from the start of its part.
  int64_t in_whole_batch(int64_t place) const { return options_.rank * options_.batch + place; }
  // The place in the partner's whole batch that this one is mixed with.
  int64_t opposite_of(int64_t place) const { return options_.whole_batch() - 1 - in_whole_batch(place); }
  // How many of its places a batch's tasks share out. With mixing, filling one fills its partner's too.
  int64_t places_to_fill(int64_t number) const;

  // Whether the samples are best fetched ahead. A turn is then one place of one batch, counted through the run.
  bool is_remote() const;
  ReadAhead::Size read_ahead_size() const;
  std::vector<ReadAhead::Read> reads_of(int64_t turn) const;

 private:
  const Subset& samples_;
  const LoaderOptions& options_;
  const Packing packing_;
  const EpochOrder order_;
};

}  // namespace traind
