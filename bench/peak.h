#pragma once

namespace traind::cpu {

// The FLOP/s of all threads, multiplying and adding in registers with the best instruction set. Takes a tenth of a
// second.
double measure_peak();

}  // namespace traind::cpu
