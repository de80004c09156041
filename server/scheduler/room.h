#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace traind {

// What one job holds: a slot and `bytes` on each of its devices, and `host_bytes` for all its ranks together.
struct Holding {
  std::vector<size_t> devices;
  int64_t bytes = 0;
  int64_t host_bytes = 0;
};

// What a waiting job needs: the same, on any `count` of the `usable` devices.
struct RoomDemand {
  std::vector<size_t> usable;
  int count = 1;
  int64_t bytes = 0;
  int64_t host_bytes = 0;
};

// What is free on each device and on the host. An amount is negative where more has been promised than is free yet.
struct FreeRoom {
  struct Device {
    int slots = 0;
    int64_t bytes = 0;
  };

  void take(const Holding& holding) { add(holding, -1); }
  void give_back(const Holding& holding) { add(holding, 1); }

  bool has_room_on(size_t device, int64_t bytes) const {
    return devices[device].slots > 0 && bytes <= devices[device].bytes;
  }
  bool has_devices_for(const RoomDemand& demand) const {
    int count = 0;
    for (const size_t device : demand.usable) count += has_room_on(device, demand.bytes) ? 1 : 0;
    return count >= demand.count;
  }
  bool meets(const RoomDemand& demand) const { return demand.host_bytes <= host_bytes && has_devices_for(demand); }

  std::vector<Device> devices;
  int64_t host_bytes = 0;

 private:
  void add(const Holding& holding, int sign) {
    for (const size_t device : holding.devices) {
      devices[device].slots += sign;
      devices[device].bytes += sign * holding.bytes;
    }
    host_bytes += sign * holding.host_bytes;
  }
};

}  // namespace traind
