#include "engine/ops/view.h"

#include "base/error.h"
#include "engine/ops/elementwise.h"

namespace traind {
namespace {

void check_axis(const Shape& shape, int axis) {
  if (axis < 0 || axis >= shape.rank()) refuse("there is no axis {}", axis);
}

Shape with_extent(Shape shape, int axis, int64_t extent) {
  shape[axis] = extent;
  return shape;
}

Types infer_reshape(const Types& inputs, const std::any& attributes) {
  const auto& shape = std::any_cast<const Shape&>(attributes);
  if (shape.count() != inputs[0].shape.count()) refuse("{} has another number of elements", to_string(shape));
  return {{inputs[0].dtype, shape}};
}

std::optional<Layout> reshape_view(const Layout& input, const std::any& attributes) {
  Layout result = Layout::dense(std::any_cast<const Shape&>(attributes));
  result.offset = input.offset;
  if (input.is_dense()) return result;

  // Any strides serve where only axes of extent 1 come and go.
  for (int axis = 0, source = 0; axis < result.shape.rank(); ++axis) {
    if (result.shape[axis] == 1) continue;
    while (input.shape[source] == 1) ++source;
    if (input.shape[source] != result.shape[axis]) return std::nullopt;
    result.strides[axis] = input.strides[source++];
  }
  return result;
}

Types infer_permute(const Types& inputs, const std::any& attributes) {
  const auto& order = std::any_cast<const Dims&>(attributes);
  Dims axes;
  while (axes.rank() < inputs[0].shape.rank()) axes.push_back(axes.rank());
  if (!std::ranges::is_permutation(order, axes)) refuse("{} is no order of the input's axes", to_string(order));
  return {{inputs[0].dtype, permuted(inputs[0].shape, order)}};
}

Values permute_gradient(const Application& op, const Values& dy) {
  return {permute(dy[0], inverse_order(op.get<Dims>()))};
}

std::optional<Layout> permute_view(const Layout& input, const std::any& attributes) {
  const auto& order = std::any_cast<const Dims&>(attributes);
  return Layout{permuted(input.shape, order), permuted(input.strides, order), input.offset};
}

constexpr OpDef kPermute{
    .name = "permute",
    .kind = OpKind::kView,
    .infer = infer_permute,
    .gradient = permute_gradient,
    .view = permute_view,
    .describe = [](const std::any& attributes) { return to_string(std::any_cast<const Dims&>(attributes)); },
};

Types infer_slice(const Types& inputs, const std::any& attributes) {
  const auto [axis, begin, length] = std::any_cast<Slice>(attributes);
  check_axis(inputs[0].shape, axis);
  if (begin < 0 || length < 1 || begin + length > inputs[0].shape[axis]) {
    refuse("axis {} has no {} elements from {}", axis, length, begin);
  }
  return {{inputs[0].dtype, with_extent(inputs[0].shape, axis, length)}};
}

Values slice_gradient(const Application& op, const Values& dy) {
  const auto& cut = op.get<Slice>();
  const Shape& whole = op.inputs[0].shape();
  Values parts;
  const auto add_zeros = [&](int64_t length) {
    if (length > 0) parts.push_back(broadcast(constant_like(dy[0], 0), with_extent(whole, cut.axis, length)));
  };
  add_zeros(cut.begin);
  parts.push_back(dy[0]);
  add_zeros(whole[cut.axis] - cut.begin - cut.length);
  return {concat(parts, cut.axis)};
}

std::optional<Layout> slice_view(const Layout& input, const std::any& attributes) {
  const auto [axis, begin, length] = std::any_cast<Slice>(attributes);
  return slice(input, axis, begin, length);
}

std::string describe_slice(const std::any& attributes) {
  const auto [axis, begin, length] = std::any_cast<Slice>(attributes);
  return fmt::format("axis {}, {}:{}", axis, begin, begin + length);
}

struct Split {
  int axis;
  int parts;
};

Types infer_split(const Types& inputs, const std::any& attributes) {
  const auto [axis, parts] = std::any_cast<Split>(attributes);
  const auto& [dtype, shape] = inputs[0];
  check_axis(shape, axis);
  if (parts < 1 || shape[axis] % parts != 0) refuse("axis {} has no {} equal parts", axis, parts);
  return Types(parts, {dtype, with_extent(shape, axis, shape[axis] / parts)});
}

Values expand_split(const Application& op) {
  const auto [axis, parts] = op.get<Split>();
  const int64_t length = op.inputs[0].shape()[axis] / parts;
  Values slices;
  for (int part = 0; part < parts; ++part) slices.push_back(slice(op.inputs[0], axis, part * length, length));
  return slices;
}

Values split_gradient(const Application& op, const Values& dy) {
  Values parts = dy;
  for (Value& part : parts) {
    if (!part) part = broadcast(constant_like(op.inputs[0], 0), op.outputs[0].shape());
  }
  return {concat(parts, op.get<Split>().axis)};
}

constexpr OpDef kSplit{
    .name = "split",
    .kind = OpKind::kComposite,
    .infer = infer_split,
    .gradient = split_gradient,
    .expand = expand_split,
};

Types infer_concat(const Types& inputs, const std::any& attributes) {
  const int axis = std::any_cast<int>(attributes);
  int64_t extent = 0;
  for (const TensorType& part : inputs) {
    check_axis(part.shape, axis);
    if (with_extent(part.shape, axis, 1) != with_extent(inputs[0].shape, axis, 1)) {
      refuse("the parts may differ only along axis {}", axis);
    }
    if (part.dtype != inputs[0].dtype) refuse("the parts must have one type");
    extent += part.shape[axis];
  }
  return {{inputs[0].dtype, with_extent(inputs[0].shape, axis, extent)}};
}

Values concat_gradient(const Application& op, const Values& dy) {
  const int axis = op.get<int>();
  Values gradients;
  int64_t begin = 0;
  for (const Value part : op.inputs) {
    gradients.push_back(slice(dy[0], axis, begin, part.shape()[axis]));
    begin += part.shape()[axis];
  }
  return gradients;
}

constexpr OpDef kConcat{.name = "concat", .kind = OpKind::kConcat, .infer = infer_concat, .gradient = concat_gradient};

}  // namespace

const OpDef kReshape{
    .name = "reshape",
    .kind = OpKind::kView,
    .infer = infer_reshape,
    .gradient = [](const Application& op, const Values& dy) { return Values{reshape(dy[0], op.inputs[0].shape())}; },
    .view = reshape_view,
};

const OpDef kSlice{
    .name = "slice",
    .kind = OpKind::kView,
    .infer = infer_slice,
    .gradient = slice_gradient,
    .view = slice_view,
    .describe = describe_slice,
};

Value reshape(Value x, const Shape& shape) { return x.shape() == shape ? x : apply(kReshape, {x}, shape); }

Value permute(Value x, const Dims& order) { return apply(kPermute, {x}, order); }

Dims permuted(const Dims& dims, const Dims& order) {
  Dims result;
  for (const int64_t axis : order) result.push_back(dims[axis]);
  return result;
}

Dims inverse_order(const Dims& order) {
  Dims inverse = order;
  for (int axis = 0; axis < order.rank(); ++axis) inverse[order[axis]] = axis;
  return inverse;
}

Value slice(Value x, int axis, int64_t begin, int64_t length) { return apply(kSlice, {x}, Slice{axis, begin, length}); }

Values split(Value x, int axis, int parts) { return x.graph().add(kSplit, {x}, Split{axis, parts}); }

Value concat(const Values& parts, int axis) { return apply(kConcat, parts, axis); }

Layout slice(Layout whole, int axis, int64_t begin, int64_t length) {
  whole.offset += begin * whole.strides[axis];
  whole.shape[axis] = length;
  return whole;
}

}  // namespace traind
