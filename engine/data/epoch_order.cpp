#include "engine/data/epoch_order.h"

#include <algorithm>
#include <bit>

#include "engine/tensor/random.h"

namespace traind {
namespace {

// At 50 ms and 100 MB/s, a few dozen requests of this size fill a fast network.
constexpr int64_t kRunBytes = 1 << 20;
// Longer runs of small samples would keep the same few parts of the set in training for many steps.
constexpr int64_t kMaxRunLength = 32;
// Even if the set is sorted by class, this many runs show a step the classes in about their true shares.
constexpr int64_t kLeastLanes = 128;

// Keeps the random streams of one key apart.
enum Stream : uint64_t { kFirstRun = 1, kWithinRun, kGroup };

// Where a shuffle of [0, size) puts `position`: a Feistel network, applied until it lands in range.
int64_t shuffled(uint64_t position, uint64_t size, uint64_t key) {
  constexpr uint64_t kRounds = 8;
  const int half = std::max<int>((std::bit_width(size - 1) + 1) / 2, 3);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t low = position & mask;
      position = low << half | ((position >> half ^ Random({key + round, low}).next()) & mask);
    }
  } while (position >= size);
  return static_cast<int64_t>(position);
}

}  // namespace

bool are_neighbours(const StoredRange& one, const StoredRange& next) {
  constexpr int64_t kHeaderBytes = 16 << 10;
  const int64_t gap = next.offset - one.offset - one.bytes;
  return one.file == next.file && gap >= 0 && gap <= kHeaderBytes + one.bytes;
}

Packing Packing::of(const Subset& samples) {
  constexpr int64_t kProbes = 509;
  const Dataset& dataset = samples.dataset();
  if (dataset.source() == nullptr || samples.size() == 0) return {};
  const int64_t probes = std::min(kProbes, samples.size());
  int64_t bytes = 0;
  int64_t with_neighbour = 0;
  for (int64_t probe = 0; probe < probes; ++probe) {
    const int64_t index = samples[probe * samples.size() / probes];
    const StoredRange own = dataset.range_of(index);
    const StoredRange next = dataset.range_of(std::min(index + 1, dataset.info().samples - 1));
    const bool is_joined = are_neighbours(own, next);
    bytes += is_joined ? next.offset - own.offset : own.bytes;
    with_neighbour += is_joined ? 1 : 0;
  }
  const int64_t mean = std::max<int64_t>(bytes / probes, 1);
  return {mean, 2 * with_neighbour < probes ? 1 : std::clamp<int64_t>(kRunBytes / mean, 1, kMaxRunLength)};
}

EpochOrder::EpochOrder(const Options& options) : options_(options), run_length_(options.run_length) {
  if (!options.shuffle) return;
  const int64_t lanes = (kLeastLanes + options.batch - 1) / options.batch * options.batch;
  // With two runs or more in a lane, no run is open in two lanes at once.
  run_length_ = std::clamp<int64_t>(options.size / (2 * lanes), 1, run_length_);
  if (run_length_ > 1) lanes_ = lanes;
}

EpochOrder::Entry EpochOrder::at(int64_t turn, uint64_t key) const {
  if (!options_.shuffle) return {turn, turn / run_length_};
  return run_length_ == 1 ? Entry{shuffled(turn, options_.size, key), turn} : in_lanes(turn, key);
}

EpochOrder::Entry EpochOrder::in_lanes(int64_t turn, uint64_t key) const {
  const int64_t size = options_.size;
  const int64_t full_rounds = size / lanes_;
  const int64_t round = turn / lanes_;
  int64_t lane = turn % lanes_;
  if (round < full_rounds) {
    // Each place of a batch starts the round at another of its lanes, so a lane meets other lanes in each round.
    const auto place = static_cast<uint64_t>(lane % options_.batch);
    const int64_t groups = lanes_ / options_.batch;
    lane = (lane + Random({key, kGroup, static_cast<uint64_t>(round), place}).below(groups) * options_.batch) % lanes_;
  }
  // The lanes are equal parts of the shuffled runs, laid end to end. What is left over of the set is the last run.
  const int64_t dealt = lane * full_rounds + std::min(lane, size % lanes_) + round;
  const int64_t slot = dealt / run_length_;
  const int64_t full_runs = size / run_length_;
  const int64_t start = (slot < full_runs ? shuffled(slot, full_runs, key) : slot) * run_length_;
  // Without this, classes that take turns in the files could fall into step across the lanes.
  const int64_t within = shuffled(dealt % run_length_, std::min(run_length_, size - start),
                                  Random({key, kWithinRun, static_cast<uint64_t>(slot)}).next());
  return {(Random({key, kFirstRun}).below(size) + start + within) % size, slot + lane};
}

}  // namespace traind
