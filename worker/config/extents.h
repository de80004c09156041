#pragma once

#include <vector>

#include "engine/tensor/type.h"

namespace traind {

// These two are for a JobSpec or a PhaseSpec, which gives its extents as `size` or as `shape`.

template <typename Spec>
bool has_extents(const Spec& spec) {
  return spec.has_size() || !spec.shape().empty();
}

template <typename Spec>
Shape extents_of(const Spec& spec, int axes) {
  if (spec.has_size()) return Shape::filled(axes, spec.size());
  return Shape(std::vector<int64_t>(spec.shape().begin(), spec.shape().end()));
}

// The engine gives an image the axes H x 1 x W, and a job file gives it H and W. These convert what has a value for
// each axis.

template <typename Three>
auto on_own_axes(const Three& values, int axes) {
  return axes == 3 ? std::vector{values[0], values[1], values[2]} : std::vector{values[0], values[2]};
}

template <typename Three, typename List>
Three on_three_axes(const List& values) {
  const auto first = values.begin();
  if (values.end() - first == 3) return {first[0], first[1], first[2]};
  return {first[0], 1, first[1]};
}

}  // namespace traind
