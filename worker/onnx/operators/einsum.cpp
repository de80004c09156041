// Einsum, as sums and matrix products from left to right.

#include <ranges>

#include "base/error.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

// The letters of the axes that "..." stands for. They end with the last one, as those axes broadcast.
constexpr std::string_view kUnnamed = "01234567";
static_assert(kUnnamed.size() == Dims::kMaxRank);

bool has(std::string_view letters, char letter) { return letters.find(letter) != std::string::npos; }

std::string only(std::string letters, const std::function<bool(char)>& is_kept) {
  std::erase_if(letters, std::not_fn(is_kept));
  return letters;
}

// A tensor, with a letter for each axis.
struct Term {
  Tensor tensor;
  std::string letters;

  Shape extents(std::string_view wanted) const {
    Shape shape;
    for (const char letter : wanted) shape.push_back(tensor.shape()[static_cast<int>(letters.find(letter))]);
    return shape;
  }

  Tensor arranged(std::string_view wanted) const {
    Dims axes;
    for (const char letter : wanted) axes.push_back(static_cast<int64_t>(letters.find(letter)));
    return tensor.transposed(axes);
  }
};

std::string spelled_out(std::string letters, int64_t unnamed) {
  if (const size_t dots = letters.find("..."); dots != std::string::npos && unnamed >= 0) {
    letters.replace(dots, 3, kUnnamed.substr(kUnnamed.size() - std::min<size_t>(unnamed, kUnnamed.size())));
  }
  return letters;
}

bool has_repeats(const std::string& letters) {
  return std::set(letters.begin(), letters.end()).size() < letters.size();
}

// Sums over the axes whose letters are not among `needed`.
Term summed(Emitter& emit, const Term& term, const std::string& needed) {
  const std::string kept = only(term.letters, [&](char letter) { return has(needed, letter); });
  if (kept == term.letters) return term;
  const Tensor& x = term.tensor;
  Shape shape = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis) shape[axis] = has(kept, term.letters[axis]) ? shape[axis] : 1;
  const Tensor total = Tensor::stored_as(sum(emit.value(x), permuted(shape, x.order())), x.order(), x.element());
  return {total.reshaped(term.extents(kept)), kept};
}

Term contracted(Emitter& emit, Term a, Term b, const std::string& needed) {
  a = summed(emit, a, needed + b.letters);
  b = summed(emit, b, needed + a.letters);
  const std::string shared = only(a.letters, [&](char letter) { return has(b.letters, letter); });
  const std::string batch = only(shared, [&](char letter) { return has(needed, letter); });
  const std::string depth = only(shared, [&](char letter) { return !has(needed, letter); });
  const std::string rows = only(a.letters, [&](char letter) { return !has(shared, letter); });
  const std::string columns = only(b.letters, [&](char letter) { return !has(shared, letter); });
  const auto matrices = [&](const Term& term, const std::string& first, const std::string& second) {
    Shape shape = term.extents(batch);
    shape.push_back(term.extents(first).count());
    shape.push_back(term.extents(second).count());
    return term.arranged(batch + first + second).reshaped(shape);
  };
  if (a.extents(depth) != b.extents(depth)) refuse("the axes {} differ in their extents", depth);
  const Tensor left = matrices(a, rows, depth);
  const Tensor right = matrices(b, depth, columns);
  const Tensor result = depth.empty() ? emit.multiply(left, right) : product(emit, left, right);
  const Shape shape = with_axes(result.shape(), result.rank() - 1, b.extents(columns));
  return {result.reshaped(with_axes(shape, result.rank() - 2, a.extents(rows))), batch + rows + columns};
}

}  // namespace

Tensors einstein_sum(const Call& call) {
  std::string equation = call.text("equation", "");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::vector<Term> terms;
  std::string all;
  const std::string operands = equation.substr(0, arrow) + ",";
  for (size_t begin = 0, end = 0; (end = operands.find(',', begin)) != std::string::npos; begin = end + 1) {
    const Tensor& x = call.input(terms.size());
    const std::string given = operands.substr(begin, end - begin);
    const std::string letters = spelled_out(given, x.rank() + 3 - std::ssize(given));
    if (std::ssize(letters) != x.rank()) refuse("{:?} does not name {} axes", given, x.rank());
    if (has_repeats(letters)) refuse("a diagonal, as in {:?}, is not supported", given);
    terms.push_back({x, letters});
    all += letters;
  }
  if (terms.size() != call.operation().inputs.size()) refuse("{:?} has too few operands", equation);

  // Without an arrow, the result has the letters that occur once, in their alphabetical order.
  std::string once =
      only(all, [&](char letter) { return !has(kUnnamed, letter) && std::ranges::count(all, letter) == 1; });
  std::ranges::sort(once);
  const std::string wanted =
      spelled_out(arrow == std::string::npos ? "..." + once : equation.substr(arrow + 2),
                  std::ranges::count_if(kUnnamed, [&](char letter) { return has(all, letter); }));
  if (has_repeats(wanted) || !std::ranges::all_of(wanted, [&](char letter) { return has(all, letter); })) {
    refuse("the result of {:?} must have letters of the operands, each once", equation);
  }
  Term result = terms[0];
  all.erase(0, result.letters.size());
  for (const Term& next : terms | std::views::drop(1)) {
    all.erase(0, next.letters.size());
    result = contracted(call.emit(), result, next, wanted + all);
  }
  return {summed(call.emit(), result, wanted).arranged(wanted)};
}

}  // namespace traind::onnx
