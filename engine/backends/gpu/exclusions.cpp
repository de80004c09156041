#include "engine/backends/gpu/exclusions.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>

namespace traind::gpu {
namespace {

constexpr std::array kCrashSignals{SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE};

std::atomic<const DiskCache::Draft*> blamed = nullptr;
std::array<struct sigaction, kCrashSignals.size()> usual_actions;

void blame_and_crash(int signal) {
  if (const DiskCache::Draft* entry = blamed) ::rename(entry->from.c_str(), entry->to.c_str());
  ::raise(signal);
}

// Counts short waits, so that the time for which the process was stopped is nobody's fault.
bool times_out(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kTick{100};
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  for (int64_t ticks = library_timeout() / kTick; ticks > 0 && !stop.stop_requested(); --ticks) {
    never.wait_for(lock, stop, kTick, [] { return false; });
  }
  return !stop.stop_requested();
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

Exclusions::Watch::Watch(const Exclusions& exclusions, std::string_view scope, std::string_view kernel,
                         std::function<void()> on_hang)
    : if_it_crashes_(exclusions.cache_.draft(exclusions.key(scope, kernel), "it crashed the worker")),
      timer_([on_hang = std::move(on_hang)](const std::stop_token& stop) {
        if (times_out(stop)) on_hang();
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
