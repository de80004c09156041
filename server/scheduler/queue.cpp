#include "server/scheduler/queue.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "base/device_name.h"
#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

int64_t free_bytes(const v1::Device& device) { return device.capacity_bytes() - device.reserved_bytes(); }

int64_t all_host_bytes(const Queue::Entry& entry) { return entry.host_bytes * entry.devices; }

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
  if (all_host_bytes(entry) <= host_bytes_) return std::nullopt;
  return fmt::format("{} of host memory for its {} ranks, and there is {}", format_bytes(all_host_bytes(entry)),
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

int64_t Queue::free_host_bytes() const {
  int64_t bytes = host_bytes_ - reserved_host_bytes_;
  for (const auto& [id, entry] : placed_) bytes -= uses_cluster_ ? 0 : all_host_bytes(entry);
  return bytes;
}

bool Queue::fits_now(const Entry& entry, const v1::Device& device) const {
  return device.job_ids_size() < jobs_per_device_ && entry.bytes <= free_bytes(device);
}

std::vector<size_t> Queue::choose_devices(const Entry& entry, const std::vector<bool>& claimed) const {
  const auto merit = [&](size_t index) {
    const v1::Device& device = devices_[index];
    return std::tuple(fits_now(entry, device), -device.job_ids_size(), free_bytes(device));
  };
  std::vector<size_t> best;
  for (size_t index = 0; index < devices_.size(); ++index) {
    if (!claimed[index] && could_run(entry, devices_[index])) best.push_back(index);
  }
  if (std::ssize(best) < entry.devices) return {};
  std::ranges::stable_sort(best, std::greater{}, merit);
  best.resize(entry.devices);
  std::ranges::sort(best);
  return best;
}

std::optional<Queue::Placement> Queue::place_next() {
  if (uses_cluster_) return hand_to_cluster();
  std::vector<bool> claimed(devices_.size());
  for (auto entry = waiting_.begin(); entry != waiting_.end(); ++entry) {
    const std::vector<size_t> chosen = choose_devices(*entry, claimed);
    if (chosen.empty() || entry->nodes > 1 || all_host_bytes(*entry) > host_bytes_) continue;
    if (!std::ranges::all_of(chosen, [&](size_t index) { return fits_now(*entry, devices_[index]); })) {
      for (const size_t index : chosen) claimed[index] = true;
      continue;
    }
    if (all_host_bytes(*entry) > free_host_bytes()) break;
    return reserve(entry, chosen);
  }
  return std::nullopt;
}

Queue::Placement Queue::reserve(std::vector<Entry>::iterator entry, const std::vector<size_t>& chosen) {
  Placement placement{entry->id, {}, entry->bytes};
  for (const size_t index : chosen) {
    v1::Device& device = devices_[index];
    device.set_reserved_bytes(device.reserved_bytes() + entry->bytes);
    device.add_job_ids(entry->id);
    placement.devices.push_back(device);
  }
  placed_[entry->id] = *entry;
  standings_.clear();
  waiting_.erase(entry);
  return placement;
}

std::optional<Queue::Placement> Queue::hand_to_cluster() {
  if (placed_.size() >= kMostClusterJobs) return std::nullopt;
  const auto entry = std::ranges::find_if(waiting_, [&](const Entry& one) { return !obstacle(one); });
  if (entry == waiting_.end()) return std::nullopt;
  const Entry& job = *entry;
  std::vector<v1::Device> devices;
  v1::Device device = *std::ranges::find_if(devices_, [&](const v1::Device& one) { return could_run(job, one); });
  const std::string platform = DeviceName::parse(device.name()).platform;
  for (int rank = 0; rank < job.devices * job.nodes; ++rank) {
    device.set_name(DeviceName{platform, rank % job.devices}.text());
    devices.push_back(device);
  }
  Placement placement = reserve(entry, {});
  placement.devices = std::move(devices);
  return placement;
}

void Queue::remove(const std::string& id) {
  standings_.clear();
  std::erase_if(waiting_, [&](const Entry& entry) { return entry.id == id; });
  const auto job = placed_.extract(id);
  for (v1::Device& device : devices_) {
    const auto held = std::find(device.job_ids().begin(), device.job_ids().end(), id);
    if (held == device.job_ids().end()) continue;
    device.set_reserved_bytes(device.reserved_bytes() - job.mapped().bytes);
    device.mutable_job_ids()->erase(held);
  }
}

std::optional<std::string> Queue::try_reserve(const Reservation& reservation) {
  const v1::Device& device = *std::ranges::find(devices_, reservation.device, &v1::Device::name);
  if (reservation.bytes > device.capacity_bytes()) {
    fail(ErrorCode::kFailedPrecondition, "it needs {}, and {} has {}", format_bytes(reservation.bytes), device.name(),
         format_bytes(device.capacity_bytes()));
  }
  if (reservation.bytes > free_bytes(device)) {
    return fmt::format("it needs {}, and {} of {} is free on {}, which is running {}", format_bytes(reservation.bytes),
                       format_bytes(free_bytes(device)), format_bytes(device.capacity_bytes()), device.name(),
                       fmt::join(device.job_ids(), ", "));
  }
  if (reservation.host_bytes > free_host_bytes()) {
    return fmt::format("it needs {} of host memory, and {} of {} is free", format_bytes(reservation.host_bytes),
                       format_bytes(free_host_bytes()), format_bytes(host_bytes_));
  }
  record(reservation);
  return std::nullopt;
}

void Queue::record(const Reservation& reservation) {
  v1::Device& device = *std::ranges::find(devices_, reservation.device, &v1::Device::name);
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
  const v1::Device& source = *std::ranges::find(devices_, device, &v1::Device::name);
  const int64_t from_device = source.has_gpu() ? 0 : std::clamp<int64_t>(free_bytes(source), 0, bytes);
  Reservation reservation{device, from_device, bytes - from_device};
  const int64_t held_host_bytes = host_bytes_ - free_host_bytes();
  if (reservation.host_bytes > 0 && reservation.host_bytes > spare_host_bytes() - held_host_bytes) return std::nullopt;
  record(reservation);
  return reservation;
}

int64_t Queue::most_for_planning(const std::string& device) const {
  const v1::Device& source = *std::ranges::find(devices_, device, &v1::Device::name);
  return spare_host_bytes() + (source.has_gpu() ? 0 : source.capacity_bytes());
}

void Queue::release(const Reservation& reservation) {
  v1::Device& device = *std::ranges::find(devices_, reservation.device, &v1::Device::name);
  device.set_reserved_bytes(device.reserved_bytes() - reservation.bytes);
  reserved_host_bytes_ -= reservation.host_bytes;
  --reservation_count_;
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

  if (uses_cluster_) return fmt::format("waiting for one of the {} jobs that Slurm has to end", kMostClusterJobs);
  const auto is_ready = [&](size_t index) { return fits_now(*entry, devices_[index]); };
  const v1::Device& device =
      devices_[std::ranges::min(choose_devices(*entry, std::vector<bool>(devices_.size())), {}, is_ready)];
  if (entry->bytes > free_bytes(device)) {
    return fmt::format("waiting for memory on {}: it needs {}, and {} of {} is free", device.name(),
                       format_bytes(entry->bytes), format_bytes(free_bytes(device)),
                       format_bytes(device.capacity_bytes()));
  }
  if (fits_now(*entry, device)) {
    return fmt::format("waiting for host memory: it needs {}, and {} of {} is free",
                       format_bytes(all_host_bytes(*entry)), format_bytes(free_host_bytes()),
                       format_bytes(host_bytes_));
  }
  return fmt::format("waiting for {}, which is running {} (--jobs-per-device is {})", device.name(),
                     fmt::join(device.job_ids(), ", "), jobs_per_device_);
}

}  // namespace traind
