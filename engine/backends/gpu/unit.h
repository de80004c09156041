#pragma once

// Starting a compiler costs more than a small kernel does, so kernels are compiled many at a time.

#include <span>
#include <string>
#include <string_view>

#include "engine/backends/gpu/device.h"

namespace traind::gpu {

// 32 hexadecimal digits that depend on all of `bytes`.
std::string digest(std::string_view bytes);

// The name under which a module has the kernel of a Dispatch's source. It depends on nothing else.
std::string entry_name(std::string_view source);

// One text for Compiler::compile: the prelude, then each distinct source in a namespace of its own.
std::string assemble_unit(std::span<const std::string> sources, const DeviceInfo& device);

}  // namespace traind::gpu
