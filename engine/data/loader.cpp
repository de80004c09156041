#include "engine/data/loader.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <limits>

#include "base/error.h"
#include "engine/data/augment.h"
#include "engine/data/batch_order.h"
#include "engine/data/photo_cache.h"

namespace traind {
namespace {

constexpr int kMaxReplacements = 100;
// Photos differ in cost, so the threads take a batch in small parts.
constexpr int64_t kTasksPerThread = 8;
constexpr int64_t kStackBytes = 192 << 10;
// In Batch::indices, a place that got no sample.
constexpr int64_t kEmpty = -1;

// One batch is in use while the next is filled, or one pair of partners while the next pair is.
int64_t slot_count(const LoaderOptions& options) { return options.group_size() > 1 ? 4 : 2; }

// What a thread needs for a photo that is delivered as floats.
int64_t pixel_bytes(const Subset& samples, const LoaderOptions& options) {
  if (!samples.dataset().info().schema.has_image()) return 0;
  const bool converted =
      Loader::batch_schema(samples, options).image().dtype != samples.dataset().info().schema.image().dtype;
  return converted ? options.transform.elements() : 0;
}

int64_t first_number(const Subset& samples, const LoaderOptions& options) {
  return options.first_epoch * Loader::batches_per_epoch(samples, options) + options.first_batch;
}

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::unique_ptr<PhotoCache> open_cache(const Subset& samples, const LoaderOptions& options) {
  const auto* photos = dynamic_cast<const PhotoSet*>(&samples.dataset());
  return photos ? std::make_unique<PhotoCache>(*photos, samples, options.transform, options.cache) : nullptr;
}

Batch allocate(const Schema& schema, std::pmr::memory_resource* memory = std::pmr::new_delete_resource()) {
  Batch batch{.indices = std::vector<int64_t>(schema.batch_size())};
  for (const Field& field : schema.fields) batch.tensors.try_emplace(field.name, field.type.bytes(), memory);
  return batch;
}

std::span<std::byte> part_at(Batch::Tensor& tensor, const Batch& batch, int64_t place) {
  const size_t bytes = tensor.size() / batch.indices.size();
  return std::span(tensor).subspan(place * bytes, bytes);
}

Sample sample_at(Batch& batch, int64_t place) {
  Sample sample;
  for (auto& [name, tensor] : batch.tensors) sample.add(name, part_at(tensor, batch, place));
  return sample;
}

}  // namespace

struct Loader::Slot {
  Batch batch;
  bool ready = false;
  // Guarded by the lock, as are `ready` and the batch's `skipped`.
  int64_t places_done = 0;
  std::exception_ptr error;
};

// Some places of one batch. With mixing, their partners' places too.
struct Loader::Task {
  int64_t number;
  BatchOrder::Origin origin;
  int64_t begin;
  int64_t end;
  // How many places the tasks of this batch share out.
  int64_t places;
};

// One thread's reader and buffers.
class Loader::Filler {
 public:
  explicit Filler(Loader& loader)
      : loader_(loader),
        samples_(loader.samples_),
        options_(loader.options_),
        order_(*loader.order_),
        reader_(loader.cache_ ? loader.cache_->photos().reader(options_.transform, *loader.cache_)
                              : samples_.dataset().reader(options_.transform)),
        pixels_(pixel_bytes(samples_, options_)),
        borrowed_(options_.borrows_partners() ? allocate(loader.schema_.with_batch_size(1)) : Batch()) {}

  void run(const Task& task) {
    std::optional<Mix> mix;
    if (options_.mixing.enabled()) mix.emplace(options_.mixing, options_.transform, order_.mixing_random(task.origin));
    for (int64_t place = task.begin; place < task.end; ++place) {
      const auto work = [&] { mix ? fill_pair(*mix, task, place) : void(fill(task.number, place)); };
      loader_.ahead_ ? loader_.ahead_->take(task.number * options_.batch + place, work) : work();
    }
  }

 private:
  // BatchOrder::reads_of must list what this reads.
  void fill_pair(const Mix& mix, const Task& task, int64_t place) {
    const int64_t partner = task.origin.partner;
    fill_mixed(mix, task.number, partner, place);
    if (options_.borrows_partners() && partner != task.number) fill_mixed(mix, partner, task.number, place);
  }

  // Fills the opposite place of the partner too, unless that is another rank's.
  void fill_mixed(const Mix& mix, int64_t number, int64_t partner, int64_t place) {
    const int64_t opposite = order_.opposite_of(place);
    const Sample one = fill(number, place);
    if (partner == number && opposite == order_.in_whole_batch(place)) return;
    const Sample other = options_.borrows_partners() ? borrow(partner, opposite) : fill(partner, opposite);
    for (const Field& field : loader_.schema_.fields) {
      const std::span own = one.view<float>(field.name);
      const std::span partners = other.view<float>(field.name);
      field.role == Role::kImage ? mix.inputs(own, partners) : mix.targets(own, partners);
    }
  }

  Sample borrow(int64_t number, int64_t place_in_whole) {
    Sample sample = sample_at(borrowed_, 0);
    read(number, place_in_whole, sample);
    return sample;
  }

  Sample fill(int64_t number, int64_t place) {
    Slot& slot = loader_.slot_of(number);
    Sample sample = sample_at(slot.batch, place);
    slot.batch.indices[place] = read(number, order_.in_whole_batch(place), sample).value_or(kEmpty);
    return sample;
  }

  // What the reader fills: the same tensors, but with the image in pixels_ if it is converted afterwards.
  Sample as_stored(const Sample& sample) {
    Sample stored;
    for (const Field& field : loader_.schema_.fields) {
      const bool is_converted = field.role == Role::kImage && !pixels_.empty();
      stored.add(field.name,
                 is_converted ? std::as_writable_bytes(std::span(pixels_)) : sample.view<std::byte>(field.name));
    }
    return stored;
  }

  // Gives the index of the sample that was read, if any was.
  std::optional<int64_t> read(int64_t number, int64_t place_in_whole, const Sample& sample) {
    std::optional<BatchOrder::Draw> drawn = order_.draw(number, place_in_whole);
    if (!drawn) return std::nullopt;
    Random& random = drawn->random;
    for (int attempt = 1;; ++attempt) {
      std::optional<SkippedFile> damaged = reader_->read_mosaic(drawn->parts, random, as_stored(sample));
      if (!damaged) break;
      if (attempt == kMaxReplacements) {
        fail(ErrorCode::kDataLoss, "{} files in a row could not be read; for {}, {}", attempt, damaged->path,
             damaged->reason);
      }
      if (options_.training) replace_part(*damaged, *drawn);
      const std::scoped_lock lock(loader_.mutex_);
      loader_.slot_of(number).batch.skipped.push_back(std::move(*damaged));
      if (!options_.training) return std::nullopt;
    }
    finish(sample, random);
    return drawn->parts.front();
  }

  void replace_part(const SkippedFile& damaged, BatchOrder::Draw& drawn) {
    const auto* photos = dynamic_cast<const PhotoSet*>(&samples_.dataset());
    const auto part = std::find_if(drawn.parts.begin(), drawn.parts.end() - 1, [&](int64_t index) {
      return photos == nullptr || photos->path_of(index).string() == damaged.path;
    });
    *part = samples_[drawn.random.below(samples_.size())];
  }

  void finish(const Sample& sample, Random& random) {
    const Transform& transform = options_.transform;
    if (!pixels_.empty()) normalise(transform, pixels_, sample.view<float>(fields::kImage));
    if (transform.erase > 0) erase(transform, random, sample.view<float>(fields::kImage));
    if (const std::span one_hot = sample.view<float>(fields::kLabel); options_.mixing.enabled() && !one_hot.empty()) {
      int32_t label = 0;
      std::memcpy(&label, one_hot.data(), sizeof label);
      std::ranges::fill(one_hot, 0);
      one_hot[label] = 1;
    }
  }

  Loader& loader_;
  const Subset& samples_;
  const LoaderOptions& options_;
  const BatchOrder& order_;
  std::unique_ptr<SampleReader> reader_;
  std::vector<uint8_t> pixels_;
  // Room for one sample of another rank, to mix with.
  Batch borrowed_;
};

Loader::Loader(Subset samples, const LoaderOptions& options)
    : samples_(std::move(samples)),
      options_(options),
      schema_(batch_schema(samples_, options)),
      order_(std::make_unique<BatchOrder>(samples_, options_)),
      slots_(slot_count(options)),
      next_out_(first_number(samples_, options)),
      // Starting between two partners takes both.
      released_(std::min(next_out_, order_->origin_of(next_out_).partner)),
      unclaimed_batch_(released_) {
  check(samples_, options);
  cache_ = open_cache(samples_, options);
  for (Slot& slot : slots_) slot.batch = allocate(schema_, options.memory);
  if (order_->is_remote()) {
    ahead_ = std::make_unique<ReadAhead>(samples_.dataset(), order_->read_ahead_size(), released_ * options.batch,
                                         [this](int64_t turn) { return order_->reads_of(turn); });
    ahead_->allow(sure_until(next_out_) * options.batch);
  }
  try {
    for (int thread = 0; thread < options.threads; ++thread) {
      fillers_.push_back(std::make_unique<Filler>(*this));
      threads_.emplace_back(&Loader::work, this, std::ref(*fillers_.back()));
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
  if (ahead_) ahead_->stop();
  for (std::thread& thread : threads_) thread.join();
}

void Loader::check(const Subset& samples, const LoaderOptions& options) {
  const DatasetInfo& data = samples.dataset().info();
  const Transform& transform = options.transform;
  const Mixing& mixing = options.mixing;
  const auto forbid = [](const char* key, bool set, const char* why) {
    if (set) refuse("augment.{} does not apply: {}", key, why);
  };
  if (!data.schema.has_image()) {
    constexpr const char* kWhy = "a graph's named inputs are used as they are";
    forbid("flip", transform.flip > 0, kWhy);
    forbid("brightness", transform.brightness > 0, kWhy);
    forbid("noise", transform.noise > 0, kWhy);
    forbid("erase", transform.erase > 0, kWhy);
  } else if (data.schema.image().dtype != DType::kU8) {
    constexpr const char* kWhy = "it is for photos and idx images";
    forbid("crop_scale", transform.crop_scale.has_value(), kWhy);
    forbid("rand_augment", transform.rand_augment > 0, kWhy);
  }
  const bool has_boxes = data.schema.has(fields::kBoxes);
  if (has_boxes || data.schema.has(fields::kMask)) {
    const char* why = has_boxes ? "the samples have boxes" : "the samples have a label at each voxel";
    forbid("erase", transform.erase > 0, why);
    forbid("mixup", mixing.mixup > 0, why);
    forbid("cutmix", mixing.cutmix > 0, why);
  }
  if (transform.boxes) {
    forbid("crop_scale", transform.crop_scale.has_value(), "for boxes, use augment.scale and augment.crop_size");
    forbid("rand_augment", transform.rand_augment > 0, "the samples have boxes");
    constexpr const char* kWhy = "the model takes grey images";
    forbid("saturation", transform.channels == 1 && transform.boxes->saturation > 0, kWhy);
    forbid("hue", transform.channels == 1 && transform.boxes->hue > 0, kWhy);
  }
  if (!mixing.enabled()) return;
  if (options.whole_batch() * mixing.batches == 1) {
    refuse("augment.{} has nothing to mix in a batch of 1; raise batch or augment.mix_batches",
           mixing.mixup > 0 ? "mixup" : "cutmix");
  }
  if (!options.training || mixing.batches < 1 || (data.schema.has(fields::kLabel) && mixing.classes < data.outputs)) {
    fail(ErrorCode::kInternal, "mixing needs training, a group of batches and all {} classes", data.outputs);
  }
}

Schema Loader::batch_schema(const Subset& samples, const LoaderOptions& options) {
  Schema schema = samples.dataset().info().schema;
  for (Field& field : schema.fields) {
    if (field.role == Role::kImage) {
      field.type.shape = options.transform.shape();
      if (options.transform.erase > 0 || options.mixing.enabled()) field.type.dtype = DType::kF32;
    } else if (field.role == Role::kMask) {
      field.type.shape = options.transform.extents();
    } else if (field.role == Role::kBoxes) {
      field.type.shape[0] = options.transform.pyramid().locations();
    } else if (field.name == fields::kLabel && options.mixing.enabled()) {
      field.type = {DType::kF32, {options.mixing.classes}};
    }
  }
  return batch_of(std::move(schema), options.batch);
}

int64_t Loader::bytes(const Subset& samples, const LoaderOptions& options) {
  const int64_t slot = batch_schema(samples, options).bytes() + options.batch * int64_t{sizeof(int64_t)};
  const int64_t borrowed = options.borrows_partners() ? slot / options.batch : 0;
  const BatchOrder order(samples, options);
  return slot_count(options) * slot + samples.dataset().reader_bytes(options.transform, options.threads) +
         options.threads * (kStackBytes + pixel_bytes(samples, options) + borrowed) +
         (order.is_remote() ? order.read_ahead_size().total_bytes() : 0);
}

int64_t Loader::batches_per_epoch(const Subset& samples, const LoaderOptions& options) {
  return (options.epoch_size(samples) + (options.training ? 0 : options.whole_batch() - 1)) / options.whole_batch();
}

int64_t Loader::sure_until(int64_t number) const {
  const int64_t per_epoch = batches_per_epoch(samples_, options_);
  if (!options_.training) return (number / per_epoch + 1) * per_epoch;
  const int64_t end = first_number(samples_, options_) + options_.batches;
  return number < end ? end : std::numeric_limits<int64_t>::max() / options_.batch;
}

CacheStatus Loader::cache_status() const { return cache_ ? cache_->status() : CacheStatus(); }

Loader::Times Loader::times() const {
  std::unique_lock lock(mutex_);
  Times times{.busy = busy_seconds_};
  const std::vector<pid_t> ids = thread_ids_;
  lock.unlock();
  for (const pid_t id : ids) {
    double running_nanoseconds = 0;
    double queued_nanoseconds = 0;
    std::ifstream(fmt::format("/proc/self/task/{}/schedstat", id)) >> running_nanoseconds >> queued_nanoseconds;
    times.running += running_nanoseconds * 1e-9;
    times.queued += queued_nanoseconds * 1e-9;
  }
  return times;
}

Loader::Slot& Loader::slot_of(int64_t number) { return slots_[number % slots_.size()]; }

const Batch& Loader::next() {
  Slot& slot = slot_of(next_out_);
  if (ahead_) ahead_->allow(sure_until(next_out_) * options_.batch);
  {
    std::unique_lock lock(mutex_);
    const auto start = std::chrono::steady_clock::now();
    for (; released_ < next_out_; ++released_) {
      Slot& used = slot_of(released_);
      slot_filled_.wait(lock, [&] { return used.ready; });  // Only a first batch's partner can still be filling.
      used.ready = false;
      used.places_done = 0;
      used.error = nullptr;
      used.batch.skipped.clear();
    }
    slot_freed_.notify_all();
    slot_filled_.wait(lock, [&] { return slot.ready; });
    wait_seconds_ += seconds_since(start);
  }
  ++next_out_;
  if (slot.error) std::rethrow_exception(slot.error);
  std::ranges::sort(slot.batch.skipped, {}, &SkippedFile::path);
  close_gaps(slot.batch);
  return slot.batch;
}

void Loader::close_gaps(Batch& batch) {
  batch.count = 0;
  for (int64_t place = 0; place < std::ssize(batch.indices); ++place) {
    if (batch.indices[place] == kEmpty) continue;
    if (place > batch.count) {
      for (auto& [name, tensor] : batch.tensors) {
        std::ranges::copy(part_at(tensor, batch, place), part_at(tensor, batch, batch.count).begin());
      }
    }
    batch.indices[batch.count++] = batch.indices[place];
  }
  for (auto& [name, tensor] : batch.tensors) {
    std::fill(tensor.begin() + batch.count * std::ssize(part_at(tensor, batch, 0)), tensor.end(), std::byte{});
  }
}

Loader::Task Loader::claim() {
  const BatchOrder::Origin origin = order_->origin_of(unclaimed_batch_);
  const int64_t places = order_->places_to_fill(unclaimed_batch_);
  const int64_t step = std::max<int64_t>(places / (kTasksPerThread * options_.threads), 1);
  const Task task{unclaimed_batch_, origin, unclaimed_place_, std::min(unclaimed_place_ + step, places), places};
  unclaimed_place_ = task.end % places;
  if (task.end == places) unclaimed_batch_ = origin.partner + 1;
  return task;
}

void Loader::complete(const Task& task, const std::exception_ptr& error) {
  Slot& slot = slot_of(task.number);
  Slot& partner = slot_of(task.origin.partner);
  if (error) slot.error = partner.error = error;
  slot.places_done += task.end - task.begin;
  if (slot.places_done < task.places) return;
  slot.ready = partner.ready = true;
  slot_filled_.notify_one();
}

void Loader::work(Filler& filler) {
  std::unique_lock lock(mutex_);
  thread_ids_.push_back(::gettid());
  while (true) {
    slot_freed_.wait(lock, [&] {
      return stopping_ || order_->origin_of(unclaimed_batch_).partner < released_ + std::ssize(slots_);
    });
    if (stopping_) return;
    const Task task = claim();
    lock.unlock();
    const auto start = std::chrono::steady_clock::now();
    std::exception_ptr error;
    try {
      filler.run(task);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    busy_seconds_ += seconds_since(start);
    complete(task, error);
  }
}

}  // namespace traind
