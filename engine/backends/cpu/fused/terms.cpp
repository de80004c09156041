#include "engine/backends/cpu/fused/terms.h"

#include <bit>
#include <ranges>

namespace traind::cpu {
namespace {

class Translator {
 public:
  Translator(std::vector<Term>& terms, const LoopNest& nest, const Tiling& tiling)
      : terms_(terms), nest_(nest), tiling_(tiling) {}

  // `x` holds the terms of the instruction's arguments.
  int translate(const Instruction& instruction, const std::vector<int>& x) {
    switch (instruction.op) {
      using enum ScalarOp;
      case kLoad: return leaf(kLoad, instruction.input);
      case kIndex: return leaf(kIndex, nest_.index_operand());
      case kConstant:
        return add({.code = Code::kLoad, .leaf = kConstant, .constant = static_cast<float>(instruction.constant)});
      case kCopy: return x[0];
      case kSqrt: return add({Code::kSqrt, x});
      case kSigmoid: return add({Code::kSigmoid, x});
      case kAdd: return add({Code::kAdd, x});
      case kSubtract: return add({Code::kSubtract, x});
      case kMultiply: return add({Code::kMultiply, x});
      case kDivide: return add({Code::kDivide, x});
      case kMaximum: return terms_[x[1]].is_constant(0) ? add({Code::kRelu, {x[0]}}) : add({Code::kMaximum, x});
      case kGreater: return add({Code::kGreater, x});
      case kEqual: return add({Code::kEqual, x});
      case kSelect: return select(x);
      // A kernel that has both SiLU and its gradient computes the sigmoid once.
      case kSilu: return add({Code::kMultiply, {add({Code::kSigmoid, x}), x[0]}});
      case kSiluGradient:
        return add({Code::kMultiply, {add({Code::kSiluSlope, {add({Code::kSigmoid, {x[0]}}), x[0]}}), x[1]}});
      default: return add({Code::kCall, x, vector_ops().map(instruction.op)});
    }
  }

 private:
  int add(Term term) {
    const auto found = std::ranges::find_if(terms_, [&](const Term& other) {
      return other.code == term.code && other.arguments == term.arguments && other.function == term.function &&
             other.leaf == term.leaf && other.operand == term.operand &&
             std::bit_cast<uint32_t>(other.constant) == std::bit_cast<uint32_t>(term.constant);
    });
    if (found != terms_.end()) return static_cast<int>(found - terms_.begin());
    for (const int argument : term.arguments) term.varies |= terms_[argument].varies;
    terms_.push_back(std::move(term));
    return static_cast<int>(terms_.size()) - 1;
  }

  int leaf(ScalarOp op, int operand) {
    return add({.code = Code::kLoad, .leaf = op, .operand = operand, .varies = tiling_.varies(operand)});
  }

  // ReLU's gradient becomes a kGate. It can test ReLU's input, which is positive exactly where the output is.
  int select(const std::vector<int>& x) {
    const Term& test = terms_[x[0]];
    if (test.code != Code::kGreater || !terms_[test.arguments[1]].is_constant(0) || !terms_[x[2]].is_constant(0)) {
      return add({Code::kSelect, x});
    }
    const Term& control = terms_[test.arguments[0]];
    return add({Code::kGate, {control.code == Code::kRelu ? control.arguments[0] : test.arguments[0], x[1]}});
  }

  std::vector<Term>& terms_;
  const LoopNest& nest_;
  const Tiling& tiling_;
};

void count_uses(Terms& kernel) {
  for (Term& term : kernel.terms) term.uses = 0;
  for (const Store& store : kernel.stores) ++kernel.terms[store.source].uses;
  for (const Term& term : kernel.terms | std::views::reverse) {
    for (const int argument : term.arguments) kernel.terms[argument].uses += term.uses > 0 ? 1 : 0;
  }
}

// What does not vary is computed once for a task, and so is never worth contracting.
bool is_private(const Term& term, Code code) { return term.code == code && term.uses == 1 && term.varies; }

void contract_multiply_add(Term& sum, const std::vector<Term>& terms) {
  for (int side = 0; side < 2 && sum.code == Code::kAdd; ++side) {
    const Term& product = terms[sum.arguments[side]];
    if (!is_private(product, Code::kMultiply)) continue;
    sum.code = Code::kMultiplyAdd;
    sum.arguments = {product.arguments[0], product.arguments[1], sum.arguments[1 - side]};
  }
}

// Subtracting again costs less than saving the difference.
void contract_norm(Term& sum, const std::vector<Term>& terms) {
  if (sum.code != Code::kMultiplyAdd) return;
  const Term& centred = terms[sum.arguments[0]];
  if (!is_difference_of_leaves(centred, terms) || terms[sum.arguments[2]].varies) return;
  sum.code = Code::kNormalize;
  sum.arguments = {centred.arguments[0], centred.arguments[1], sum.arguments[1], sum.arguments[2]};
}

void contract_silu(Term& term, const std::vector<Term>& terms) {
  if (term.code != Code::kMultiply && term.code != Code::kSiluSlope) return;
  const Term& gate = terms[term.arguments[0]];
  const Term& x = terms[term.arguments[1]];
  if (!is_private(gate, Code::kSigmoid) || gate.arguments[0] != term.arguments[1]) return;
  if (x.code != Code::kNormalize || x.uses != 2) return;
  term.code = term.code == Code::kMultiply ? Code::kNormalizedSilu : Code::kNormalizedSiluSlope;
  term.arguments = x.arguments;
}

}  // namespace

bool is_difference_of_leaves(const Term& term, const std::vector<Term>& terms) {
  return term.code == Code::kSubtract && term.varies &&
         std::ranges::all_of(term.arguments, [&](int argument) { return terms[argument].code == Code::kLoad; });
}

Terms::Terms(const FusedKernel& kernel, const LoopNest& nest, const Tiling& tiling) : stores(kernel.stores) {
  Translator translator(terms, nest, tiling);
  std::vector<int> term_of;
  for (const Instruction& instruction : kernel.instructions) {
    std::vector<int> arguments = instruction.arguments;
    for (int& argument : arguments) argument = term_of[argument];
    term_of.push_back(translator.translate(instruction, arguments));
  }
  for (Store& store : stores) store.source = term_of[store.source];
  for (const auto contract : {contract_multiply_add, contract_norm, contract_silu}) {
    count_uses(*this);
    for (Term& term : terms) contract(term, terms);
  }
  count_uses(*this);
}

int64_t Terms::most_for(const FusedKernel& kernel) {
  const auto count = [&](ScalarOp op) { return std::ranges::count(kernel.instructions, op, &Instruction::op); };
  return std::ssize(kernel.instructions) + count(ScalarOp::kSilu) + 2 * count(ScalarOp::kSiluGradient);
}

}  // namespace traind::cpu
