#pragma once

#include "engine/conformance/check.h"

namespace traind::cpu {

// Calls `test` once for each instruction set that this processor has, with kernels made for that one.
void on_each_instruction_set(const std::function<void()>& test);

// The result and its gradients must match the reference's, with the same bits whether or not buffers are reused.
void expect_matches_reference(const conformance::Case& subject);

}  // namespace traind::cpu
