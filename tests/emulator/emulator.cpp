#include "tests/emulator/emulator.h"

#include <cstring>
#include <deque>

#include "base/error.h"
#include "base/text.h"
#include "engine/collectives/ranks.h"
#include "tests/emulator/heap.h"

namespace traind::emulator {
namespace {

using gpu::Stream;
using Work = std::function<void()>;

template <typename... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(ErrorCode::kInternal, format, std::forward<Args>(args)...);
}

// Queues whose work runs only on demand.
class Streams {
 public:
  // The end of what had been queued on a stream at some time.
  struct Mark {
    Stream stream = Stream::kCompute;
    int64_t count = 0;
  };

  explicit Streams(bool eager_copies) : eager_copies_(eager_copies) {}

  Mark end(Stream stream) { return {stream, queue(stream).done + std::ssize(queue(stream).items)}; }

  void push(Stream stream, Work work, const Mark& after) {
    if (capture_) {
      require(stream == Stream::kCompute, "another stream was used during a capture");
      capture_->push_back(std::move(work));
      return;
    }
    queue(stream).items.push_back({std::move(work), after});
    run_eager_copies();
  }

  void wait(const Mark& mark) {
    refuse_in_capture("waiting");
    run_until(mark);
    require(fault_.empty(), "{}", fault_);
  }

  void drain() {
    for (const Stream stream : {Stream::kCompute, Stream::kCopy, Stream::kExchange}) run_until(end(stream));
  }

  std::vector<Work> capture(const Work& queue_work) {
    refuse_in_capture("capturing");
    capture_.emplace();
    try {
      queue_work();
    } catch (...) {
      capture_.reset();
      throw;
    }
    return *std::exchange(capture_, std::nullopt);
  }

  void refuse_in_capture(std::string_view what) const {
    require(!capture_, "{} is not allowed during a capture", what);
  }

 private:
  struct Item {
    Work work;
    Mark after;
  };

  struct Queue {
    std::deque<Item> items;
    int64_t done = 0;
  };

  Queue& queue(Stream stream) { return queues_[static_cast<int>(stream)]; }
  bool has_run(const Mark& mark) { return queue(mark.stream).done >= mark.count; }

  void run_until(const Mark& mark) {
    Queue& own = queue(mark.stream);
    while (!has_run(mark)) {
      if (const Mark after = own.items.front().after; !has_run(after)) {
        run_until(after);
      } else {
        run_next(own);
        run_eager_copies();
      }
    }
  }

  void run_eager_copies() {
    for (const Stream stream : {Stream::kCopy, Stream::kExchange}) {
      Queue& copies = queue(stream);
      while (eager_copies_ && !copies.items.empty() && has_run(copies.items.front().after)) run_next(copies);
    }
  }

  void run_next(Queue& own) {
    try {
      if (fault_.empty()) own.items.front().work();
    } catch (const Error& error) {
      fault_ = error.what();
    }
    own.items.pop_front();
    ++own.done;
  }

  bool eager_copies_;
  std::array<Queue, gpu::kStreams> queues_;
  std::optional<std::vector<Work>> capture_;
  std::string fault_;
};

class EmulatedEvent final : public gpu::Event {
 public:
  EmulatedEvent(Streams& streams, const double& clock) : streams_(streams), clock_(clock) {}

  void record(Stream stream) override {
    streams_.refuse_in_capture("recording an event");
    streams_.push(stream, [time = time_, &clock = clock_] { *time = clock; }, {});
    mark_ = streams_.end(stream);
    waited_ = false;
  }

  void hold(Stream stream) override {
    streams_.refuse_in_capture("holding a stream");
    streams_.push(stream, [] {}, mark_);
  }

  void wait() override {
    streams_.wait(mark_);
    waited_ = true;
  }

  double seconds_since(const Event& start) const override {
    const auto& first = dynamic_cast<const EmulatedEvent&>(start);
    require(waited_ && first.waited_, "an event was timed before it was waited for");
    return *time_ - *first.time_;
  }

 private:
  Streams& streams_;
  const double& clock_;
  Streams::Mark mark_;
  std::shared_ptr<double> time_ = std::make_shared<double>();
  bool waited_ = false;
};

class EmulatedGraph final : public gpu::CapturedGraph {
 public:
  EmulatedGraph(Streams& streams, std::vector<Work> work) : streams_(streams), work_(std::move(work)) {}

  void replay() override {
    for (const Work& work : work_) streams_.push(Stream::kCompute, work, {});
  }

 private:
  Streams& streams_;
  std::vector<Work> work_;
};

class EmulatedCommunicator final : public gpu::Communicator {
 public:
  EmulatedCommunicator(Streams& streams, Ranks& ranks) : streams_(streams), ranks_(ranks) {}

  void sum(std::span<float> values) override {
    streams_.push(Stream::kExchange, [&ranks = ranks_, values] { ranks.sum(values); }, {});
  }
  void check() override {}

 private:
  Streams& streams_;
  Ranks& ranks_;
};

gpu::DeviceInfo describe(const Options& options) {
  return {"Emulator",
          options.architecture.empty() ? fmt::format("emulated{}", options.lanes) : options.architecture,
          options.lanes,
          options.multiprocessors,
          options.memory_bytes,
          true};
}

class EmulatedDriver final : public gpu::Driver {
 public:
  explicit EmulatedDriver(const Options& options) : options_(options) {
    if (!options.candidates) return;
    libraries_.push_back({"the library", "1", "", [this](const Launch& launch, int64_t, const gpu::Wanted& wanted) {
                            std::vector<gpu::Candidate> offered = options_.candidates(*this, launch);
                            std::erase_if(offered, [&](const gpu::Candidate& each) { return !wanted(each.name); });
                            return offered;
                          }});
  }

  const gpu::DeviceInfo& info() const override { return info_; }
  std::string identity() const override { return "emulator"; }
  int64_t free_bytes() override { return info_.memory_bytes - device_.used() - options_.foreign_bytes(); }

  DeviceMemory allocate(int64_t bytes) override {
    if (bytes > free_bytes()) {
      fail(ErrorCode::kResourceExhausted, "cannot allocate {}: the device has {} free", format_bytes(bytes),
           format_bytes(free_bytes()));
    }
    return take(device_, bytes);
  }

  DeviceMemory allocate_pinned(int64_t bytes) override { return take(pinned_, bytes); }

  void copy(Stream stream, const std::byte* from, std::byte* to, int64_t bytes) override {
    for (const std::byte* end : {from, static_cast<const std::byte*>(to)}) {
      require(device_.holds(end, bytes) || pinned_.holds(end, bytes),
              "a copy of {} bytes is not within device or pinned memory", bytes);
    }
    require(from + bytes <= to || to + bytes <= from, "a copy's source and target overlap");
    streams_.push(stream, [=] { std::memcpy(to, from, bytes); }, {});
  }

  void fill(std::byte* to, uint8_t value, int64_t bytes) override {
    require(device_.holds(to, bytes), "a fill of {} bytes is not within device memory", bytes);
    streams_.push(Stream::kCompute, [=] { std::memset(to, value, bytes); }, {});
  }

  void launch(gpu::Module::Function function, const gpu::Grid& grid, std::span<std::byte* const> pointers,
              std::span<const uint64_t> sizes) override {
    const auto& kernel = *static_cast<const LoadedKernel*>(function);
    check_launch(kernel, grid, info_.lanes);
    require(std::ssize(pointers) == kernel.entry.pointer_count, "{} takes {} pointers, not {}", kernel.name,
            kernel.entry.pointer_count, pointers.size());
    require(sizes.size_bytes() == kernel.entry.struct_bytes, "{} takes {} bytes of sizes, not {}", kernel.name,
            kernel.entry.struct_bytes, sizes.size_bytes());
    auto run = [this, kernel, grid, addresses = std::vector<void*>(pointers.begin(), pointers.end()),
                words = std::vector(sizes.begin(), sizes.end())] {
      for (void* pointer : addresses) {
        require(pointer == nullptr || device_.holds(static_cast<std::byte*>(pointer), 0),
                "an argument of {} is not in device memory", kernel.name);
      }
      std::vector<void*> arguments = addresses;
      arguments.push_back(const_cast<uint64_t*>(words.data()));
      multiprocessor_->run(kernel, grid, arguments.data());
      clock_ += 1e-9 * kernel.entry.pace * grid.threads * grid.blocks[0] * grid.blocks[1] * grid.blocks[2];
    };
    streams_.push(Stream::kCompute, std::move(run), {});
  }

  std::unique_ptr<gpu::Module> load(const std::string& binary) override {
    streams_.refuse_in_capture("loading a module");
    return load_module(binary);
  }

  std::unique_ptr<gpu::Event> make_event() override { return std::make_unique<EmulatedEvent>(streams_, clock_); }

  std::unique_ptr<gpu::CapturedGraph> capture(const Work& queue_work) override {
    return std::make_unique<EmulatedGraph>(streams_, streams_.capture(queue_work));
  }

  std::span<const gpu::Library> libraries() const override { return libraries_; }

  std::unique_ptr<gpu::Communicator> connect(Ranks& ranks) override {
    if (!options_.has_communicator) fail(ErrorCode::kUnimplemented, "this emulator has no library of collectives");
    return std::make_unique<EmulatedCommunicator>(streams_, ranks);
  }

 private:
  // As with the vendors, freeing first waits for all queued work.
  DeviceMemory take(Heap& heap, int64_t bytes) {
    streams_.refuse_in_capture("allocating");
    return {heap.allocate(bytes), [this, &heap](std::byte* start) {
              streams_.drain();
              heap.free(start);
            }};
  }

  const Options& options_;
  gpu::DeviceInfo info_ = describe(options_);
  std::unique_ptr<Multiprocessor> multiprocessor_ =
      make_multiprocessor(options_.lanes, options_.reversed, options_.has_wrong_layout);
  Streams streams_{options_.eager_copies};
  std::vector<gpu::Library> libraries_;
  Heap device_;
  Heap pinned_;
  double clock_ = 0;
};

class EmulatedPlatform final : public gpu::Platform {
 public:
  explicit EmulatedPlatform(Options options) : options_(std::move(options)) {}

  std::vector<gpu::DeviceInfo> devices() override { return std::vector(options_.devices, describe(options_)); }
  const gpu::Compiler& compiler() override { return compiler_; }

  std::unique_ptr<gpu::Driver> open(int index, const GpuFeatures& /*disabled*/) override {
    if (index >= options_.devices) fail(ErrorCode::kNotFound, "the emulator has no device {}", index);
    return std::make_unique<EmulatedDriver>(options_);
  }

  int64_t library_workspace_bytes(const Launch& launch, const gpu::DeviceInfo& /*device*/) const override {
    return is_only_passes(launch) ? 0 : options_.library_workspace_bytes;
  }

 private:
  Options options_;
  HostCompiler compiler_;
};

}  // namespace

std::unique_ptr<gpu::Platform> make_platform(Options options) {
  if (options.lanes != 32 && options.lanes != 64) refuse("a warp has 32 or 64 lanes, not {}", options.lanes);
  return std::make_unique<EmulatedPlatform>(std::move(options));
}

}  // namespace traind::emulator
