#pragma once

// The instructions that a whole warp executes together, as the vendors' ISA manuals lay out their operands.

#include <span>

#include "tests/emulator/abi.h"

namespace traind::emulator {

// `lanes` has each lane's registers. Returns what was wrong with them, or null. With `has_wrong_layout`, products put
// their results where the manuals do not say.
const char* execute(Instruction instruction, std::span<const Registers> lanes, bool has_wrong_layout);

}  // namespace traind::emulator
