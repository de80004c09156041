#pragma once

// Descriptions of devices that need not be there, for plans that are estimates and for checks without the hardware.

#include <string_view>
#include <vector>

#include "engine/backends/gpu/device.h"

namespace traind::gpu {

struct KnownDevice {
  std::string name;      // The name that users type, such as "h100".
  std::string platform;  // For load_platform().
  DeviceInfo info;       // Its memory is a little under the nominal size, as drivers keep some.
};

const std::vector<KnownDevice>& known_devices();

// Refuses an unknown name, and lists the known ones.
const KnownDevice& find_known_device(std::string_view name);

}  // namespace traind::gpu
