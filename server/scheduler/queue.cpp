#include "server/scheduler/queue.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

int64_t free_bytes(const v1::Device& device) { return device.capacity_bytes() - device.reserved_bytes(); }

bool could_run(const Queue::Entry& entry, const v1::Device& device) {
  return device.gpu().model() == entry.gpu_model && entry.bytes <= device.capacity_bytes();
}

}  // namespace

void Queue::push(Entry entry) {
  const int64_t capacity = most_capacity(entry).value_or(0);
  if (entry.min_bytes > 0 && entry.min_bytes <= capacity) entry.bytes = std::min(entry.bytes, capacity);
  standings_.clear();
  const auto turn = [](const Entry& one) { return std::pair(-int64_t{one.priority}, one.sequence); };
  const auto place = std::ranges::upper_bound(waiting_, turn(entry), {}, turn);
  waiting_.insert(place, std::move(entry));
}

std::optional<int64_t> Queue::most_capacity(const Entry& entry) const {
  std::optional<int64_t> largest;
  for (const v1::Device& device : devices_) {
    if (device.gpu().model() == entry.gpu_model) largest = std::max(largest.value_or(0), device.capacity_bytes());
  }
  return largest;
}

std::optional<std::string> Queue::obstacle(const Entry& entry) const {
  const std::optional<int64_t> largest = most_capacity(entry);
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
  int64_t bytes = host_bytes_ - lent_host_bytes_;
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
    Placement placement{entry->id, device, entry->bytes};
    standings_.clear();
    waiting_.erase(entry);
    return placement;
  }
  return std::nullopt;
}

void Queue::remove(const std::string& id) {
  standings_.clear();
  std::erase_if(waiting_, [&](const Entry& entry) { return entry.id == id; });
  for (v1::Device& device : devices_) {
    const auto held = std::find(device.job_ids().begin(), device.job_ids().end(), id);
    if (held == device.job_ids().end()) continue;
    device.set_reserved_bytes(device.reserved_bytes() - reservations_.extract(id).mapped().bytes);
    device.mutable_job_ids()->erase(held);
  }
}

std::optional<std::string> Queue::lend(const Loan& loan) {
  v1::Device& device = *std::ranges::find(devices_, loan.device, &v1::Device::name);
  if (loan.bytes > device.capacity_bytes()) {
    fail(ErrorCode::kFailedPrecondition, "it needs {}, and {} has {}", format_bytes(loan.bytes), device.name(),
         format_bytes(device.capacity_bytes()));
  }
  if (loan.bytes > free_bytes(device)) {
    return fmt::format("it needs {}, and {} of {} is free on {}, which is running {}", format_bytes(loan.bytes),
                       format_bytes(free_bytes(device)), format_bytes(device.capacity_bytes()), device.name(),
                       fmt::join(device.job_ids(), ", "));
  }
  if (loan.host_bytes > free_host_bytes()) {
    return fmt::format("it needs {} of host memory, and {} of {} is free", format_bytes(loan.host_bytes),
                       format_bytes(free_host_bytes()), format_bytes(host_bytes_));
  }
  device.set_reserved_bytes(device.reserved_bytes() + loan.bytes);
  lent_host_bytes_ += loan.host_bytes;
  ++loans_;
  return std::nullopt;
}

void Queue::take_back(const Loan& loan) {
  v1::Device& device = *std::ranges::find(devices_, loan.device, &v1::Device::name);
  device.set_reserved_bytes(device.reserved_bytes() - loan.bytes);
  lent_host_bytes_ -= loan.host_bytes;
  --loans_;
}

Queue::Standing Queue::standing(const std::string& id) const {
  if (standings_.empty()) {
    int position = 0;
    for (const Entry& entry : waiting_) standings_[entry.id] = {&entry, obstacle(entry) ? 0 : ++position};
  }
  const auto found = standings_.find(id);
  return found == standings_.end() ? Standing() : found->second;
}

int Queue::position(const std::string& id) const { return standing(id).position; }

std::string Queue::reason(const std::string& id) const {
  const auto [entry, position] = standing(id);
  if (entry == nullptr) return {};
  if (const std::optional<std::string> lasting = obstacle(*entry)) return *lasting;
  if (position > 1) return fmt::format("waiting behind {} queued job{}", position - 1, position == 2 ? "" : "s");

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
