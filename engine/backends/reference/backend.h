#pragma once

#include "engine/runtime/backend.h"

namespace traind {

// Plain loops in double precision, for any type and strides: slow, and the measure of every other back end.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace traind
