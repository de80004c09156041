#include "tests/stand_ins/context.h"

#include <unistd.h>

#include <cstdlib>

#include "base/environment.h"
#include "tests/stand_ins/settings.h"

namespace traind::stand_ins {
namespace {

thread_local std::map<Vendor, int> current_index;

// Of the two GPUs, the one on the later bus counts as the faster.
std::vector<int> list_gpus(Vendor vendor) {
  const bool is_nvidia = vendor == Vendor::kNvidia;
  const bool is_fastest_first = is_nvidia && environment_variable("CUDA_DEVICE_ORDER") != "PCI_BUS_ID";
  const std::vector<int> all = is_fastest_first ? std::vector{2, 1} : std::vector{1, 2};
  const char* const chosen = std::getenv(is_nvidia ? "CUDA_VISIBLE_DEVICES" : "HIP_VISIBLE_DEVICES");
  std::vector<int> visible;
  for (const char index : std::string_view(chosen != nullptr ? chosen : "0,1")) {
    if (index == ',') continue;
    if (index != '0' && index != '1') break;
    visible.push_back(all[index - '0']);
  }
  return visible;
}

}  // namespace

Handles<Stream>& streams() {
  static Handles<Stream> handles("stream");
  return handles;
}

Context::Context(Vendor vendor, int bus)
    : vendor_(vendor),
      ledger_(fmt::format("{}-{}", architecture_of(vendor), bus)),
      multiprocessor_(emulator::make_multiprocessor(lanes_of(vendor), /*reversed=*/false, setting("layout", 0) != 0)) {
  if (setting("exclusive", 0) != 0 && ledger_.free_bytes() < kDeviceBytes) {
    throw Failure(Cause::kNoDevice, "another process has the GPU");
  }
  ledger_.take(setting("context", 128 << 20));
}

void* Context::allocate(int64_t bytes) {
  forbid_in_capture();
  ledger_.take(bytes);
  return device_.allocate(bytes);
}

void* Context::allocate_pinned(int64_t bytes) {
  forbid_in_capture();
  return pinned_.allocate(bytes);
}

void Context::free(void* start) {
  const int64_t before = device_.used();
  release(device_, start);
  ledger_.take(device_.used() - before);
}

void Context::free_pinned(void* start) { release(pinned_, start); }

void Context::release(emulator::Heap& heap, void* start) {
  if (start == nullptr) return;
  forbid_in_capture();
  require(heap.starts_at(static_cast<std::byte*>(start)), "no allocation of this kind starts at that address");
  queues_.wait_for_all();
  heap.free(static_cast<std::byte*>(start));
}

bool Context::is_on_device(const void* start, int64_t bytes) const {
  return device_.holds(static_cast<const std::byte*>(start), bytes);
}

bool Context::is_pinned(const void* start, int64_t bytes) const {
  return pinned_.holds(static_cast<const std::byte*>(start), bytes);
}

void Context::load_kernels_of(const std::string& library) {
  if (loaded_libraries_.contains(library)) return;
  ledger_.take(setting("kernels", 16 << 20));
  loaded_libraries_.insert(library);
}

Clock Context::submit(const Stream& stream, Work work) {
  queues_.check();
  if (capture_ && capture_->stream == stream.number && !capture_->is_eager) {
    capture_->work.push_back(std::move(work));
    return {};
  }
  if (work.is_kernel) count_launch();
  // A graph may be launched long after its memory was freed.
  work.run = [this, accesses = work.accesses, run = std::move(work.run)] {
    for (const auto& [start, bytes, writes] : accesses) {
      require(is_on_device(start, bytes) || is_pinned(start, bytes), "it touches memory that is not allocated");
    }
    run();
  };
  return queues_.push(stream.number, std::move(work));
}

Clock Context::launch(const Stream& stream, Work work) {
  require(this == &current(vendor_), "the stream belongs to another GPU than the thread's current one");
  for (const auto& [start, bytes, writes] : work.accesses) {
    require(is_on_device(start, bytes), "an argument of {} is not within one allocation on this GPU", work.name);
  }
  work.is_kernel = true;
  return submit(stream, std::move(work));
}

void Context::begin_capture(const Stream& stream) {
  forbid_in_capture();
  capture_ = Capture{stream.number, setting("eager", 0) != 0};
}

std::vector<Work> Context::end_capture(const Stream& stream) {
  require(capture_ && capture_->stream == stream.number, "the stream is not being captured");
  Capture ended = std::move(capture_).value_or(Capture{});
  capture_.reset();
  require(ended.is_valid, "an earlier call has invalidated the capture");
  return std::move(ended.work);
}

void Context::forbid_in_capture() {
  queues_.check();
  if (!capture_) return;
  capture_->is_valid = false;
  throw Failure(Cause::kMisuse, "a stream is being captured");
}

const std::vector<int>& visible_gpus(Vendor vendor) {
  static const pid_t first_user = getpid();
  static std::map<Vendor, std::vector<int>> lists;
  require(getpid() == first_user, "the runtime was initialised before this process was forked");
  if (!lists.contains(vendor)) lists[vendor] = list_gpus(vendor);
  if (lists[vendor].empty()) throw Failure(Cause::kNoDevice, "no GPU is visible");
  return lists[vendor];
}

void set_current(Vendor vendor, int index) {
  require(index >= 0 && index < std::ssize(visible_gpus(vendor)), "there is no GPU {}", index);
  current_index[vendor] = index;
  current(vendor);
}

Context& current(Vendor vendor) {
  static std::map<std::pair<Vendor, int>, Context> contexts;
  const int bus = visible_gpus(vendor)[current_index[vendor]];
  return contexts.try_emplace({vendor, bus}, vendor, bus).first->second;
}

}  // namespace traind::stand_ins
