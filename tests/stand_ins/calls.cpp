#include "tests/stand_ins/calls.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "tests/stand_ins/settings.h"

namespace traind::stand_ins {

void report_misuse(std::string_view where, std::string_view reason) {
  fmt::print(stderr, "the stand-in refuses {}: {}\n", where, reason);
}

void suffer(const std::string& fault) {
  if (fault == "error") throw Failure(Cause::kInjected, "an injected fault");
  if (fault == "memory") throw Failure(Cause::kNoMemory, "an injected lack of memory");
  if (fault == "crash") std::raise(SIGSEGV);
  while (fault == "hang") ::pause();  // NOLINT(bugprone-infinite-loop)
}

std::optional<Failure> attempt(const char* function, const std::function<void()>& body) {
  try {
    suffer(next_fault(function));
    body();
    return std::nullopt;
  } catch (const Failure& failure) {
    if (failure.cause == Cause::kMisuse) report_misuse(function, failure.what());
    return failure;
  } catch (const std::exception& error) {  // The emulator's refusals.
    report_misuse(function, error.what());
    return Failure(Cause::kMisuse, error.what());
  }
}

void* new_handle() {
  static std::atomic<uintptr_t> count = 0;
  return reinterpret_cast<void*>(++count * 16);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace traind::stand_ins
