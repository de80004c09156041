// The operators that read and write at indices, which may be constant or computed. A negative one counts from the end.

#include <numeric>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/gather.h"
#include "engine/ops/integer.h"
#include "engine/ops/reduction.h"
#include "engine/ops/stop_gradient.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

int axis_of(const Call& call) { return call.input(0).axis(call.integer("axis", 0)); }

// Checks indices into an axis of one of the call's inputs. Those of an embedding cannot be negative, as in PyTorch.
void check_along(const Call& call, size_t input, int axis, const Tensor& indices) {
  check_indices(call.emit(), indices, call.input(input).shape()[axis], !call.has("padding_row"), call.name_of(input));
}

Tensor from_start(Emitter& emit, const Tensor& indices, int64_t extent) {
  return emit.add(indices, emit.select(emit.greater(whole_number(0), indices), whole_number(extent), whole_number(0)));
}

// `indices` have been checked.
Tensor taken(Emitter& emit, const Tensor& x, int axis, const Tensor& indices) {
  const Tensor few = indices.compacted();
  const Tensor part = few.is_constant() ? emit.take(x, axis, from_start(emit, few, x.shape()[axis]).integers())
                                              .reshaped(with_axes(x.shape(), axis, few.shape()))
                                        : emit.gather(x, axis, few);
  return emit.expand(part, with_axes(x.shape(), axis, indices.shape()));
}

Tensors gather_along(const Call& call) {
  Emitter& emit = call.emit();
  const Tensor& indices = call.input(1);
  const Tensor rows = gathered(call, 0, axis_of(call), indices);
  const int64_t padding = call.integer("padding_row", -1);
  if (padding < 0 || rows.is_constant() || rows.rank() != indices.rank() + 1) return {rows};
  const Tensor is_padding = emit.equal(indices, whole_number(padding));
  if (is_padding.uniform() == 0.0) return {rows};
  const auto held_where_padded = [](const Values& x) { return select(x[0], stop_gradient(x[1]), x[1]); };
  return {
      emit.map({.emit = held_where_padded}, {is_padding.reshaped(with_extent(rows.shape(), indices.rank(), 1)), rows})};
}

// The part of `x` that indices of this shape reach, along the axes that they do not index.
Tensor reached_by(Emitter& emit, Tensor x, int axis, const Shape& indices) {
  if (indices.rank() != x.rank()) refuse("its indices must have as many axes as its data");
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis) x = emit.slice(x, other, 0, indices[other]);
  }
  return x;
}

Tensor elements_of_constant(const Tensor& x, int axis, const Tensor& indices) {
  const Shape& shape = indices.shape();
  const int64_t inner = count_between(shape, axis + 1, shape.rank());
  Numbers result(constant_count(shape));
  for (int64_t at = 0; at < std::ssize(result); ++at) {
    const int64_t row = gathered_row(static_cast<int64_t>(indices.at(at)), x.shape()[axis]);
    result[at] = x.at((at / inner / shape[axis] * x.shape()[axis] + row) * inner + at % inner);
  }
  return Tensor::constant(x.element(), shape, std::move(result));
}

Tensors gather_each(const Call& call) {
  Emitter& emit = call.emit();
  const int axis = axis_of(call);
  const Tensor& indices = call.input(1);
  const Tensor x = reached_by(emit, call.input(0), axis, indices.shape());
  const Tensor few = indices.compacted();
  check_along(call, 0, axis, few);
  if (x.is_constant() && indices.is_constant()) return {elements_of_constant(x, axis, indices)};
  return {emit.expand(gathered_elements(emit, x, axis, few), indices.shape())};
}

// The last axis of the indices runs over axes of the data, after `batch_axes` that the two share. With all of those as
// one axis, this has the row that each index names.
struct IndexedRows {
  IndexedRows(const Call& call, int64_t batch_axes) {
    Emitter& emit = call.emit();
    const Shape& data = call.input(0).shape();
    const Tensor& indices = call.input(1);
    const int last = indices.axis(-1);
    const int64_t depth = indices.shape()[last];
    if (batch_axes < 0 || batch_axes > last || depth < 1 || batch_axes + depth > data.rank() ||
        !std::equal(data.begin(), data.begin() + batch_axes, indices.shape().begin())) {
      refuse("its indices do not fit its data");
    }
    const auto first = static_cast<int>(batch_axes);
    const auto end = static_cast<int>(batch_axes + depth);
    matrix = {count_between(data, 0, end), count_between(data, end, data.rank())};
    shape = with_axes(indices.shape(), last, Shape(std::span(data.begin() + end, data.end())));

    Shape leading = Shape::filled(indices.rank(), 1);
    for (int axis = 0; axis < first; ++axis) leading[axis] = data[axis];
    rows = positions(leading.count(), 0, 1).reshaped(leading);
    for (int axis = first; axis < end; ++axis) {
      const Tensor along = emit.slice(indices, last, axis - first, 1);
      check_along(call, 0, axis, along);
      rows = emit.add(from_start(emit, along, data[axis]), emit.multiply(rows, whole_number(data[axis])));
    }
    rows = rows.reshaped(with_axes(indices.shape(), last, {}));
  }

  Shape matrix;
  Tensor rows;
  Shape shape;  // Of all the rows that are named, with the data's own axes.
};

Tensors gather_rows(const Call& call) {
  const IndexedRows indexed(call, call.integer("batch_dims", 0));
  return {taken(call.emit(), call.input(0).reshaped(indexed.matrix), 0, indexed.rows).reshaped(indexed.shape)};
}

// `x` is [outer, rows, inner], `updates` is [outer, count, inner], and `places` broadcasts to that.
Tensor with_added(Emitter& emit, const Tensor& x, const Tensor& places, const Tensor& updates) {
  const Dims order = natural_order(3);
  const Value terms = emit.value(updates.as(Element::kFloat), order);
  const Value sums = apply(kGatherGradient, {terms, emit.value(places, order)}, x.shape()[1]);
  return emit.add(x, Tensor::stored_as(sums, order, x.element()));
}

// The same. Each element comes from the last update that names it, or else from `x`.
Tensor with_replaced(Emitter& emit, const Tensor& x, const Tensor& places, const Tensor& updates) {
  const int64_t outer = places.shape()[0];
  const int64_t count = places.shape()[1];
  const int64_t inner = places.shape()[2];
  const int64_t rows = x.shape()[1];
  if (count > kExactInFloat) refuse("it can have at most {} computed indices along its axis", kExactInFloat);
  Graph& graph = emit.network().graph;
  const Value named = reshape(emit.value(from_start(emit, places, rows), natural_order(3)), {outer, 1, count, inner});
  const Value names_row = equal(named, reshape(iota(graph, rows, DType::kI32), {rows, 1, 1}));
  const Value numbered = names_row * reshape(iota(graph, count) + 1, {count, 1});
  const Value latest = reshape(max(numbered, {outer, rows, 1, inner}), {outer, rows, inner});
  const Tensor is_named =
      Tensor::stored_as(greater(latest, constant_like(latest, 0)), natural_order(3), Element::kBoolean);
  if (updates.uniform()) return emit.select(is_named, updates.compacted(), x);
  const Tensor sources = Tensor::stored_as(latest - 1, natural_order(3), Element::kInteger);
  return emit.select(is_named, gathered_elements(emit, updates, 1, sources), x);
}

// The same, for constant places that are [1, count, 1].
Tensor with_replaced_rows(Emitter& emit, const Tensor& x, const Tensor& places, const Tensor& updates) {
  const int64_t rows = x.shape()[1];
  Integers sources(constant_count({rows}));
  std::iota(sources.begin(), sources.end(), 0);
  for (int64_t update = rows; const int64_t row : places.integers()) sources[gathered_row(row, rows)] = update++;
  return emit.take(emit.concat({x, updates}, 1), 1, sources);
}

Tensor scattered(const Call& call, const Tensor& x, const Tensor& places, const Tensor& updates) {
  const std::string reduction = call.text("reduction", "none");
  if (reduction != "none" && reduction != "add") refuse("the reduction {:?} is not supported", reduction);
  if (updates.shape().count() == 0) return x;
  if (reduction == "add") return with_added(call.emit(), x, places, updates);
  const bool names_rows = places.is_constant() && places.shape().count() == places.shape()[1];
  return (names_rows ? with_replaced_rows : with_replaced)(call.emit(), x, places, updates);
}

Tensors scatter_rows(const Call& call) {
  const Tensor& x = call.input(0);
  const IndexedRows indexed(call, 0);
  const int64_t count = indexed.rows.shape().count();
  const Tensor result = scattered(call, x.reshaped(indexed.matrix).with_rank(3), indexed.rows.reshaped({1, count, 1}),
                                  call.input(2).reshaped({1, count, indexed.matrix[1]}));
  return {result.reshaped(x.shape())};
}

Shape around(const Shape& shape, int axis) {
  return {count_between(shape, 0, axis), shape[axis], count_between(shape, axis + 1, shape.rank())};
}

Tensors scatter_each(const Call& call) {
  Emitter& emit = call.emit();
  const int axis = axis_of(call);
  const Tensor& indices = call.input(1);
  const Shape& shape = indices.shape();
  const Tensor x = reached_by(emit, call.input(0), axis, shape);
  check_along(call, 0, axis, indices.compacted());
  // The indices keep an extent of 1 on each side of the axis where they only repeat.
  const Shape few = around(indices.compacted().shape(), axis);
  Shape spread = shape;
  for (int other = 0; other < shape.rank(); ++other) {
    if (other != axis && few[other < axis ? 0 : 2] == 1) spread[other] = 1;
  }
  const Tensor places = emit.expand(indices.compacted(), spread).reshaped(around(spread, axis));
  // PyTorch's updates may be larger than its indices.
  const Tensor updates = emit.slice(reached_by(emit, call.input(2), axis, shape), axis, 0, shape[axis]);
  Tensor result = scattered(call, x.reshaped(around(x.shape(), axis)), places, updates.reshaped(around(shape, axis)))
                      .reshaped(x.shape());
  for (int other = 0; other < x.rank(); ++other) {
    const int64_t rest = call.input(0).shape()[other] - x.shape()[other];
    if (rest == 0) continue;
    Tensor beyond = emit.slice(call.input(0), other, x.shape()[other], rest);
    for (int later = other + 1; later < x.rank(); ++later) beyond = emit.slice(beyond, later, 0, x.shape()[later]);
    result = emit.concat({result, beyond}, other);
  }
  return {result};
}

// As ONNX defines it, an index that is out of range gives a row that is all off.
Tensors one_hot(const Call& call) {
  Emitter& emit = call.emit();
  const Tensor& given = call.input(0);
  const int64_t depth = call.input(1).reshaped({}).integers()[0];
  const int axis = given.with_rank(given.rank() + 1).axis(call.integer("axis", -1));
  if (depth < 1) refuse("its depth must be positive");
  Shape column;
  for (int other = 0; other <= given.rank(); ++other) {
    column.push_back(other == axis ? 1 : given.shape()[other < axis ? other : other - 1]);
  }
  const Tensor indices = from_start(emit, given.as(Element::kInteger), depth).reshaped(column);
  const Tensor values = call.input(2).reshaped({2});
  return {emit.select(emit.equal(indices, positions(depth, axis, column.rank())), emit.slice(values, 0, 1, 1),
                      emit.slice(values, 0, 0, 1))};
}

// A concat stays one, because index_faults() finds the samples in its parts.
Value past_end_if_negative(Value indices, int64_t rows) {
  Graph& graph = indices.graph();
  const auto moved = [&](Value part) {
    return select(greater(constant_like(part, 0), part), constant_like(part, static_cast<double>(rows)), part);
  };
  const Node& maker = graph.node(graph.producer(indices.id()));
  if (maker.op->kind != OpKind::kConcat) return moved(indices);
  Values parts;
  for (const ValueId part : maker.inputs) parts.push_back(moved({graph, part}));
  return concat(parts, std::any_cast<int>(maker.attributes));
}

}  // namespace

// index_faults() checks the indices of every gather. Nothing reads this one, so it is then pruned.
void check_indices(Emitter& emit, const Tensor& indices, int64_t rows, bool may_be_negative, const std::string& table) {
  if (indices.element() != Element::kInteger) refuse("its indices must be integers");
  if (indices.is_constant()) {
    for (const int64_t index : indices.compacted().integers()) {
      if (index >= (may_be_negative ? -rows : 0) && index < rows) continue;
      refuse("the index {} is outside the {} rows of {:?}", index, rows, table);
    }
    return;
  }
  Graph& graph = emit.network().graph;
  graph.set_label(table);
  gather(broadcast(constant(graph, 0), {rows}),
         may_be_negative ? indices.data() : past_end_if_negative(indices.data(), rows));
  graph.set_label(module_of(table));
}

Tensor gathered(const Call& call, size_t input, int axis, const Tensor& indices) {
  check_along(call, input, axis, indices);
  return taken(call.emit(), call.input(input), axis, indices);
}

Tensor gathered_elements(Emitter& emit, const Tensor& x, int axis, const Tensor& indices) {
  const Value places = emit.value(indices, x.order());
  return Tensor::stored_as(gather_elements(emit.value(x), places, x.position_of(axis)), x.order(), x.element());
}

std::vector<Operator> gather_operators() {
  return {
      {.type = "Gather", .lower = gather_along, .folded = {1}},
      {.type = "GatherElements", .lower = gather_each, .folded = {1}},
      {.type = "GatherND", .lower = gather_rows, .folded = {1}},
      {.type = "ScatterElements", .lower = scatter_each, .folded = {1}},
      {.type = "ScatterND", .lower = scatter_rows, .folded = {1}},
      {"OneHot", one_hot, {1, 2}},
  };
}

}  // namespace traind::onnx
