#pragma once

#include "engine/runtime/backend.h"

namespace traind {

// Plain loops in double precision, for any type and strides. It is slow, and every other back end is tested against it.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace traind
