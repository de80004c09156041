#pragma once

// The seam between the engine and a kind of device. Addresses are the device's: only a back end may follow them.

#include <functional>
#include <memory>

#include "engine/memory/plan.h"

namespace traind {

// Where a launch's views start, their offsets included.
struct Addresses {
  std::vector<std::byte*> inputs;
  std::vector<std::byte*> outputs;
  std::byte* workspace = nullptr;

  template <typename Element = float>
  const Element* input(int index) const {
    return reinterpret_cast<const Element*>(inputs[index]);
  }
  template <typename Element = float>
  Element* output(int index) const {
    return reinterpret_cast<Element*>(outputs[index]);
  }
};

// One launch, compiled. It takes no memory of its own when it runs, and the same inputs give the same bits.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Addresses& addresses) = 0;
};

using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Used from one thread, on which work takes effect in the order of the calls. It outlives its memory and kernels.
class Backend : public Target {
 public:
  virtual std::unique_ptr<Kernel> compile(const Launch& launch) = 0;

  // Zeroed, and really taken from the device: using it cannot fail later. Throws kResourceExhausted.
  virtual DeviceMemory allocate(int64_t bytes) = 0;

  virtual void upload(std::span<const std::byte> from, std::byte* to) = 0;
  virtual void download(const std::byte* from, std::span<std::byte> to) = 0;
};

}  // namespace traind
