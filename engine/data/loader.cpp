#include "engine/data/loader.h"

#include <algorithm>
#include <bit>
#include <chrono>

#include "base/error.h"

namespace traind {
namespace {

constexpr int kMaxReplacements = 100;
constexpr int64_t kStackBytes = 192 << 10;

// Keeps the random streams of one seed and epoch apart.
enum Stream : uint64_t { kOrder = 1, kAugmentation };

// Where a shuffle of [0, size) puts `position`: a Feistel network, applied until it lands in range. Needing no table,
// it lets any thread work on any epoch.
uint64_t shuffled(uint64_t position, uint64_t size, uint64_t key) {
  constexpr uint64_t kRounds = 8;
  const int half = std::max<int>((std::bit_width(size - 1) + 1) / 2, 3);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t low = position & mask;
      position = low << half | ((position >> half ^ Random({key + round, low}).next()) & mask);
    }
  } while (position >= size);
  return position;
}

}  // namespace

Loader::Loader(Subset samples, const LoaderOptions& options)
    : samples_(std::move(samples)),
      options_(options),
      input_bytes_(input_type(samples_, options).bytes() / options.batch),
      target_bytes_(samples_.dataset().info().target.bytes()) {
  for (Slot& slot : slots_) {
    slot.batch.inputs.resize(options.batch * input_bytes_);
    slot.batch.targets.resize(options.batch * target_bytes_);
    slot.shares.resize(options.threads);
  }
  try {
    for (int thread = 0; thread < options.threads; ++thread) {
      readers_.push_back(samples_.dataset().reader(options.transform));
      threads_.emplace_back(&Loader::work, this, thread, std::ref(*readers_.back()));
    }
  } catch (...) {
    stop();
    throw;
  }
}

Loader::~Loader() { stop(); }

void Loader::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  slot_freed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

TensorType Loader::input_type(const Subset& samples, const LoaderOptions& options) {
  const Transform& transform = options.transform;
  return {samples.dataset().info().input.dtype, {options.batch, transform.height, transform.width, transform.channels}};
}

TensorType Loader::target_type(const Subset& samples, const LoaderOptions& options) {
  const TensorType& target = samples.dataset().info().target;
  TensorType type{target.dtype, {options.batch}};
  for (const int64_t extent : target.shape) type.shape.push_back(extent);
  return type;
}

int64_t Loader::bytes(const Subset& samples, const LoaderOptions& options) {
  return kSlots * (input_type(samples, options).bytes() + target_type(samples, options).bytes()) +
         samples.dataset().reader_bytes(options.transform, options.threads) + options.threads * kStackBytes;
}

int64_t Loader::batches_per_epoch(const Subset& samples, const LoaderOptions& options) {
  return (samples.size() + (options.training ? 0 : options.batch - 1)) / options.batch;
}

const Batch& Loader::next() {
  Slot& slot = slots_[handed_out_ % kSlots];
  {
    std::unique_lock lock(mutex_);
    released_ = handed_out_++;
    slot_freed_.notify_all();
    const auto filled = [&] { return slot.finished_shares == options_.threads; };
    if (!filled()) {
      const auto start = std::chrono::steady_clock::now();
      slot_filled_.wait(lock, filled);
      wait_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    slot.finished_shares = 0;
  }
  assemble(slot);
  return slot.batch;
}

// Gathers what the threads found, and moves the samples down over any gaps.
void Loader::assemble(Slot& slot) const {
  Batch& batch = slot.batch;
  batch.skipped.clear();
  batch.count = 0;
  int64_t unmoved = 0;
  const auto keep_until = [&](int64_t gap) {
    for (const auto& [data, size] :
         {std::pair(batch.inputs.data(), input_bytes_), std::pair(batch.targets.data(), target_bytes_)}) {
      if (unmoved > batch.count) std::copy(data + unmoved * size, data + gap * size, data + batch.count * size);
    }
    batch.count += gap - unmoved;
    unmoved = gap + 1;
  };
  for (const Share& share : slot.shares) {
    if (share.error) std::rethrow_exception(share.error);
    batch.skipped.insert(batch.skipped.end(), share.skipped.begin(), share.skipped.end());
    std::ranges::for_each(share.gaps, keep_until);
  }
  keep_until(options_.batch);
  std::ranges::fill(std::span(batch.inputs).subspan(batch.count * input_bytes_), std::byte{});
  std::ranges::fill(std::span(batch.targets).subspan(batch.count * target_bytes_), std::byte{});
}

void Loader::work(int thread, SampleReader& reader) {
  std::unique_lock lock(mutex_);
  for (int64_t number = 0;; ++number) {
    slot_freed_.wait(lock, [&] { return stopping_ || number < released_ + kSlots; });
    if (stopping_) return;
    Slot& slot = slots_[number % kSlots];
    lock.unlock();
    try {
      fill_share(number, thread, reader);
    } catch (...) {
      slot.shares[thread].error = std::current_exception();
    }
    lock.lock();
    if (++slot.finished_shares == options_.threads) slot_filled_.notify_one();
  }
}

void Loader::fill_share(int64_t number, int thread, SampleReader& reader) {
  Batch& batch = slots_[number % kSlots].batch;
  Share& share = slots_[number % kSlots].shares[thread];
  share.gaps.clear();
  share.skipped.clear();
  share.error = nullptr;

  const int64_t per_epoch = batches_per_epoch(samples_, options_);
  const uint64_t epoch = options_.first_epoch + (options_.first_batch + number) / per_epoch;
  const int64_t first = (options_.first_batch + number) % per_epoch * options_.batch;
  const uint64_t order = Random({options_.seed, kOrder, epoch}).next();

  const auto read = [&](int64_t place) {
    const int64_t position = options_.shuffle ? shuffled(first + place, samples_.size(), order) : first + place;
    int64_t index = samples_[position];
    Random random({options_.seed, kAugmentation, epoch, static_cast<uint64_t>(index)});
    const auto input = std::span(batch.inputs).subspan(place * input_bytes_, input_bytes_);
    const auto target = std::span(batch.targets).subspan(place * target_bytes_, target_bytes_);
    for (int attempt = 0; attempt < kMaxReplacements; ++attempt) {
      std::optional<SkippedFile> damaged = reader.read(index, random, input, target);
      if (!damaged) return true;
      share.skipped.push_back(std::move(*damaged));
      if (!options_.training) return false;
      index = samples_[random.below(samples_.size())];
    }
    fail(ErrorCode::kDataLoss, "{} files in a row could not be read; for {}, {}", kMaxReplacements,
         share.skipped.back().path, share.skipped.back().reason);
  };
  const int64_t end = options_.batch * (thread + 1) / options_.threads;
  for (int64_t place = options_.batch * thread / options_.threads; place < end; ++place) {
    if (first + place >= samples_.size() || !read(place)) share.gaps.push_back(place);
  }
}

}  // namespace traind
