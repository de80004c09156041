#include "engine/backends/gpu/known_devices.h"

#include <strings.h>

#include <cstdlib>

#include "base/error.h"

namespace traind::gpu {
namespace {

constexpr int64_t gib(double count) { return static_cast<int64_t>(count * 1024) << 20; }

}  // namespace

// GeForce cards sum in fp32 at half of the matrix rate that is advertised. For RDNA, HIP counts pairs of compute units.
const std::vector<KnownDevice>& known_devices() {
  static const std::vector<KnownDevice> devices{
      {"t4", "cuda", {"Tesla T4", "sm_75", 32, 40, gib(14.5), false}, {8.1, 65, 320}},
      {"l4", "cuda", {"NVIDIA L4", "sm_89", 32, 58, gib(21.9), true}, {30.3, 121, 300}},
      {"a100", "cuda", {"NVIDIA A100-SXM4-80GB", "sm_80", 32, 108, gib(79), true}, {19.5, 312, 2039}},
      {"h100", "cuda", {"NVIDIA H100 80GB HBM3", "sm_90", 32, 132, gib(79), true}, {67, 989, 3350}},
      {"h200", "cuda", {"NVIDIA H200", "sm_90", 32, 132, gib(139), true}, {67, 989, 4800}},
      {"b200", "cuda", {"NVIDIA B200", "sm_100", 32, 148, gib(178), true}, {75, 2250, 7700}},
      {"rtx3060", "cuda", {"NVIDIA GeForce RTX 3060", "sm_86", 32, 28, gib(11.6), true}, {12.7, 25.5, 360}},
      {"rtx3070", "cuda", {"NVIDIA GeForce RTX 3070", "sm_86", 32, 46, gib(7.6), true}, {20.3, 40.6, 448}},
      {"rtx3090", "cuda", {"NVIDIA GeForce RTX 3090", "sm_86", 32, 82, gib(23.5), true}, {35.6, 71, 936}},
      {"rtx4060", "cuda", {"NVIDIA GeForce RTX 4060", "sm_89", 32, 24, gib(7.6), true}, {15.1, 30.2, 272}},
      {"rtx4070", "cuda", {"NVIDIA GeForce RTX 4070", "sm_89", 32, 46, gib(11.6), true}, {29.1, 58.3, 504}},
      {"rtx4080", "cuda", {"NVIDIA GeForce RTX 4080", "sm_89", 32, 76, gib(15.5), true}, {48.7, 97.5, 717}},
      {"rtx4090", "cuda", {"NVIDIA GeForce RTX 4090", "sm_89", 32, 128, gib(23.5), true}, {82.6, 165.2, 1008}},
      {"rtx5060", "cuda", {"NVIDIA GeForce RTX 5060", "sm_120", 32, 30, gib(7.5), true}, {19.2, 38.4, 448}},
      {"rtx5070", "cuda", {"NVIDIA GeForce RTX 5070", "sm_120", 32, 48, gib(11.4), true}, {30.9, 61.7, 672}},
      {"mi210", "hip", {"AMD Instinct MI210", "gfx90a", 64, 104, gib(63), true}, {22.6, 181, 1638}},
      {"mi300x", "hip", {"AMD Instinct MI300X", "gfx942", 64, 304, gib(191), true}, {163.4, 1307, 5300}},
      {"w6800", "hip", {"AMD Radeon PRO W6800", "gfx1030", 32, 30, gib(29), true}, {17.8, 17.8, 512}},
      {"w7900", "hip", {"AMD Radeon PRO W7900", "gfx1100", 32, 48, gib(44), true}, {61.3, 122.6, 864}},
      {"rx7900xtx", "hip", {"AMD Radeon RX 7900 XTX", "gfx1100", 32, 48, gib(23.9), true}, {61.4, 122.8, 960}},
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

const KnownDevice* recognize_device(const DeviceInfo& device) {
  for (const KnownDevice& known : known_devices()) {
    const DeviceInfo& info = known.info;
    // AMD's drivers differ in case, and some leave the vendor out.
    const auto is_named = [&](const std::string& name) { return strcasecmp(info.name.c_str(), name.c_str()) == 0; };
    const bool has_name = is_named(device.name) || is_named("AMD " + device.name);
    if (has_name && info.multiprocessors == device.multiprocessors &&
        std::abs(info.memory_bytes - device.memory_bytes) <= info.memory_bytes / 8) {
      return &known;
    }
  }
  return nullptr;
}

}  // namespace traind::gpu
