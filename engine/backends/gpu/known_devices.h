#pragma once

// Descriptions of devices that need not be there, for plans that are estimates and for checks without the hardware.

#include <string_view>
#include <vector>

#include "engine/backends/gpu/device.h"

namespace traind::gpu {

// What a vendor publishes of a card, at its boost clock and without sparsity.
struct Peaks {
  double fp32_teraflops;    // Without matrix instructions, so never TF32.
  double matrix_teraflops;  // On 16 bits, with sums in fp32. A card without matrix instructions repeats its fp32 rate.
  double gigabytes_per_second;
};

struct KnownDevice {
  std::string name;      // The name that users type, such as "h100".
  std::string platform;  // For load_platform().
  DeviceInfo info;       // Its memory is a little under the nominal size, as drivers keep some.
  Peaks peaks;
};

const std::vector<KnownDevice>& known_devices();

// Refuses an unknown name, and lists the known ones.
const KnownDevice& find_known_device(std::string_view name);

// The known device that a real one is, or null. A part of a card, or a variant with other memory, is not that card.
const KnownDevice* recognize_device(const DeviceInfo& device);

}  // namespace traind::gpu
