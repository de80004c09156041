#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory_resource>
#include <mutex>
#include <thread>
#include <vector>

#include "base/data_cache.h"
#include "engine/data/cache_status.h"
#include "engine/data/dataset.h"
#include "engine/data/mixing.h"

namespace traind {

class BatchOrder;
class PhotoCache;
class ReadAhead;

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
  // How many batches are going to be taken, or 0 if that is not known. No remote sample is fetched for later ones.
  int64_t batches = 0;
  int threads = 1;
  // How often an epoch of training takes each sample.
  int64_t repeats = 1;
  // For training only.
  Mixing mixing;
  // The loaders of several ranks share each batch: `batch` is one rank's part, and the parts, in the order of the
  // ranks, are what one loader of the whole batch would give.
  int rank = 0;
  int ranks = 1;
  // Where the batches lie. Only the loader's constructor and destructor call it.
  std::pmr::memory_resource* memory = std::pmr::new_delete_resource();
  // Where decoded photos are kept, if they fit. It changes no batch.
  DataCache cache;

  int64_t whole_batch() const { return batch * ranks; }
  int64_t epoch_size(const Subset& samples) const { return samples.size() * (training ? repeats : 1); }
  // The batches that are mixed with each other.
  int64_t group_size() const { return mixing.enabled() ? mixing.batches : 1; }
  // Whether the samples that a loader's own are mixed with belong to another rank, so that it must read them as well.
  bool borrows_partners() const { return mixing.enabled() && ranks > 1; }
};

struct Batch {
  using Tensor = std::pmr::vector<std::byte>;

  // By name: the fields of Loader::batch_schema.
  std::map<std::string, Tensor, std::less<>> tensors;
  // Each real sample's index in its data set.
  std::vector<int64_t> indices;
  // The real samples come first, and zeros follow them.
  int64_t count = 0;
  // The damaged files met while filling it, by path.
  std::vector<SkippedFile> skipped;
};

// Prefetches batches, epoch after epoch, into a ring that is allocated once. A batch depends on the seed and its place
// in the run, and never on the threads or on where the loader started. For one consumer thread.
class Loader {
 public:
  // For training, `samples` must fill a whole batch.
  Loader(Subset samples, const LoaderOptions& options);
  ~Loader();

  // Refuses an augmentation that these samples cannot take, naming its key.
  static void check(const Subset& samples, const LoaderOptions& options);
  // The most that a loader with these arguments holds, the data set itself aside.
  static int64_t bytes(const Subset& samples, const LoaderOptions& options);
  static int64_t batches_per_epoch(const Subset& samples, const LoaderOptions& options);
  // The data set's schema, with a batch axis and the transform's extents. Erasing and mixing make the image normalised
  // f32, and mixing makes a label f32[classes].
  static Schema batch_schema(const Subset& samples, const LoaderOptions& options);

  // Valid and unchanged until the next call. Throws what reading this batch threw.
  const Batch& next();
  // The time that `next` has spent blocked.
  double wait_seconds() const { return wait_seconds_; }
  CacheStatus cache_status() const;
  // Whether it fetches its samples ahead, over a network.
  bool is_remote() const { return ahead_ != nullptr; }

  // The threads' time at work so far, added up. The rest of `busy` was spent waiting for storage or for each other.
  // The other two stay 0 on a kernel that does not tell them.
  struct Times {
    double busy = 0;
    double running = 0;
    // Ready to run, while other threads had the cores.
    double queued = 0;
  };
  Times times() const;

 private:
  class Filler;
  struct Slot;
  struct Task;

  Slot& slot_of(int64_t number);
  // The end of the batches that are sure to be taken, once this one is.
  int64_t sure_until(int64_t number) const;
  // claim and complete need the lock.
  Task claim();
  void complete(const Task& task, const std::exception_ptr& error);
  void work(Filler& filler);
  // Moves the real samples to the front, and zeros the rest.
  static void close_gaps(Batch& batch);
  void stop();

  const Subset samples_;
  const LoaderOptions options_;
  const Schema schema_;
  const std::unique_ptr<const BatchOrder> order_;
  // Null unless the samples are remote.
  std::unique_ptr<ReadAhead> ahead_;
  // Null unless the samples are photos.
  std::unique_ptr<PhotoCache> cache_;
  std::vector<Slot> slots_;
  std::vector<std::unique_ptr<Filler>> fillers_;
  // Batches are numbered from the start of epoch 0.
  int64_t next_out_;
  double wait_seconds_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable slot_freed_;
  std::condition_variable slot_filled_;
  // The consumer is done with the batches before this.
  int64_t released_;
  // Where the next task starts.
  int64_t unclaimed_batch_;
  int64_t unclaimed_place_ = 0;
  double busy_seconds_ = 0;
  std::vector<pid_t> thread_ids_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace traind
