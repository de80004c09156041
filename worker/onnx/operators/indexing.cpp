// The operators that cut and join tensors at places that are constant.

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

// A sequence has no value of its own: each part is cut where it is asked for.
Tensors sequence_part(const Call& call) {
  const std::optional<Call> whole = call.source(0, "SplitToSequence");
  if (!whole) refuse("it is supported only on the result of SplitToSequence");
  const Tensor& x = whole->input(0);
  const int axis = axis_of(*whole);
  if (!whole->has(1) && whole->integer("keepdims", 1) == 0) return {gathered(*whole, 0, axis, call.input(1))};
  const Tensor given = whole->input(1, 1);
  const Integers lengths = given.rank() == 0 ? even_lengths(x.shape()[axis], given.integers()[0]) : given.integers();
  const int64_t given_part = call.input(1).reshaped({}).integers()[0];
  const int64_t part = given_part < 0 ? given_part + std::ssize(lengths) : given_part;
  if (part < 0 || part >= std::ssize(lengths)) refuse("the sequence has no part {}", given_part);
  return {call.emit().slice(x, axis, std::reduce(lengths.begin(), lengths.begin() + part), lengths[part])};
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
      x = call.emit().pad(x, axis, before, after, call.input(2, 0).reshaped({}).as(x.element()));
      continue;
    }
    // A negative pad crops first.
    x = call.emit().pad(x, axis, std::min<int64_t>(before, 0), std::min<int64_t>(after, 0), Tensor::scalar(0));
    if (x.shape()[axis] == 0) refuse("pads of {} and {} leave nothing of axis {}", before, after, axis);
    Integers sources = sequence(before + extent + after, -std::max<int64_t>(before, 0));
    for (int64_t& source : sources) source = source_of(mode, source, x.shape()[axis]);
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
      {"Pad", pad, {1, 2, 3}},
  };
}

}  // namespace traind::onnx
