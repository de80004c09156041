#pragma once

#include "engine/graph/graph.h"

namespace traind {

extern const OpDef kMatmul;

// [rows, depth] times [depth, columns]. Either may have any strides, so a transpose costs nothing.
Value matmul(Value a, Value b);

}  // namespace traind
