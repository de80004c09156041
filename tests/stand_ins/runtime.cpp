// Devices, memory, streams and events, for both vendors.

#include "tests/stand_ins/runtime.h"

#include <cstring>
#include <utility>

namespace traind::stand_ins::TRAIND_VENDOR {
namespace {

thread_local Status last_error = RUNTIME(Success);

struct Event {
  Context& context;
  bool is_timed;
  std::optional<Clock> point;
  std::shared_ptr<double> time;
};

Handles<Event> events("event");

Status status_of(Cause cause) {
  switch (cause) {
    case Cause::kMisuse: return RUNTIME(ErrorInvalidValue);
    case Cause::kUnsupported: return RUNTIME(ErrorNotSupported);
    case Cause::kNoMemory: return RUNTIME(ErrorMemoryAllocation);
    case Cause::kNoDevice: return RUNTIME(ErrorNoDevice);
    case Cause::kLostContext: return RUNTIME(ErrorIllegalAddress);
    case Cause::kInjected: break;
  }
  return RUNTIME(ErrorUnknown);
}

size_t hash_of(const void* start, size_t bytes) {
  return std::hash<std::string_view>()({static_cast<const char*>(start), bytes});
}

Work copy_of(const Context& context, void* to, const void* from, size_t bytes) {
  const auto count = static_cast<int64_t>(bytes);
  for (const void* end : {from, static_cast<const void*>(to)}) {
    require(context.is_on_device(end, count) || context.is_pinned(end, count),
            "an asynchronous copy must lie within one allocation of device or pinned memory");
  }
  require(std::abs(static_cast<const char*>(from) - static_cast<char*>(to)) >= count, "its source and target overlap");
  const std::optional<size_t> queued =
      context.is_pinned(from, count) ? std::optional(hash_of(from, bytes)) : std::nullopt;
  return {"a copy", {{from, count, false}, {to, count, true}}, [=] {
            require(!queued || queued == hash_of(from, bytes), "the host changed its source before it had run");
            std::memcpy(to, from, bytes);
          }};
}

}  // namespace

Status answer(const char* function, const std::function<void()>& body) {
  const std::optional<Failure> failure = attempt(function, body);
  return failure ? last_error = status_of(failure->cause) : RUNTIME(Success);
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

Status RUNTIME(GetLastError)() { return std::exchange(last_error, RUNTIME(Success)); }

const char* RUNTIME(GetErrorString)(Status status) {
  switch (status) {
    case RUNTIME(Success): return "no error";
    case RUNTIME(ErrorInvalidValue): return "invalid argument";
    case RUNTIME(ErrorMemoryAllocation): return "out of memory";
    case RUNTIME(ErrorNoDevice): return "no device";
    case RUNTIME(ErrorIllegalAddress): return "illegal memory access";
    default: return "unknown error";
  }
}

const char* RUNTIME(GetErrorName)(Status status) { return RUNTIME(GetErrorString)(status); }

Status RUNTIME(DriverGetVersion)(int* version) {
  return answer(__func__, [&] { *version = reported_version(); });
}

Status RUNTIME(RuntimeGetVersion)(int* version) {
  return answer(__func__, [&] { *version = reported_version(); });
}

Status RUNTIME(GetDeviceCount)(int* count) {
  return answer(__func__, [&] { *count = static_cast<int>(visible_gpus(kVendor).size()); });
}

Status RUNTIME(GetDeviceProperties)(Properties* device, int index) {
  return answer(__func__, [&] {
    *device = {};
    device->pciBusID = visible_gpus(kVendor).at(index);
    device->major = 9;
    device->warpSize = lanes_of(kVendor);
    device->multiProcessorCount = 4;
    device->totalGlobalMem = kDeviceBytes;
    device->sharedMemPerBlock = 48 << 10;
    device->maxThreadsPerBlock = 1024;
    device->maxThreadsPerMultiProcessor = 2048;
#ifdef __HIP_PLATFORM_AMD__
    fmt::format_to(device->name, "AMD stand-in");
    fmt::format_to(device->gcnArchName, "{}:sramecc+:xnack-", architecture_of(kVendor));
#else
    fmt::format_to(device->name, "NVIDIA stand-in");
#endif
  });
}

Status RUNTIME(SetDevice)(int index) {
  return answer(__func__, [&] { set_current(kVendor, index); });
}

Status RUNTIME(DeviceSynchronize)() {
  return answer(__func__, [] {
    current(kVendor).forbid_in_capture();
    current(kVendor).queues().wait_for_all();
  });
}

Status RUNTIME(MemGetInfo)(size_t* free, size_t* total) {
  return answer(__func__, [&] {
    current(kVendor).queues().check();
    *free = current(kVendor).free_bytes();
    *total = kDeviceBytes;
  });
}

Status RUNTIME(Malloc)(void** start, size_t bytes) {
  return answer(__func__,
                [&] { *start = bytes == 0 ? nullptr : current(kVendor).allocate(static_cast<int64_t>(bytes)); });
}

Status RUNTIME(Free)(void* start) {
  return answer(__func__, [&] { current(kVendor).free(start); });
}

Status RUNTIME(MemcpyAsync)(void* to, const void* from, size_t bytes, RUNTIME(MemcpyKind) kind,
                            RUNTIME(Stream_t) handle) {
  return answer(__func__, [&] {
    require(kind == RUNTIME(MemcpyDefault), "only the default kind of copy is modelled");
    const auto stream = streams().find(handle);
    if (bytes > 0) stream->context.submit(*stream, copy_of(stream->context, to, from, bytes));
  });
}

Status RUNTIME(MemsetAsync)(void* start, int value, size_t bytes, RUNTIME(Stream_t) handle) {
  return answer(__func__, [&] {
    const auto stream = streams().find(handle);
    if (bytes == 0) return;
    stream->context.launch(
        *stream, {"a fill", {{start, static_cast<int64_t>(bytes), true}}, [=] { std::memset(start, value, bytes); }});
  });
}

Status RUNTIME(StreamCreateWithFlags)(RUNTIME(Stream_t) * handle, unsigned /*flags*/) {
  static int count = 0;
  return answer(__func__, [&] { streams().add(handle, std::make_shared<Stream>(Stream{current(kVendor), count++})); });
}

Status RUNTIME(StreamDestroy)(RUNTIME(Stream_t) handle) {
  return answer(__func__, [&] { streams().release(handle); });
}

Status RUNTIME(EventCreateWithFlags)(RUNTIME(Event_t) * handle, unsigned flags) {
  return answer(__func__, [&] {
    events.add(handle, std::make_shared<Event>(Event{current(kVendor), (flags & RUNTIME(EventDisableTiming)) == 0}));
  });
}

Status RUNTIME(EventDestroy)(RUNTIME(Event_t) handle) {
  return answer(__func__, [&] { events.release(handle); });
}

// CUDA would make an event that is recorded in a capture a part of the graph, of no use to work outside it.
Status RUNTIME(EventRecord)(RUNTIME(Event_t) handle, RUNTIME(Stream_t) stream_handle) {
  return answer(__func__, [&] {
    const auto event = events.find(handle);
    const auto stream = streams().find(stream_handle);
    Context& context = stream->context;
    require(&event->context == &context, "the event and the stream belong to different GPUs");
    context.forbid_in_capture();
    event->time = std::make_shared<double>();
    event->point =
        context.submit(*stream, {"an event", {}, [&context, time = event->time] { *time = context.queues().now(); }});
  });
}

Status RUNTIME(StreamWaitEvent)(RUNTIME(Stream_t) stream_handle, RUNTIME(Event_t) handle, unsigned /*flags*/) {
  return answer(__func__, [&] {
    const auto stream = streams().find(stream_handle);
    stream->context.forbid_in_capture();
    stream->context.queues().hold(stream->number, events.find(handle)->point.value_or(Clock{}));
  });
}

Status RUNTIME(EventSynchronize)(RUNTIME(Event_t) handle) {
  return answer(__func__, [&] {
    const auto event = events.find(handle);
    event->context.forbid_in_capture();
    event->context.queues().wait(event->point.value_or(Clock{}));
  });
}

Status RUNTIME(EventElapsedTime)(float* milliseconds, RUNTIME(Event_t) start, RUNTIME(Event_t) end) {
  return answer(__func__, [&] {
    const auto time_of = [](const std::shared_ptr<Event>& event) {
      require(event->is_timed && event->point && event->context.queues().host_has_seen(*event->point),
              "an event must have timing, be recorded and be waited for");
      return *event->time;
    };
    *milliseconds = static_cast<float>(1e3 * (time_of(events.find(end)) - time_of(events.find(start))));
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::TRAIND_VENDOR
