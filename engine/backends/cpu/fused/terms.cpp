#include "engine/backends/cpu/fused/terms.h"

#include <bit>

namespace traind::cpu {
namespace {

class Translator {
 public:
  explicit Translator(std::vector<Term>& terms) : terms_(terms) {}

  // `x` holds the terms of the instruction's arguments.
  int translate(const Instruction& instruction, const std::vector<int>& x) {
    switch (instruction.op) {
      using enum ScalarOp;
      case kLoad:
      case kConstant:
      case kIndex:
        return add({.code = Code::kLoad,
                    .leaf = instruction.op,
                    .input = instruction.input,
                    .constant = static_cast<float>(instruction.constant)});
      case kCopy: return x[0];
      case kSqrt: return add({Code::kSqrt, x});
      case kSigmoid: return add({Code::kSigmoid, x});
      case kAdd: return add({Code::kAdd, x});
      case kSubtract: return add({Code::kSubtract, x});
      case kMultiply: return add({Code::kMultiply, x});
      case kDivide: return add({Code::kDivide, x});
      case kMaximum: return add({Code::kMaximum, x});
      case kGreater: return add({Code::kGreater, x});
      case kEqual: return add({Code::kEqual, x});
      case kSelect: return select(x);
      // A kernel that has both of these takes the sigmoid once.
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
             other.leaf == term.leaf && other.input == term.input &&
             std::bit_cast<uint32_t>(other.constant) == std::bit_cast<uint32_t>(term.constant);
    });
    if (found != terms_.end()) return static_cast<int>(found - terms_.begin());
    terms_.push_back(std::move(term));
    return static_cast<int>(terms_.size()) - 1;
  }

  // Whether the term is `code` of something and zero.
  bool is_with_zero(int term, Code code) const {
    return terms_[term].code == code && terms_[terms_[term].arguments[1]].is_constant(0);
  }

  // ReLU's gradient is a gate, and its input opens that just as its output does.
  int select(const std::vector<int>& x) {
    if (!is_with_zero(x[0], Code::kGreater) || !terms_[x[2]].is_constant(0)) return add({Code::kSelect, x});
    const int control = terms_[x[0]].arguments[0];
    return add({Code::kGate, {is_with_zero(control, Code::kMaximum) ? terms_[control].arguments[0] : control, x[1]}});
  }

  std::vector<Term>& terms_;
};

}  // namespace

Terms::Terms(const FusedKernel& kernel) : stores(kernel.stores) {
  Translator translator(terms);
  std::vector<int> term_of;
  for (const Instruction& instruction : kernel.instructions) {
    std::vector<int> arguments = instruction.arguments;
    for (int& argument : arguments) argument = term_of[argument];
    term_of.push_back(translator.translate(instruction, arguments));
  }
  for (Store& store : stores) store.source = term_of[store.source];
}

int64_t Terms::most_for(const FusedKernel& kernel) {
  const auto count = [&](ScalarOp op) { return std::ranges::count(kernel.instructions, op, &Instruction::op); };
  return std::ssize(kernel.instructions) + count(ScalarOp::kSilu) + 2 * count(ScalarOp::kSiluGradient);
}

}  // namespace traind::cpu
