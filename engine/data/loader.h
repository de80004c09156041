#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/data/dataset.h"

namespace traind {

struct LoaderOptions {
  Transform transform;
  int64_t batch = 1;
  // Training drops a short last batch and puts another sample in a damaged one's place. Validation does neither.
  bool training = true;
  bool shuffle = false;
  uint64_t seed = 0;
  // Starts this many batches after the beginning of this epoch, which may be in a later epoch.
  int64_t first_epoch = 0;
  int64_t first_batch = 0;
  int threads = 1;
};

struct Batch {
  // N,H,W,C, and N labels or N,K floats.
  std::vector<std::byte> inputs;
  std::vector<std::byte> targets;
  // The real samples come first, and zeros follow them.
  int64_t count = 0;
  // The damaged files met while filling it.
  std::vector<SkippedFile> skipped;
};

// Prefetches batches, epoch after epoch, into a ring that is allocated once. A sample depends on the seed, the epoch
// and its index, and never on the threads. For one consumer thread.
class Loader {
 public:
  // For training, `samples` must fill a batch.
  Loader(Subset samples, const LoaderOptions& options);
  ~Loader();

  // The most that a loader with these arguments holds, the data set itself aside.
  static int64_t bytes(const Subset& samples, const LoaderOptions& options);
  static int64_t batches_per_epoch(const Subset& samples, const LoaderOptions& options);
  static TensorType input_type(const Subset& samples, const LoaderOptions& options);
  static TensorType target_type(const Subset& samples, const LoaderOptions& options);

  // Valid until the next call. Throws what reading this batch threw.
  const Batch& next();
  // The time that `next` has spent blocked.
  double wait_seconds() const { return wait_seconds_; }

 private:
  // One batch is in use while the next is filled.
  static constexpr int64_t kSlots = 2;

  // What one thread found in its share of a batch.
  struct Share {
    // The places that it left without a sample.
    std::vector<int64_t> gaps;
    std::vector<SkippedFile> skipped;
    std::exception_ptr error;
  };
  struct Slot {
    Batch batch;
    std::vector<Share> shares;
    int finished_shares = 0;
  };

  void work(int thread, SampleReader& reader);
  void fill_share(int64_t number, int thread, SampleReader& reader);
  void assemble(Slot& slot) const;
  void stop();

  const Subset samples_;
  const LoaderOptions options_;
  const int64_t input_bytes_;
  const int64_t target_bytes_;
  std::array<Slot, kSlots> slots_;
  std::vector<std::unique_ptr<SampleReader>> readers_;
  int64_t handed_out_ = 0;
  double wait_seconds_ = 0;

  std::mutex mutex_;
  std::condition_variable slot_freed_;
  std::condition_variable slot_filled_;
  // How many batches the consumer is done with.
  int64_t released_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace traind
