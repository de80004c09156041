#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "engine/backends/reference/error_bounds.h"

namespace traind::reference {
namespace {

// For each position of the domain, the element of the view's Array that belongs to it.
std::vector<int64_t> elements_over(const Shape& domain, const View& view) {
  const Dims strides = Layout::dense(view.layout.shape).strides_over(domain);
  std::vector<int64_t> elements(domain.count());
  for (int64_t i = 0; i < std::ssize(elements); ++i) elements[i] = offset_of(i, domain, strides);
  return elements;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu_slope(double x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double gelu_slope(double x) { return normal_cdf(x) + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi); }

uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * kScrambleFirst;
  x = (x ^ x >> 15) * kScrambleSecond;
  return x ^ x >> 16;
}

double to_integer(double x) { return std::isnan(x) ? 0 : std::clamp(std::trunc(x), -0x1p31, 0x1p31 - 1); }
double wrapped(int64_t x) { return static_cast<int32_t>(x); }

double evaluate(const Instruction& instruction, const Arrays& registers, int64_t position) {
  const auto operand = [&](int index) { return registers[instruction.arguments[index]][position]; };
  const auto whole = [&](int index) { return static_cast<int64_t>(operand(index)); };
  switch (instruction.op) {
    case ScalarOp::kConstant: return instruction.constant;
    case ScalarOp::kIndex: return static_cast<double>(position);
    case ScalarOp::kExp: return std::exp(operand(0));
    case ScalarOp::kLog: return std::log(operand(0));
    case ScalarOp::kSqrt: return std::sqrt(operand(0));
    case ScalarOp::kSin: return std::sin(operand(0));
    case ScalarOp::kSigmoid: return sigmoid(operand(0));
    case ScalarOp::kSilu: return operand(0) * sigmoid(operand(0));
    case ScalarOp::kGelu: return operand(0) * normal_cdf(operand(0));
    case ScalarOp::kAdd: return operand(0) + operand(1);
    case ScalarOp::kSubtract: return operand(0) - operand(1);
    case ScalarOp::kMultiply: return operand(0) * operand(1);
    case ScalarOp::kDivide: return operand(0) / operand(1);
    case ScalarOp::kMaximum: return std::max(operand(0), operand(1));
    case ScalarOp::kIntegerGreater:
    case ScalarOp::kGreater: return operand(0) > operand(1) ? 1 : 0;
    case ScalarOp::kIntegerEqual:
    case ScalarOp::kEqual: return operand(0) == operand(1) ? 1 : 0;
    case ScalarOp::kSelect: return operand(0) != 0 ? operand(1) : operand(2);
    case ScalarOp::kSiluGradient: return silu_slope(operand(0)) * operand(1);
    case ScalarOp::kGeluGradient: return gelu_slope(operand(0)) * operand(1);
    case ScalarOp::kRandom: return random_uniform(operand(0), operand(1));
    case ScalarOp::kCos: return std::cos(operand(0));
    case ScalarOp::kFloor: return std::floor(operand(0));
    case ScalarOp::kToInteger: return to_integer(operand(0));
    case ScalarOp::kIntegerAdd: return wrapped(whole(0) + whole(1));
    case ScalarOp::kIntegerSubtract: return wrapped(whole(0) - whole(1));
    case ScalarOp::kIntegerMultiply: return wrapped(whole(0) * whole(1));
    case ScalarOp::kIntegerDivide: return whole(1) == 0 ? 0 : wrapped(whole(0) / whole(1));
    case ScalarOp::kFromInteger:
    case ScalarOp::kLoad:
    case ScalarOp::kCopy: break;
  }
  return operand(0);
}

void write(const Store& store, const Array& values, const std::vector<int64_t>& elements, Arrays& outputs) {
  Array& result = outputs[store.output];
  const double share = static_cast<double>(result.size()) / static_cast<double>(values.size());
  if (store.reduction == Reduction::kMax) std::ranges::fill(result, -std::numeric_limits<double>::infinity());
  for (size_t i = 0; i < values.size(); ++i) {
    double& element = result[elements[i]];
    switch (store.reduction) {
      case Reduction::kNone: element = values[i]; break;
      case Reduction::kSum: element += values[i]; break;
      case Reduction::kMax: element = std::max(element, values[i]); break;
      case Reduction::kMoments: element += values[i] * share; break;
    }
  }
  if (store.reduction != Reduction::kMoments) return;
  for (size_t i = 0; i < values.size(); ++i) {
    const double deviation = values[i] - result[elements[i]];
    outputs[store.output + 1][elements[i]] += deviation * deviation * share;
  }
}

Arrays registers_of(const Launch& launch, const Arrays& inputs) {
  const auto& kernel = launch.get<FusedKernel>();
  Arrays registers;
  for (const Instruction& instruction : kernel.instructions) {
    Array values(kernel.domain.count());
    if (instruction.op == ScalarOp::kLoad) {
      const std::vector<int64_t> elements = elements_over(kernel.domain, launch.inputs[instruction.input]);
      for (size_t i = 0; i < values.size(); ++i) values[i] = inputs[instruction.input][elements[i]];
    } else {
      for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = evaluate(instruction, registers, i);
    }
    registers.push_back(std::move(values));
  }
  return registers;
}

// What computing the instruction in fp32 adds to its result's error, given exact operands.
double own_error(const Instruction& instruction, const Arrays& registers, int64_t position, double result) {
  const auto size = [&](int index) { return std::abs(registers[instruction.arguments[index]][position]); };
  const auto error_beside = [&](double cancelling_term) {
    return kOperationError * (std::abs(result) + cancelling_term) + std::numeric_limits<float>::min();
  };
  switch (instruction.op) {
    case ScalarOp::kLoad:
    case ScalarOp::kConstant:
    case ScalarOp::kFromInteger:
    case ScalarOp::kIndex: return std::isinf(result) ? 0 : std::abs(result - static_cast<float>(result));
    case ScalarOp::kCopy:
    case ScalarOp::kMaximum:
    case ScalarOp::kGreater:
    case ScalarOp::kEqual:
    case ScalarOp::kSelect:
    case ScalarOp::kFloor:
    case ScalarOp::kToInteger:
    case ScalarOp::kIntegerAdd:
    case ScalarOp::kIntegerSubtract:
    case ScalarOp::kIntegerMultiply:
    case ScalarOp::kIntegerDivide:
    case ScalarOp::kIntegerGreater:
    case ScalarOp::kIntegerEqual:
    case ScalarOp::kRandom: return 0;
    case ScalarOp::kLog:
    case ScalarOp::kCos:
    case ScalarOp::kSin: return error_beside(1);
    // Its sigmoid may underflow where its result does not.
    case ScalarOp::kSilu: return error_beside(0) + size(0) * std::numeric_limits<float>::min();
    case ScalarOp::kGelu: return error_beside(size(0));
    case ScalarOp::kSiluGradient:
    case ScalarOp::kGeluGradient: return error_beside((1 + size(0)) * size(1));
    default: return error_beside(0);
  }
}

// What the operands' errors can do to the result, found by moving each by its error. Leaves `registers` as they were.
double inherited_error(const Instruction& instruction, Arrays& registers, const Arrays& errors, int64_t position) {
  if (instruction.op == ScalarOp::kEqual) {
    const int left = instruction.arguments[0];
    const int right = instruction.arguments[1];
    const double reach = errors[left][position] + errors[right][position];
    return reach > 0 && std::abs(registers[left][position] - registers[right][position]) <= reach ? 1 : 0;
  }
  double total = 0;
  for (const int argument : instruction.arguments) {
    const double error = errors[argument][position];
    if (error == 0) continue;
    const double result = evaluate(instruction, registers, position);
    double& operand = registers[argument][position];
    const double exact = operand;
    double change = 0;
    for (const double moved : {exact - error, exact + error}) {
      operand = moved;
      change = std::fmax(change, std::abs(evaluate(instruction, registers, position) - result));
    }
    operand = exact;
    total += change;
  }
  return total;
}

// Like write(), for the errors of the results.
void write_errors(const Store& store, const Array& values, Array errors, const std::vector<int64_t>& elements,
                  Arrays& outputs) {
  if (store.reduction == Reduction::kSum || store.reduction == Reduction::kMoments) {
    for (size_t i = 0; i < values.size(); ++i) errors[i] += kSumError * std::abs(values[i]);
  }
  write(store, errors, elements, outputs);
  if (store.reduction != Reduction::kMoments) return;

  Arrays moments(2, Array(outputs[store.output].size()));
  write({.source = store.source, .output = 0, .reduction = Reduction::kMoments}, values, elements, moments);
  const double share = static_cast<double>(moments[0].size()) / static_cast<double>(values.size());
  Array& variance_errors = outputs[store.output + 1];
  std::ranges::transform(moments[1], variance_errors.begin(), [](double variance) { return kSumError * variance; });
  for (size_t i = 0; i < values.size(); ++i) {
    const double deviation = std::abs(values[i] - moments[0][elements[i]]);
    const double error = errors[i] + outputs[store.output][elements[i]];
    variance_errors[elements[i]] += (2 * deviation + error) * error * share;
  }
}

}  // namespace

double random_uniform(double key, double counter) {
  const auto bits = [](double x) { return std::bit_cast<uint32_t>(static_cast<float>(x)); };
  return (scramble(scramble(bits(key) + 1) ^ bits(counter)) >> 8) * 0x1p-24;
}

void fused(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  const auto& kernel = launch.get<FusedKernel>();
  const Arrays registers = registers_of(launch, inputs);
  for (const Store& store : kernel.stores) {
    write(store, registers[store.source], elements_over(kernel.domain, launch.outputs[store.output]), outputs);
  }
}

Arrays fused_errors(const Launch& launch, const Arrays& inputs, const Arrays& input_errors) {
  const auto& kernel = launch.get<FusedKernel>();
  Arrays registers = registers_of(launch, inputs);
  const Arrays load_errors = input_errors.empty() ? Arrays() : registers_of(launch, input_errors);
  Arrays errors;  // By register.
  for (const Instruction& instruction : kernel.instructions) {
    const Array& results = registers[errors.size()];
    Array each(results.size());
    const bool is_exact = instruction.op == ScalarOp::kLoad && launch.inputs[instruction.input].dtype == DType::kI32;
    for (int64_t i = 0; i < std::ssize(each) && !is_exact; ++i) {
      each[i] = own_error(instruction, registers, i, results[i]) + inherited_error(instruction, registers, errors, i);
    }
    if (instruction.op == ScalarOp::kLoad && !load_errors.empty()) {
      std::ranges::transform(each, load_errors[errors.size()], each.begin(), std::plus{});
    }
    errors.push_back(std::move(each));
  }
  Arrays outputs = zeros_like(launch.outputs);
  for (const Store& store : kernel.stores) {
    write_errors(store, registers[store.source], errors[store.source],
                 elements_over(kernel.domain, launch.outputs[store.output]), outputs);
  }
  return outputs;
}

}  // namespace traind::reference
