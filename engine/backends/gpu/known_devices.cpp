#include "engine/backends/gpu/known_devices.h"

#include "base/error.h"

namespace traind::gpu {

const std::vector<KnownDevice>& known_devices() {
  constexpr int64_t kGiB = int64_t{1} << 30;
  static const std::vector<KnownDevice> devices{
      {"a100", "cuda", {"NVIDIA A100-SXM4-80GB", "sm_80", 32, 108, 79 * kGiB, true}},
      {"h100", "cuda", {"NVIDIA H100 80GB HBM3", "sm_90", 32, 132, 79 * kGiB, true}},
      {"h200", "cuda", {"NVIDIA H200", "sm_90", 32, 132, 139 * kGiB, true}},
      {"b200", "cuda", {"NVIDIA B200", "sm_100", 32, 148, 178 * kGiB, true}},
      {"mi210", "hip", {"AMD Instinct MI210", "gfx90a", 64, 104, 63 * kGiB, true}},
      {"mi300x", "hip", {"AMD Instinct MI300X", "gfx942", 64, 304, 191 * kGiB, true}},
      {"w6800", "hip", {"AMD Radeon PRO W6800", "gfx1030", 32, 30, 29 * kGiB, true}},
      {"w7900", "hip", {"AMD Radeon PRO W7900", "gfx1100", 32, 48, 44 * kGiB, true}},
  };
  return devices;
}

const KnownDevice& find_known_device(std::string_view name) {
  std::string names;
  for (const KnownDevice& device : known_devices()) {
    if (device.name == name) return device;
    names += (names.empty() ? "" : ", ") + device.name;
  }
  refuse("there is no description of a device named '{}'; the known ones are {}", name, names);
}

}  // namespace traind::gpu
