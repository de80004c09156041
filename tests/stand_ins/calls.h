#pragma once

// What every function of a stand-in does around its own work.

#include <fmt/core.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

namespace traind::stand_ins {

// Why a call fails. Each library has its own status for each.
enum class Cause {
  kMisuse,       // The vendor's documents forbid it.
  kUnsupported,  // A library may say this of any request, and the caller must cope.
  kNoMemory,
  kNoDevice,
  kLostContext,
  kInjected,
};

struct Failure : std::runtime_error {
  Failure(Cause cause, const std::string& reason) : std::runtime_error(reason), cause(cause) {}
  Cause cause;
};

template <typename... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) throw Failure(Cause::kMisuse, fmt::format(format, std::forward<Args>(args)...));
}

// Writes the line that tests look for in a log. A caller's fallback could otherwise hide its mistake.
void report_misuse(std::string_view where, std::string_view reason);

// Carries out the faults that never return, and throws for those that are a status. Others are left to the caller.
void suffer(const std::string& fault);

// Runs the body of a vendor's function, unless a fault is due.
std::optional<Failure> attempt(const char* function, const std::function<void()>& body);

// A value that no other handle of this process has had.
void* new_handle();

// The live objects of one kind. Thread-safe.
template <typename Object>
class Handles {
 public:
  explicit Handles(const char* kind) noexcept : kind_(kind) {}

  template <typename Handle>
  void add(Handle* handle, std::shared_ptr<Object> object) {
    require(handle != nullptr, "there is no place for the new {}", kind_);
    const std::scoped_lock lock(mutex_);
    *handle = static_cast<Handle>(new_handle());
    objects_[*handle] = std::move(object);
  }

  std::shared_ptr<Object> find(const void* handle) {
    const std::scoped_lock lock(mutex_);
    const auto entry = objects_.find(handle);
    require(entry != objects_.end(), "the {} has been released, or never existed", kind_);
    return entry->second;
  }

  std::shared_ptr<Object> release(const void* handle) {
    std::shared_ptr<Object> object = find(handle);
    const std::scoped_lock lock(mutex_);
    objects_.erase(handle);
    return object;
  }

 private:
  const char* kind_;
  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<Object>> objects_;
};

}  // namespace traind::stand_ins
