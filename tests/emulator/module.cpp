// The emulator as a vendor's module, whose one device the programs know as "emulated:0".

#include <fstream>

#include "base/environment.h"
#include "tests/emulator/emulator.h"

namespace {

// A test plays another program on the device by writing a number to the file that $EMULATED_FOREIGN_BYTES names.
int64_t foreign_bytes() {
  int64_t bytes = 0;
  std::ifstream(traind::environment_variable("EMULATED_FOREIGN_BYTES")) >> bytes;
  return bytes;
}

}  // namespace

traind::gpu::Platform* traind_gpu_platform() {
  static const auto platform = traind::emulator::make_platform({.foreign_bytes = foreign_bytes});
  return platform.get();
}
