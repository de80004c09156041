// The operators that choose and join parts of tensors. Their indices are constants.

#include <numeric>

#include "base/error.h"
#include "engine/tensor/arithmetic.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

int axis_of(const Call& call) { return call.input(0).axis(call.integer("axis", 0)); }

Integers sequence(int64_t count, int64_t first = 0, int64_t step = 1) {
  Integers all(constant_count({count}));
  for (int64_t index = 0; index < count; ++index) all[index] = first + index * step;
  return all;
}

Tensors slice(const Call& call) {
  Tensor x = call.input(0);
  const Integers starts = call.input(1).integers();
  const Integers ends = call.input(2).integers();
  const Integers axes = call.has(3) ? call.input(3).integers() : sequence(std::ssize(starts));
  const Integers steps = call.has(4) ? call.input(4).integers() : Integers(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size() ||
      std::ranges::count(steps, 0) > 0) {
    refuse("it needs as many starts, ends, axes and steps, and no step of 0");
  }
  for (size_t index = 0; index < starts.size(); ++index) {
    const int axis = x.axis(axes[index]);
    const int64_t extent = x.shape()[axis];
    const int64_t step = steps[index];
    const int64_t back = step < 0 ? 1 : 0;
    const auto bound = [&](int64_t at) { return std::clamp(at < 0 ? at + extent : at, -back, extent - back); };
    const int64_t first = std::max<int64_t>(bound(starts[index]), 0);
    const int64_t span = step > 0 ? bound(ends[index]) - first : first - bound(ends[index]);
    const int64_t count = extent == 0 ? 0 : ceil_div(std::max<int64_t>(span, 0), std::abs(step));
    x = step == 1 ? call.emit().slice(x, axis, first, count) : call.emit().take(x, axis, sequence(count, first, step));
  }
  return {x};
}

// Parts of `length`, and a shorter last one.
Integers even_lengths(int64_t extent, int64_t length) {
  if (length < 1) refuse("its parts must not be empty");
  Integers lengths(constant_count({extent / length}), length);
  if (extent % length != 0) lengths.push_back(extent % length);
  return lengths;
}

Tensors split(const Call& call) {
  const int64_t extent = call.input(0).shape()[axis_of(call)];
  Integers lengths = call.list("split", 1);
  if (lengths.empty()) lengths = even_lengths(extent, ceil_div(extent, std::ssize(call.operation().outputs)));
  Tensors parts;
  for (int64_t begin = 0; const int64_t length : lengths) {
    parts.push_back(call.emit().slice(call.input(0), axis_of(call), begin, length));
    begin += length;
  }
  return parts;
}

Tensor taken(Emitter& emit, const Tensor& x, int axis, const Tensor& indices) {
  Integers wanted = indices.integers();
  for (int64_t& index : wanted) index += index < 0 ? x.shape()[axis] : 0;
  Shape shape;
  for (int other = 0; other < x.rank(); ++other) {
    for (const int64_t extent : other == axis ? indices.shape() : Shape{x.shape()[other]}) shape.push_back(extent);
  }
  return emit.take(x, axis, wanted).reshaped(shape);
}

// A sequence has no value of its own: each part is cut where it is asked for.
Tensors sequence_part(const Call& call) {
  const std::optional<Call> whole = call.source(0, "SplitToSequence");
  if (!whole) refuse("it is supported only on the result of SplitToSequence");
  const Tensor& x = whole->input(0);
  const int axis = axis_of(*whole);
  if (!whole->has(1) && whole->integer("keepdims", 1) == 0) return {taken(call.emit(), x, axis, call.input(1))};
  const Tensor given = whole->input(1, 1);
  const Integers lengths = given.rank() == 0 ? even_lengths(x.shape()[axis], given.integers()[0]) : given.integers();
  const int64_t part = taken(call.emit(), Tensor::list(sequence(std::ssize(lengths))), 0, call.input(1)).at(0);
  return {call.emit().slice(x, axis, std::reduce(lengths.begin(), lengths.begin() + part), lengths[part])};
}

// The last axis of `indices` runs over the first axes of `x`. With those as one, this gives the row that each names.
struct IndexedRows {
  IndexedRows(const Tensor& x, const Tensor& indices) : depth(indices.shape()[indices.axis(-1)]) {
    if (depth < 1 || depth > x.rank()) refuse("its indices must name 1 to {} axes", x.rank());
    matrix = {count_between(x.shape(), 0, depth), count_between(x.shape(), depth, x.rank())};
    for (int axis = 0; const int64_t index : indices.integers()) {
      const int64_t extent = x.shape()[axis];
      if (index < -extent || index >= extent) refuse("axis {} has no element {}", axis, index);
      if (axis == 0) rows.push_back(0);
      rows.back() = rows.back() * extent + (index + extent) % extent;
      axis = (axis + 1) % depth;
    }
  }

  int64_t depth;
  Shape matrix;
  Integers rows;
};

Tensors gather_rows(const Call& call) {
  const Tensor& x = call.input(0);
  if (call.integer("batch_dims", 0) != 0) refuse("batch_dims is not supported");
  const IndexedRows indexed(x, call.input(1));
  const Shape& places = call.input(1).shape();
  Shape shape(std::span(places.begin(), places.end() - 1));
  for (int axis = indexed.depth; axis < x.rank(); ++axis) shape.push_back(x.shape()[axis]);
  return {call.emit().take(x.reshaped(indexed.matrix), 0, indexed.rows).reshaped(shape)};
}

// Each row comes from the data, or from the updates that follow it.
Tensors scatter(const Call& call) {
  const Tensor& x = call.input(0);
  if (call.text("reduction", "none") != "none") refuse("a reduction is not supported");
  const IndexedRows indexed(x, call.input(1));
  Integers sources = sequence(indexed.matrix[0]);
  for (int64_t update = indexed.matrix[0]; const int64_t row : indexed.rows) sources[row] = update++;
  const Tensor updates = call.input(2).reshaped({std::ssize(indexed.rows), indexed.matrix[1]});
  const Tensor both = call.emit().concat({x.reshaped(indexed.matrix), updates}, 0);
  return {call.emit().take(both, 0, sources).reshaped(x.shape())};
}

// The element that stands in for one at `index`, which may lie outside.
int64_t source_of(const std::string& mode, int64_t index, int64_t extent) {
  if (mode == "edge") return std::clamp<int64_t>(index, 0, extent - 1);
  if (mode == "wrap") return (index % extent + extent) % extent;
  if (mode != "reflect") refuse("the mode {:?} is not supported", mode);
  const int64_t period = std::max<int64_t>(2 * extent - 2, 1);
  return std::min(std::abs(index) % period, period - std::abs(index) % period);
}

Tensors pad(const Call& call) {
  Tensor x = call.input(0);
  const Integers pads = call.input(1).integers();
  const Integers axes = call.has(3) ? call.input(3).integers() : sequence(x.rank());
  const std::string mode = call.text("mode", "constant");
  if (pads.size() != 2 * axes.size()) refuse("it needs two pads for each of {} axes", axes.size());
  for (size_t index = 0; index < axes.size(); ++index) {
    const int axis = x.axis(axes[index]);
    const int64_t before = pads[index];
    const int64_t after = pads[index + axes.size()];
    const int64_t extent = x.shape()[axis];
    if (before == 0 && after == 0) continue;
    if (std::max(std::abs(before), std::abs(after)) > INT32_MAX || before + extent + after < 0 || extent == 0) {
      refuse("pads of {} and {} do not fit axis {}", before, after, axis);
    }
    if (mode == "constant") {
      x = call.emit().pad(x, axis, before, after, call.input(2, 0).reshaped({}));
      continue;
    }
    Integers sources = sequence(before + extent + after, -before);
    for (int64_t& source : sources) source = source_of(mode, source, extent);
    x = call.emit().take(x, axis, sources);
  }
  return {x};
}

}  // namespace

std::vector<Operator> indexing_operators() {
  using C = const Call&;
  return {
      {"Concat", [](C c) { return Tensors{c.emit().concat(c.inputs(), axis_of(c))}; }},
      {"Slice", slice, {1, 2, 3, 4}},
      {"Split", split, {1}},
      {"SplitToSequence", [](C) { return Tensors{Tensor::list({})}; }, {1}},
      {"SequenceAt", sequence_part, {1}},
      {"Gather", [](C c) { return Tensors{taken(c.emit(), c.input(0), axis_of(c), c.input(1))}; }, {1}},
      {"GatherND", gather_rows, {1}},
      {"ScatterND", scatter, {1}},
      {"Pad", pad, {1, 2, 3}},
  };
}

}  // namespace traind::onnx
