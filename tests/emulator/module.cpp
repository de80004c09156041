// The emulator as a vendor's module, whose devices the programs know as "emulated:0" and "emulated:1". Each has
// $EMULATED_LANES lanes (32 or 64) and $EMULATED_MEMORY of memory (such as 512MiB). Like the GPUs that they stand for,
// those of 32 lanes have a library of collectives, and those of 64 exchange through host memory.

#include <fstream>

#include "base/environment.h"
#include "base/text.h"
#include "tests/emulator/emulator.h"

namespace {

// A test plays another program on the device by writing a number to the file that $EMULATED_FOREIGN_BYTES names.
int64_t foreign_bytes() {
  int64_t bytes = 0;
  std::ifstream(traind::environment_variable("EMULATED_FOREIGN_BYTES")) >> bytes;
  return bytes;
}

traind::emulator::Options options_from_environment() {
  traind::emulator::Options options{.devices = 2, .foreign_bytes = foreign_bytes};
  if (const std::string lanes = traind::environment_variable("EMULATED_LANES"); !lanes.empty()) {
    options.lanes = static_cast<int>(traind::parse_count(lanes).value_or(0));
  }
  if (const std::string memory = traind::environment_variable("EMULATED_MEMORY"); !memory.empty()) {
    options.memory_bytes = traind::parse_bytes(memory);
  }
  options.has_communicator = options.lanes == 32;
  return options;
}

}  // namespace

traind::gpu::Platform* traind_gpu_platform() {
  static const auto platform = traind::emulator::make_platform(options_from_environment());
  return platform.get();
}
