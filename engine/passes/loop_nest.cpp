#include "engine/passes/loop_nest.h"

namespace traind {
namespace {

bool continues(const Loop& outer, const Loop& inner) {
  const auto steps_over = [&](int64_t stride, int64_t inner_stride) { return stride == inner_stride * inner.extent; };
  return outer.reduced == inner.reduced && std::ranges::equal(outer.strides, inner.strides, steps_over);
}

}  // namespace

LoopNest::LoopNest(const Launch& launch)
    : input_count(static_cast<int>(launch.inputs.size())),
      operand_count(input_count + static_cast<int>(launch.outputs.size()) + 1) {
  const auto& kernel = launch.get<FusedKernel>();
  const Shape& domain = kernel.domain;
  std::vector<Dims> strides;
  strides.reserve(operand_count);
  for (const View& view : launch.inputs) strides.push_back(view.layout.strides_over(domain));
  for (const View& view : launch.outputs) strides.push_back(view.layout.strides_over(domain));
  strides.push_back(Layout::dense(domain).strides);

  const Dims* result_strides = nullptr;
  for (const Store& store : kernel.stores) {
    if (store.reduction == Reduction::kNone) continue;
    result_strides = &strides[output_operand(store.output)];
    result_count = launch.outputs[store.output].layout.shape.count();
  }

  std::vector<Loop> axes;
  for (int axis = 0; axis < domain.rank(); ++axis) {
    if (domain[axis] == 1) continue;
    Loop& loop = axes.emplace_back(Loop{domain[axis], result_strides != nullptr && (*result_strides)[axis] == 0});
    for (const Dims& operand : strides) loop.strides.push_back(operand[axis]);
  }
  const auto inner = std::find_if(axes.rbegin(), axes.rend(), [](const Loop& loop) { return loop.reduced; }).base();
  std::stable_partition(axes.begin(), inner, [](const Loop& loop) { return !loop.reduced; });

  for (Loop& loop : axes) {
    if (!loops.empty() && continues(loops.back(), loop)) {
      loop.extent *= loops.back().extent;
      loops.pop_back();
    }
    loops.push_back(std::move(loop));
  }
}

}  // namespace traind
