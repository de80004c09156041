// Debian's gRPC is not instrumented, and hands data between threads under Abseil's locks, which TSan cannot see. These
// stand in front of them and tell it, so that our handlers need no suppression.

#include <absl/synchronization/mutex.h>
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

namespace {

template <typename Result, typename... Arguments>
Result call_real(const char* symbol, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, symbol))(arguments...);
}

// For a wait on a condition, which gives up the lock meanwhile.
struct Released {
  explicit Released(absl::Mutex* held) : mutex(held) { __tsan_release(mutex); }
  Released(const Released&) = delete;
  ~Released() { __tsan_acquire(mutex); }
  absl::Mutex* mutex;
};

}  // namespace

void absl::Mutex::Lock() {
  call_real<void>("_ZN4absl7debian35Mutex4LockEv", this);
  __tsan_acquire(this);
}

bool absl::Mutex::TryLock() {
  const bool is_taken = call_real<bool>("_ZN4absl7debian35Mutex7TryLockEv", this);
  if (is_taken) __tsan_acquire(this);
  return is_taken;
}

void absl::Mutex::Unlock() {
  __tsan_release(this);
  call_real<void>("_ZN4absl7debian35Mutex6UnlockEv", this);
}

void absl::CondVar::Wait(Mutex* mu) {
  const Released released(mu);
  call_real<void>("_ZN4absl7debian37CondVar4WaitEPNS0_5MutexE", this, mu);
}

bool absl::CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  const Released released(mu);
  return call_real<bool>("_ZN4absl7debian37CondVar16WaitWithDeadlineEPNS0_5MutexENS0_4TimeE", this, mu, deadline);
}
