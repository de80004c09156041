// Prints the FLOP/s that all cores together can reach.

#include <fmt/core.h>

#include "bench/peak.h"

int main() { fmt::print("{:.0f}\n", traind::cpu::measure_peak()); }
