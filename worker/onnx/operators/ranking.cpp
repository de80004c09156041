// The operators that find the places of the largest or the smallest elements. No back end sorts, so they compare.

#include <cmath>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/integer.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

// Up to this many winners are found one after another, with a few passes over the elements for each.
constexpr int64_t kMostRounds = 32;
// More are found by comparing each element with all others, whose cost grows as the square of their number.
constexpr int64_t kMostSorted = 4096;

// The tensor as [rows, the axis], with the winners highest.
struct Candidates {
  Candidates(const Call& call, int64_t default_axis, bool wants_largest)
      : x(call.input(0)), axis(x.axis(call.integer("axis", default_axis))), order(with_axis_last(x.order(), axis)) {
    const int64_t extent = x.shape()[axis];
    if (extent > kExactInFloat) refuse("its axis can have at most {} elements", kExactInFloat);
    const Value data = call.emit().value(x, order);
    // After a view, the peak and the comparison with it both see the elements as they are stored, in 16 bits or 32.
    rows = permute(reshape(data, {x.shape().count() / extent, extent}), {0, 1});
    if (!wants_largest) rows = -rows;
  }

  // `places` is [rows, count], of floats.
  Tensor as_indices(Value places) const {
    return Tensor::computed(places, with_extent(x.shape(), axis, places.shape()[1]), order, Element::kInteger);
  }

  const Tensor& x;
  int axis;
  Dims order;
  Value rows;
};

Value places_in(Value rows) { return iota(rows.graph(), rows.shape()[1]); }

// The place of each row's first 1, or of its last. A row without any, as one of NaN gives, still has a valid place.
Value place_of_one(Value flags, bool wants_last) {
  const auto last = static_cast<double>(flags.shape()[1] - 1);
  const Shape result = per_row(flags.shape());
  return wants_last ? max(flags * places_in(flags), result) : last - max(flags * (last - places_in(flags)), result);
}

Value is_peak(Value rows) { return equal(rows, max(rows, per_row(rows.shape()))); }

Tensors winner(const Call& call, bool wants_largest) {
  const Candidates candidates(call, 0, wants_largest);
  const bool wants_last = call.integer("select_last_index", 0) == 1;
  const Tensor places = candidates.as_indices(place_of_one(is_peak(candidates.rows), wants_last));
  return {call.integer("keepdims", 1) == 1 ? places : places.reshaped(with_axes(places.shape(), candidates.axis, {}))};
}

Value winners_in_rounds(Value rows, int64_t count) {
  const Value lowest = constant_like(rows, is_float(rows.dtype()) ? -INFINITY : INT32_MIN + 1.0);
  Values winners{place_of_one(is_peak(rows), false)};
  for (Value is_taken; std::ssize(winners) < count;) {
    const Value is_latest = equal(winners.back(), places_in(rows));
    is_taken = is_taken ? is_taken + is_latest : is_latest;
    winners.push_back(place_of_one(is_peak(select(is_taken, lowest, rows)) * (1.0 - is_taken), false));
  }
  return count == 1 ? winners[0] : concat(winners, 1);
}

// An element's rank is the number of those that are larger, or equal and earlier.
Value winners_by_rank(Value rows, int64_t count) {
  const int64_t outer = rows.shape()[0];
  const int64_t extent = rows.shape()[1];
  if (extent > kMostSorted) refuse("it can take at most {} of more than {} elements", kMostRounds, kMostSorted);
  const Value own = reshape(rows, {outer, extent, 1});
  const Value others = reshape(rows, {outer, 1, extent});
  const Value is_earlier = greater(reshape(places_in(rows), {extent, 1}), places_in(rows));
  const Value ranks = sum(greater(others, own) + equal(others, own) * is_earlier, own.shape());
  const Value wanted = reshape(iota(rows.graph(), count), {count, 1});
  const Value is_wanted = equal(reshape(ranks, others.shape()), wanted);
  return reshape(max(is_wanted * places_in(rows), {outer, count, 1}), {outer, count});
}

Tensors top_k(const Call& call) {
  const Candidates candidates(call, -1, call.integer("largest", 1) == 1);
  const int64_t extent = candidates.rows.shape()[1];
  const int64_t count = call.input(1).reshaped({}).integers()[0];
  if (count < 1 || count > extent) refuse("it cannot take {} of {} elements", count, extent);
  const bool takes_few = count <= kMostRounds && (count * kMostRounds <= extent || count == 1);
  const Tensor places =
      candidates.as_indices((takes_few ? winners_in_rounds : winners_by_rank)(candidates.rows, count));
  return {gathered_elements(call.emit(), candidates.x, candidates.axis, places), places};
}

}  // namespace

std::vector<Operator> ranking_operators() {
  using C = const Call&;
  return {
      {"ArgMax", [](C c) { return winner(c, true); }},
      {"ArgMin", [](C c) { return winner(c, false); }},
      {"TopK", top_k, {1}},
  };
}

}  // namespace traind::onnx
