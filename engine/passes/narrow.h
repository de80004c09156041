#pragma once

#include "engine/graph/graph.h"

namespace traind {

// A value equal to `result`, for which nothing is computed only to be sliced away. Where one position of an axis is all
// that is read, such as a transformer's class token, the ops before it are added again for that position alone, as far
// back as each position is computed by itself. The nodes that they replace are left for pruning.
//
// A graph that has written state is left as it is, since a read must not move past the write.
Value narrow(Value result);

}  // namespace traind
