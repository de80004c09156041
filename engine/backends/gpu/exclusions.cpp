#include "engine/backends/gpu/exclusions.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>

#include "engine/backends/gpu/library_timeout.h"

namespace traind::gpu {
namespace {

constexpr std::array kCrashSignals{SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE};

constexpr std::string_view kCrashed = "it crashed the worker";

std::atomic<const DiskCache::Draft*> blamed = nullptr;
std::atomic<bool> has_crashed = false;
std::array<struct sigaction, kCrashSignals.size()> usual_actions;

// The handler gives the watchdog thread time to report. That may fail, as the crashed thread may hold the heap's lock.
void blame_and_crash(int signal) {
  if (const DiskCache::Draft* entry = blamed) ::rename(entry->from.c_str(), entry->to.c_str());
  has_crashed = true;
  ::sleep(5);
  ::raise(signal);
}

// Counts short waits, so that time in which the process was stopped does not count as a hang.
std::optional<std::string> await_fault(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kTick{100};
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  for (int64_t ticks = library_timeout() / kTick; ticks > 0; --ticks) {
    never.wait_for(lock, stop, kTick, [] { return false; });
    if (has_crashed) return std::string(kCrashed);
    if (stop.stop_requested()) return std::nullopt;
  }
  return fmt::format("it hung for {} s", library_timeout().count());
}

}  // namespace

std::optional<std::string> Exclusions::find(std::string_view scope, std::string_view kernel) const {
  return cache_.find(key(scope, kernel));
}

bool Exclusions::add(std::string_view scope, std::string_view kernel, std::string_view reason) const {
  return cache_.store(key(scope, kernel), reason);
}

std::string Exclusions::key(std::string_view scope, std::string_view kernel) const {
  return fmt::format("{}\n{}\n{}", identity_, scope, kernel);
}

Exclusions::Watch::Watch(const Exclusions& exclusions, std::string_view scope, std::string_view kernel, Report on_fault)
    : if_it_crashes_(exclusions.cache_.draft(exclusions.key(scope, kernel), kCrashed)),
      watcher_([on_fault = std::move(on_fault)](const std::stop_token& stop) {
        if (const std::optional<std::string> fault = await_fault(stop)) on_fault(*fault);
      }) {
  blamed = if_it_crashes_ ? &*if_it_crashes_ : nullptr;
  struct sigaction action{};
  action.sa_handler = blame_and_crash;
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  for (size_t i = 0; i < kCrashSignals.size(); ++i) ::sigaction(kCrashSignals[i], &action, &usual_actions[i]);
}

Exclusions::Watch::~Watch() {
  for (size_t i = 0; i < kCrashSignals.size(); ++i) ::sigaction(kCrashSignals[i], &usual_actions[i], nullptr);
  blamed = nullptr;
  if (if_it_crashes_) ::unlink(if_it_crashes_->from.c_str());
}

}  // namespace traind::gpu
