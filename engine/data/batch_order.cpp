#include "engine/data/batch_order.h"

#include <algorithm>

#include "engine/data/boxes/placement.h"
#include "engine/data/held_ranges.h"
#include "engine/data/remote_scan.h"

namespace traind {
namespace {

constexpr int64_t kMaxPartnerDraws = 64;
constexpr int kRequestsPerThread = 16;
constexpr int kMaxRequests = 128;

// Keeps the random streams of one seed and epoch apart.
enum Stream : uint64_t { kOrder = 1, kAugmentation, kMixing };

bool has_mosaics(const LoaderOptions& options) {
  return options.transform.boxes && options.transform.boxes->mosaic > 0;
}

}  // namespace

BatchOrder::BatchOrder(const Subset& samples, const LoaderOptions& options)
    : samples_(samples),
      options_(options),
      packing_(Packing::of(samples)),
      order_({.size = options.epoch_size(samples),
              .shuffle = options.shuffle,
              .run_length = samples.dataset().info().is_sharded || !options.shuffle ? packing_.run_length : 1,
              .batch = options.whole_batch()}) {}

BatchOrder::Origin BatchOrder::origin_of(int64_t number) const {
  const int64_t per_epoch = Loader::batches_per_epoch(samples_, options_);
  const int64_t turn = number % per_epoch % options_.group_size();
  const int64_t group = number % per_epoch - turn;
  const int64_t length = std::min(options_.group_size(), per_epoch - group);
  return {.epoch = static_cast<uint64_t>(number / per_epoch),
          .group = group,
          .batch = group + (turn % 2 == 0 ? turn / 2 : length - 1 - turn / 2),
          .partner = number - turn + std::min(turn ^ 1, length - 1)};
}

std::optional<BatchOrder::Draw> BatchOrder::draw(int64_t number, int64_t place_in_whole) const {
  const Origin origin = origin_of(number);
  const int64_t turn = origin.batch * options_.whole_batch() + place_in_whole;
  const int64_t size = options_.epoch_size(samples_);
  if (turn >= size) return std::nullopt;
  const auto [position, run] = order_.at(turn, Random({options_.seed, kOrder, origin.epoch}).next());
  const int64_t index = samples_[position % samples_.size()];
  const uint64_t repeat = position / samples_.size();
  // A photo's index among boxes depends on whether their format lists the validation photos in the same set.
  const int64_t key = options_.transform.boxes ? position % samples_.size() : index;
  Draw drawn{.parts = {index},
             .random = Random({options_.seed, kAugmentation, origin.epoch, repeat << 32 | key}),
             .run = static_cast<int64_t>(origin.epoch) * 2 * size + run};
  if (!has_mosaics(options_) || drawn.random.uniform() >= options_.transform.boxes->mosaic) return drawn;
  // The photos of a mosaic differ, as far as the samples allow.
  for (int64_t draws = 0; std::ssize(drawn.parts) < kMosaicTiles; ++draws) {
    const int64_t other = samples_[drawn.random.below(samples_.size())];
    if (draws >= kMaxPartnerDraws || std::ranges::count(drawn.parts, other) == 0) drawn.parts.push_back(other);
  }
  return drawn;
}

Random BatchOrder::mixing_random(const Origin& origin) const {
  return Random({options_.seed, kMixing, origin.epoch, static_cast<uint64_t>(origin.group)});
}

int64_t BatchOrder::places_to_fill(int64_t number) const {
  const int64_t partner = origin_of(number).partner;
  if (partner < number) return 0;
  const bool is_mixed_with_itself = options_.mixing.enabled() && partner == number;
  return is_mixed_with_itself && !options_.borrows_partners() ? (options_.batch + 1) / 2 : options_.batch;
}

bool BatchOrder::is_remote() const { return samples_.size() > 0 && traind::is_remote(samples_.dataset()); }

ReadAhead::Size BatchOrder::read_ahead_size() const {
  constexpr int64_t kMostBytesPerRequest = 1 << 20;
  const int64_t size = options_.epoch_size(samples_);
  const int64_t length = order_.run_length();
  const int requests = std::min<int64_t>({kRequestsPerThread * options_.threads, kMaxRequests, size});
  const int64_t reads = (options_.borrows_partners() ? 2 : 1) * (has_mosaics(options_) ? kMosaicTiles : 1);
  // Held-out samples and other ranks' parts cut runs into shorter requests, which each end in a page of their own.
  const int64_t turn_bytes =
      reads * (packing_.sample_bytes + HeldRanges::bytes_to_hold(1) / std::min<int64_t>(length, 4));
  // Enough for all requests, as far as they are of the usual size, and for each thread's own work.
  const int64_t lead = std::min(requests * length, requests * kMostBytesPerRequest / turn_bytes) + 2 * options_.threads;
  const int64_t lanes = std::max<int64_t>(order_.lanes() / options_.ranks, 1);
  // Mixing takes a group's batches from both ends, which keeps a run open for longer.
  const int64_t mixed = options_.mixing.enabled() ? options_.group_size() * options_.batch : 0;
  const int64_t span = length == 1 ? 0 : (length + 1) * lanes + mixed;
  const int64_t turns = options_.training ? lead + span : std::min(lead + span, size);
  // A quarter more is for samples that are larger than the mean.
  return {.requests = requests, .lead = lead, .span = span, .bytes = turns * turn_bytes * 5 / 4};
}

std::vector<ReadAhead::Read> BatchOrder::reads_of(int64_t turn) const {
  const int64_t number = turn / options_.batch;
  const int64_t place = turn % options_.batch;
  std::vector<ReadAhead::Read> reads;
  if (place >= places_to_fill(number)) return reads;
  const auto add = [&](int64_t batch, int64_t place_in_whole) {
    const std::optional<Draw> drawn = draw(batch, place_in_whole);
    if (!drawn) return;
    for (const int64_t index : drawn->parts) reads.push_back({index, drawn->run});
  };
  add(number, in_whole_batch(place));
  if (!options_.mixing.enabled()) return reads;
  const int64_t partner = origin_of(number).partner;
  add(partner, opposite_of(place));
  if (options_.borrows_partners() && partner != number) {
    add(partner, in_whole_batch(place));
    add(number, opposite_of(place));
  }
  return reads;
}

}  // namespace traind
