#pragma once

#include "engine/passes/program.h"

namespace traind {

// Moves launches that free memory earlier and those that take it later, where that lowers the peak. Every launch still
// reads the same values. Takes a program in which nothing is overwritten yet but state.
void order_for_low_peak(Program& program);

}  // namespace traind
