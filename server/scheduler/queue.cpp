#include "server/scheduler/queue.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace traind {

void Queue::push(Entry entry) {
  const int64_t capacity = most_capacity(entry).value_or(0);
  if (entry.min_bytes > 0 && entry.min_bytes <= capacity) entry.bytes = std::min(entry.bytes, capacity);
  if (!is_homebound(entry)) entry.home.clear();
  if (std::optional<std::string> lasting = obstacle(entry)) {
    obstacles_[entry.id] = std::move(*lasting);
  } else {
    waiting_.push(std::move(entry));
  }
}

bool Queue::is_homebound(const Entry& entry) const {
  if (uses_cluster_ || !entry.gpu_model.empty() || std::ssize(entry.home) != entry.devices) return false;
  const auto can_go_back = [&](const v1::Device& device) {
    return std::ranges::count(entry.home, device.name()) == 1 && entry.bytes <= device.capacity_bytes();
  };
  const auto is_odd = [&](const v1::Device& device) { return device.cores_size() != devices_.front().cores_size(); };
  return std::ranges::any_of(devices_, is_odd) && std::ranges::count_if(devices_, can_go_back) == entry.devices;
}

std::optional<int64_t> Queue::most_capacity(const Entry& entry) const {
  std::vector<int64_t> capacities;
  for (const v1::Device& device : devices_) {
    if (device.gpu().model() == entry.gpu_model) capacities.push_back(device.capacity_bytes());
  }
  if (capacities.empty()) return std::nullopt;
  std::ranges::sort(capacities, std::greater{});
  return capacities[uses_cluster_ ? 0 : std::min<size_t>(entry.devices, capacities.size()) - 1];
}

std::optional<std::string> Queue::missing_for_ranks(const Entry& entry) const {
  if (uses_cluster_) return std::nullopt;
  if (entry.nodes > 1) return fmt::format("{} nodes, which takes a daemon with --launcher slurm", entry.nodes);
  if (entry.devices == 1) return std::nullopt;
  const auto model = [](const v1::Device& device) { return device.gpu().model(); };
  if (const int64_t alike = std::ranges::count(devices_, entry.gpu_model, model); alike < entry.devices) {
    return fmt::format("{} devices of one model, and this daemon has {}{}", entry.devices, alike,
                       entry.gpu_model.empty() ? "; --devices cpu:0,cpu:1, or $TRAIND_DEVICES, splits the cores" : "");
  }
  if (entry.all_host_bytes() <= host_bytes_) return std::nullopt;
  return fmt::format("{} of host memory for its {} ranks, and there is {}", format_bytes(entry.all_host_bytes()),
                     entry.devices, format_bytes(host_bytes_));
}

std::optional<std::string> Queue::obstacle(const Entry& entry) const {
  const std::optional<int64_t> largest = most_capacity(entry);
  if (!largest) {
    return fmt::format(
        "waiting for a daemon with the device that it was planned for, {}; to run it here, cancel it and submit it "
        "again",
        entry.gpu_model.empty() ? "the CPU" : entry.gpu_model);
  }
  if (const std::optional<std::string> missing = missing_for_ranks(entry)) {
    return "waiting for another daemon: it needs " + *missing;
  }
  if (entry.bytes > *largest) {
    return fmt::format("waiting for a daemon with more memory: it needs {}, and the largest device has {}",
                       format_bytes(entry.bytes), format_bytes(*largest));
  }
  if (!uses_cluster_ && entry.host_bytes > host_bytes_) {
    return fmt::format("waiting for a daemon with more host memory: it needs {}, and there is {}",
                       format_bytes(entry.host_bytes), format_bytes(host_bytes_));
  }
  return std::nullopt;
}

size_t Queue::index_of(const std::string& device) const {
  return std::ranges::find(devices_, device, &v1::Device::name) - devices_.begin();
}

FreeRoom Queue::free_room() const {
  FreeRoom room{.host_bytes = host_bytes_ - reserved_host_bytes_};
  for (const v1::Device& device : devices_) {
    room.devices.push_back(
        {jobs_per_device_ - device.job_ids_size(), device.capacity_bytes() - device.reserved_bytes()});
  }
  for (const auto& [id, job] : placed_) room.host_bytes -= uses_cluster_ ? 0 : job.holding.host_bytes;
  return room;
}

FreeRoom Queue::unpromised_room() const {
  FreeRoom room = free_room();
  for (const auto& [id, job] : promises_) room.take(job.holding);
  return room;
}

void Queue::remove(const std::string& id) {
  waiting_.remove(id);
  obstacles_.erase(id);
  promises_.erase(id);
  const auto job = placed_.extract(id);
  if (!job) return;
  for (const size_t index : job.mapped().holding.devices) {
    v1::Device& device = devices_[index];
    device.set_reserved_bytes(device.reserved_bytes() - job.mapped().holding.bytes);
    device.mutable_job_ids()->erase(std::find(device.job_ids().begin(), device.job_ids().end(), id));
  }
}

std::optional<std::string> Queue::try_reserve(const Reservation& reservation) {
  const size_t index = index_of(reservation.device);
  const v1::Device& device = devices_[index];
  if (reservation.bytes > device.capacity_bytes()) {
    fail(ErrorCode::kFailedPrecondition, "it needs {}, and {} has {}", format_bytes(reservation.bytes), device.name(),
         format_bytes(device.capacity_bytes()));
  }
  const FreeRoom room = unpromised_room();
  if (const int64_t free = std::max<int64_t>(room.devices[index].bytes, 0); reservation.bytes > free) {
    return fmt::format("it needs {}, and {} of {} is free on {}, which is running {}", format_bytes(reservation.bytes),
                       format_bytes(free), format_bytes(device.capacity_bytes()), device.name(),
                       fmt::join(device.job_ids(), ", "));
  }
  if (const int64_t free = std::max<int64_t>(room.host_bytes, 0); reservation.host_bytes > free) {
    return fmt::format("it needs {} of host memory, and {} of {} is free", format_bytes(reservation.host_bytes),
                       format_bytes(free), format_bytes(host_bytes_));
  }
  record(reservation);
  return std::nullopt;
}

void Queue::record(const Reservation& reservation) {
  v1::Device& device = devices_[index_of(reservation.device)];
  device.set_reserved_bytes(device.reserved_bytes() + reservation.bytes);
  reserved_host_bytes_ += reservation.host_bytes;
  ++reservation_count_;
}

int64_t Queue::spare_host_bytes() const {
  if (devices_.front().has_gpu()) return host_bytes_;
  int64_t bytes = host_bytes_;
  for (const v1::Device& device : devices_) bytes -= device.capacity_bytes();
  return std::clamp<int64_t>(bytes, 0, kMostBeyondCap);
}

std::optional<Queue::Reservation> Queue::reserve_for_planning(const std::string& device, int64_t bytes) {
  const size_t index = index_of(device);
  const FreeRoom room = unpromised_room();
  const int64_t from_device = devices_[index].has_gpu() ? 0 : std::clamp<int64_t>(room.devices[index].bytes, 0, bytes);
  Reservation reservation{device, from_device, bytes - from_device};
  const int64_t held_host_bytes = host_bytes_ - room.host_bytes;
  if (reservation.host_bytes > 0 && reservation.host_bytes > spare_host_bytes() - held_host_bytes) return std::nullopt;
  record(reservation);
  return reservation;
}

int64_t Queue::most_for_planning(const std::string& device) const {
  const v1::Device& source = devices_[index_of(device)];
  return spare_host_bytes() + (source.has_gpu() ? 0 : source.capacity_bytes());
}

void Queue::release(const Reservation& reservation) {
  v1::Device& device = devices_[index_of(reservation.device)];
  device.set_reserved_bytes(device.reserved_bytes() - reservation.bytes);
  reserved_host_bytes_ -= reservation.host_bytes;
  --reservation_count_;
}

std::string Queue::reason(const std::string& id) const {
  if (const auto lasting = obstacles_.find(id); lasting != obstacles_.end()) return lasting->second;
  const Entry* entry = waiting_.find(id);
  if (entry == nullptr) return {};
  if (promises_.contains(id)) {
    std::vector<std::string> leaving;
    for (const auto& [other, job] : placed_) {
      if (job.fate != Fate::kStays) leaving.push_back(other);
    }
    return fmt::format("waiting for {} to stop and make room", fmt::join(leaving, ", "));
  }
  if (const int ahead = position(id) - 1; ahead > 0) {
    return fmt::format("waiting behind {} queued job{}", ahead, ahead == 1 ? "" : "s");
  }
  if (uses_cluster_) return fmt::format("waiting for one of the {} jobs that Slurm has to end", kMostClusterJobs);
  if (const Entry* victim = victim_ahead_of(*entry)) {
    return fmt::format("waiting behind {}, which is being preempted", victim->id);
  }
  std::vector<std::string> firm;
  for (const auto& [other, job] : placed_) {
    const Entry& running = job.entry;
    if (!running.is_preemptible && running.priority < entry->priority && running.gpu_model == entry->gpu_model) {
      firm.push_back(other);
    }
  }
  if (firm.empty()) return reason_of_first(*entry);
  return fmt::format("{}; {} {} not preemptible", reason_of_first(*entry), fmt::join(firm, ", "),
                     firm.size() == 1 ? "is" : "are");
}

std::string Queue::reason_of_first(const Entry& entry) const {
  const FreeRoom room = unpromised_room();
  const auto is_ready = [&](size_t index) { return room.has_room_on(index, entry.bytes); };
  const size_t index =
      std::ranges::min(choose_devices(demand_of(entry, std::vector<bool>(devices_.size())), room), {}, is_ready);
  const v1::Device& device = devices_[index];
  if (const int64_t free = std::max<int64_t>(room.devices[index].bytes, 0); entry.bytes > free) {
    return fmt::format("waiting for memory on {}: it needs {}, and {} of {} is free", device.name(),
                       format_bytes(entry.bytes), format_bytes(free), format_bytes(device.capacity_bytes()));
  }
  if (is_ready(index)) {
    return fmt::format("waiting for host memory: it needs {}, and {} of {} is free",
                       format_bytes(entry.all_host_bytes()), format_bytes(std::max<int64_t>(room.host_bytes, 0)),
                       format_bytes(host_bytes_));
  }
  return fmt::format("waiting for {}, which is running {} (--jobs-per-device is {})", device.name(),
                     fmt::join(device.job_ids(), ", "), jobs_per_device_);
}

}  // namespace traind
