#include "server/scheduler/queue.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "base/text.h"

namespace traind {
namespace {

int64_t free_bytes(const v1::Device& device) { return device.capacity_bytes() - device.reserved_bytes(); }

bool could_run(const Queue::Entry& entry, const v1::Device& device) {
  return device.gpu().model() == entry.gpu_model && entry.bytes <= device.capacity_bytes();
}

}  // namespace

void Queue::push(Entry entry) {
  const auto turn = [](const Entry& one) { return std::pair(-int64_t{one.priority}, one.sequence); };
  const auto place = std::ranges::upper_bound(waiting_, turn(entry), {}, turn);
  waiting_.insert(place, std::move(entry));
}

std::optional<std::string> Queue::obstacle(const Entry& entry) const {
  std::optional<int64_t> largest;
  for (const v1::Device& device : devices_) {
    if (device.gpu().model() == entry.gpu_model) largest = std::max(largest.value_or(0), device.capacity_bytes());
  }
  if (!largest) {
    return fmt::format(
        "waiting for a daemon with the device that it was planned for, {}; to run it here, cancel it and submit it "
        "again",
        entry.gpu_model.empty() ? "the CPU" : entry.gpu_model);
  }
  if (entry.bytes > *largest) {
    return fmt::format("waiting for a daemon with more memory: it needs {}, and the largest device has {}",
                       format_bytes(entry.bytes), format_bytes(*largest));
  }
  if (entry.host_bytes > host_bytes_) {
    return fmt::format("waiting for a daemon with more host memory: it needs {}, and there is {}",
                       format_bytes(entry.host_bytes), format_bytes(host_bytes_));
  }
  return std::nullopt;
}

int64_t Queue::free_host_bytes() const {
  int64_t bytes = host_bytes_;
  for (const auto& [id, entry] : reservations_) bytes -= entry.host_bytes;
  return bytes;
}

bool Queue::fits_now(const Entry& entry, const v1::Device& device) const {
  return device.job_ids_size() < jobs_per_device_ && entry.bytes <= free_bytes(device);
}

std::optional<size_t> Queue::choose_device(const Entry& entry, const std::vector<bool>& claimed) const {
  const auto merit = [&](size_t index) {
    const v1::Device& device = devices_[index];
    return std::tuple(fits_now(entry, device), -device.job_ids_size(), free_bytes(device));
  };
  std::optional<size_t> best;
  for (size_t index = 0; index < devices_.size(); ++index) {
    if (claimed[index] || !could_run(entry, devices_[index])) continue;
    if (!best || merit(index) > merit(*best)) best = index;
  }
  return best;
}

std::optional<Queue::Placement> Queue::place_next() {
  std::vector<bool> claimed(devices_.size());
  for (auto entry = waiting_.begin(); entry != waiting_.end(); ++entry) {
    const std::optional<size_t> index = choose_device(*entry, claimed);
    if (!index || entry->host_bytes > host_bytes_) continue;
    v1::Device& device = devices_[*index];
    if (!fits_now(*entry, device)) {
      claimed[*index] = true;
      continue;
    }
    if (entry->host_bytes > free_host_bytes()) break;
    device.set_reserved_bytes(device.reserved_bytes() + entry->bytes);
    device.add_job_ids(entry->id);
    reservations_[entry->id] = *entry;
    Placement placement{entry->id, device};
    waiting_.erase(entry);
    return placement;
  }
  return std::nullopt;
}

void Queue::remove(const std::string& id) {
  std::erase_if(waiting_, [&](const Entry& entry) { return entry.id == id; });
  for (v1::Device& device : devices_) {
    const auto held = std::find(device.job_ids().begin(), device.job_ids().end(), id);
    if (held == device.job_ids().end()) continue;
    device.set_reserved_bytes(device.reserved_bytes() - reservations_.extract(id).mapped().bytes);
    device.mutable_job_ids()->erase(held);
  }
}

std::string Queue::reason(const std::string& id) const {
  const auto entry = std::ranges::find(waiting_, id, &Entry::id);
  if (entry == waiting_.end()) return {};
  if (const std::optional<std::string> lasting = obstacle(*entry)) return *lasting;
  const auto ahead = std::count_if(waiting_.begin(), entry, [&](const Entry& other) { return !obstacle(other); });
  if (ahead > 0) return fmt::format("waiting behind {} queued job{}", ahead, ahead == 1 ? "" : "s");

  const v1::Device& device = devices_[*choose_device(*entry, std::vector<bool>(devices_.size()))];
  if (entry->bytes > free_bytes(device)) {
    return fmt::format("waiting for memory on {}: it needs {}, and {} of {} is free", device.name(),
                       format_bytes(entry->bytes), format_bytes(free_bytes(device)),
                       format_bytes(device.capacity_bytes()));
  }
  if (fits_now(*entry, device)) {
    return fmt::format("waiting for host memory: it needs {}, and {} of {} is free", format_bytes(entry->host_bytes),
                       format_bytes(free_host_bytes()), format_bytes(host_bytes_));
  }
  return fmt::format("waiting for {}, which is running {} (--jobs-per-device is {})", device.name(),
                     fmt::join(device.job_ids(), ", "), jobs_per_device_);
}

}  // namespace traind
