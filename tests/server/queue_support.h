#pragma once

#include "server/scheduler/queue.h"
#include "tests/server/support.h"

namespace traind {

inline std::vector<v1::Device> devices_of(int count, int64_t capacity) {
  std::vector<v1::Device> devices;
  devices.reserve(count);
  for (int i = 0; i < count; ++i) {
    devices.push_back(parse<v1::Device>(fmt::format("name: 'cpu:{}' capacity_bytes: {}", i, capacity)));
  }
  return devices;
}

// "ID@DEVICE" for each job that starts.
inline std::vector<std::string> place_all(Queue& queue) {
  std::vector<std::string> placed;
  while (const auto placement = queue.place_next()) {
    placed.push_back(placement->id);
    for (const v1::Device& device : placement->devices) placed.back() += "@" + device.name();
  }
  return placed;
}

}  // namespace traind
