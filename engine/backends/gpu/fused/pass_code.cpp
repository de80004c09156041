// In the source, x3 holds input 3, y2 output 2, r5 register 5 and a1 the accumulator of reduction 1; `v` counts through
// a vector. Only the instructions and the pattern of the strides are compiled in.

#include "engine/backends/gpu/fused/pass_code.h"

#include <fmt/format.h>

#include <cmath>

#include "base/error.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr const char* kEachElement = "UNROLL for (int v = 0; v < kWidth; ++v)";

std::string_view element_type(DType dtype) {
  if (dtype == DType::kF64) fail(ErrorCode::kUnimplemented, "a GPU has no kernels for f64");
  return dtype == DType::kF32 ? "float" : to_string(dtype);
}

std::string_view accumulator_type(Reduction reduction) {
  return reduction == Reduction::kSum ? "fused::Sum" : reduction == Reduction::kMax ? "fused::Max" : "fused::Moments";
}

class Writer {
 public:
  Writer(const Launch& pass, const PassShape& shape, const Held& held, Sizes& sizes, std::vector<Parameter>& parameters)
      : launch_(pass),
        kernel_(pass.get<FusedKernel>()),
        shape_(shape),
        held_(held),
        sizes_(sizes),
        parameters_(parameters),
        varies_(shape.varies),
        uses_(varies_.size()) {
    for (size_t i = 0; const auto& [op, arguments, input, constant] : kernel_.instructions) {
      for (const int argument : arguments) ++uses_[argument];
      const bool is_held = op == ScalarOp::kLoad && input == held.input;
      if (is_held || std::ranges::any_of(arguments, [&](int argument) { return varies_[argument]; })) varies_[i] = true;
      ++i;
    }
    for (const Store& store : kernel_.stores) {
      (store.reduction == Reduction::kNone ? stores_ : reductions_).push_back(store);
      ++uses_[store.source];
    }
  }

  std::string run() && {
    write_operands();
    line("struct Pass {{\nusing Position = Index;");
    line("static constexpr int kWidth = {}, kBatch = {};", shape_.width, shape_.batch);
    line("Operands at;\nSizes sizes;\nIndex column;");
    write_accumulators();
    write_enter();
    write_load();
    write_compute();
    line("}};");
    return std::move(text_);
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text_ += fmt::format(format, std::forward<Args>(args)...) + '\n';
  }

  // No pointer is __restrict__, so a kernel is the same whether or not the plan lets it overwrite its inputs.
  void write_operands() {
    line("struct Operands {{");
    for (int input = 0; input < std::ssize(launch_.inputs); ++input) {
      if (input == held_.input) continue;
      parameters_.push_back(
          {fmt::format("const {}*", element_type(launch_.inputs[input].dtype)), {Argument::kInput, input}});
      line("{} in{};", parameters_.back().type, input);
    }
    for (int output = 0; output < std::ssize(launch_.outputs); ++output) {
      if (output == held_.output) continue;
      parameters_.push_back({fmt::format("{}*", output_type(output)), {Argument::kOutput, output}});
      line("{} out{};", parameters_.back().type, output);
    }
    line("}};");
  }

  void write_accumulators() {
    line("float seen;");
    for (size_t i = 0; i < reductions_.size(); ++i)
      line("{} a{}[kWidth];", accumulator_type(reductions_[i].reduction), i);
    line("DEVICE void clear() {{\nseen = 0.0f;");
    for (size_t i = 0; i < reductions_.size(); ++i) {
      line("{} a{}[v] = {}::empty();", kEachElement, i, accumulator_type(reductions_[i].reduction));
    }
    line("}}\ntemplate <typename Visit>\nDEVICE void each_reduction(Visit visit) {{");
    for (size_t i = 0; const auto& [source, output, reduction] : reductions_) {
      const int variance = reduction == Reduction::kMoments ? output + 1 : output;
      line("visit(a{}, fused::Results<{}, {}>{{at.out{}, at.out{}}});", i++, output_type(output), output_type(variance),
           output, variance);
    }
    line("}}");
  }

  void write_enter() {
    for (int i = 0; i < std::ssize(varies_); ++i) {
      if (!varies_[i]) line("float r{}[kWidth];", i);
    }
    line("DEVICE void enter(Index entered) {{\ncolumn = entered;");
    for (int input = 0; input < shape_.nest.input_count; ++input) {
      if (is_streamed(input)) continue;
      line("{} x{};", vector_type(input, launch_.inputs[input]), input);
      load(input);
    }
    line("{} {{", kEachElement);
    write_instructions(/*varying=*/false);
    line("}}\n}}");
  }

  void write_load() {
    line("struct Row {{");
    for (int input = 0; input < shape_.nest.input_count; ++input) {
      if (input == held_.input) {
        line("{} held;", held_type(launch_.inputs[input]));
      } else if (is_streamed(input)) {
        line("{} x{};", streamed_type(input), input);
      }
    }
    line("}};\nDEVICE void load(Row& loaded, Index row) const {{");
    for (int input = 0; input < shape_.nest.input_count; ++input) {
      if (is_streamed(input) && input != held_.input) load(input);
    }
    line("}}");
  }

  void write_compute() {
    const LoopNest& nest = shape_.nest;
    line("DEVICE {} compute(const Row& loaded, Index row) {{",
         held_.output ? held_type(launch_.outputs[*held_.output]) : "void");
    for (const auto& [source, output, reduction] : stores_) {
      const View& view = launch_.outputs[output];
      line("{} y{};", output == held_.output ? held_type(view) : vector_type(nest.output_operand(output), view),
           output);
    }
    if (!reductions_.empty()) line("seen += 1.0f;\nconst float weight = reciprocal(seen);");
    line("{} {{", kEachElement);
    write_instructions(/*varying=*/true);
    for (const Store& store : stores_) line("y{}.set(v, {});", store.output, value(store.source));
    for (size_t i = 0; i < reductions_.size(); ++i)
      line("a{}[v].add({}, seen, weight);", i, value(reductions_[i].source));
    line("}}");
    for (const auto& [source, output, reduction] : stores_) {
      if (output != held_.output) line("y{0}.store(at.out{0} + {1});", output, address(nest.output_operand(output)));
    }
    if (held_.output) line("return y{};", *held_.output);
    line("}}");
  }

  // A compiler finds the sigmoid that a SiLU and its gradient share, but not a GELU's error function.
  void write_instructions(bool varying) {
    std::set<int> has_cdf;
    for (int i = 0; i < std::ssize(varies_); ++i) {
      if (varies_[i] != varying) continue;
      const auto& [op, arguments, input, constant] = kernel_.instructions[i];
      if ((op == ScalarOp::kGelu || op == ScalarOp::kGeluGradient) && has_cdf.insert(arguments[0]).second) {
        line("const float cdf{} = fused::normal_cdf({});", arguments[0], value(arguments[0]));
      }
      line("{}{} = {};", varying ? "const float " : "", value(i), expression(i));
    }
  }

  bool is_streamed(int input) const { return input == held_.input || shape_.rows.moves(input); }
  void load(int input) { line("{}.load(at.in{} + {});", loaded(input), input, address(input)); }

  std::string loaded(int input) const {
    return input == held_.input ? "loaded.held" : fmt::format("{}x{}", is_streamed(input) ? "loaded." : "", input);
  }
  std::string value(int index) const { return fmt::format("r{}{}", index, varies_[index] ? "" : "[v]"); }
  std::string_view output_type(int output) const { return element_type(launch_.outputs[output].dtype); }

  std::string vector_type(int operand, const View& view) const {
    const Access& access = shape_.accesses[operand];
    return fmt::format("fused::Vector<{}, {}, {}>", element_type(view.dtype), access.count, access.pack);
  }

  // A product's kernel has too few threads to hide a wait for a load.
  std::string streamed_type(int input) const {
    const View& view = launch_.inputs[input];
    const auto [count, pack, step] = shape_.accesses[input];
    if ((!held_.input && !held_.output) || size_of(view.dtype) != 2 || pack == 1) return vector_type(input, view);
    return fmt::format("fused::Pairs<{}, {}, {}>", element_type(view.dtype), count, pack);
  }

  static std::string held_type(const View& view) {
    return fmt::format("fused::Vector<{}, kWidth, kWidth>", element_type(view.dtype));
  }

  std::string offset(int operand) {
    const std::string along_columns = offset_terms(shape_.columns, "column", operand);
    return "Index{0}" + along_columns + offset_terms(shape_.rows, "row", operand);
  }

  // The operand's offset at position `index` of the axis, as terms that each start with a plus. Operands that move
  // alike get the same text, which the compiler computes once.
  std::string offset_terms(const Axis& axis, std::string_view index, int operand) {
    std::string terms;
    int64_t below = 1;
    for (size_t end = axis.loops.size(); end > 0;) {
      // Loops that are contiguous for this operand merge, and cost one division.
      const size_t last = --end;
      const std::vector<int64_t>& strides = axis.loops[last].strides;
      const int64_t stride = strides[operand];
      int64_t extent = axis.loops[last].extent;
      while (end > 0 && axis.loops[end - 1].strides[operand] == stride * extent) extent *= axis.loops[--end].extent;
      if (stride != 0) {
        const auto name = [&](std::string_view role, auto number) {
          return fmt::format("{}{}_{}{}", index, last, role, number);
        };
        terms += fmt::format(" + {}", index);
        if (below > 1) terms += " / " + sizes_.radix(name("below", ""), below);
        if (end > 0) terms += " % " + sizes_.radix(name("extent_from", end), extent);
        const auto first_alike = std::ranges::find(strides, stride) - strides.begin();
        terms += " * " + (stride == shape_.width ? "kWidth" : sizes_.index(name("stride", first_alike), stride));
      }
      below *= extent;
    }
    return terms;
  }

  // The end of the arguments of Vector's load() and store().
  std::string address(int operand) {
    const auto [count, pack, step] = shape_.accesses[operand];
    const std::string start = offset(operand);
    if (count == pack || step == pack) return fmt::format("({}), Index{{{}}}", start, pack);
    return fmt::format("({}), {}", start, sizes_.index(fmt::format("step{}", operand), step));
  }

  // Which argument of a sum or difference is a product that nothing else uses. The rule sees only the instructions, so
  // a pass gives the same bits in any shape.
  std::optional<int> contracted_term(const Instruction& instruction) const {
    if (instruction.op != ScalarOp::kAdd && instruction.op != ScalarOp::kSubtract) return std::nullopt;
    for (const int term : {0, 1}) {
      const int argument = instruction.arguments[term];
      if (kernel_.instructions[argument].op == ScalarOp::kMultiply && uses_[argument] == 1) return term;
    }
    return std::nullopt;
  }

  std::string multiply_add(const Instruction& sum, int term) const {
    const std::vector<int>& factors = kernel_.instructions[sum.arguments[term]].arguments;
    const auto sign = [&](int of) { return sum.op == ScalarOp::kSubtract && of == 1 ? "-" : ""; };
    return fmt::format("fmaf({}{}, {}, {}{})", sign(term), value(factors[0]), value(factors[1]), sign(1 - term),
                       value(sum.arguments[1 - term]));
  }

  std::string expression(int index) {
    const Instruction& instruction = kernel_.instructions[index];
    const auto of = [&](int argument) { return value(instruction.arguments[argument]); };
    const auto on_words = [&](char sign) {
      return fmt::format("from_bits(__float_as_uint({}) {} __float_as_uint({}))", of(0), sign, of(1));
    };
    const auto compare_integers = [&](std::string_view sign) {
      return fmt::format("fused::whole({}) {} fused::whole({}) ? 1.0f : 0.0f", of(0), sign, of(1));
    };
    if (const std::optional<int> term = contracted_term(instruction)) return multiply_add(instruction, *term);
    switch (instruction.op) {
      case ScalarOp::kLoad:
        return loaded(instruction.input) + (shape_.accesses[instruction.input].count == 1 ? ".get(0)" : ".get(v)");
      case ScalarOp::kConstant:
        return sizes_.real(fmt::format("constant{}", index), static_cast<float>(instruction.constant));
      case ScalarOp::kIndex: return fmt::format("to_float({} + v)", offset(shape_.nest.index_operand()));
      case ScalarOp::kExp: return fmt::format("expf({})", of(0));
      case ScalarOp::kLog: return fmt::format("logf({})", of(0));
      case ScalarOp::kSqrt: return fmt::format("sqrtf({})", of(0));
      case ScalarOp::kSin: return fmt::format("sinf({})", of(0));
      case ScalarOp::kSigmoid: return fmt::format("fused::sigmoid({})", of(0));
      case ScalarOp::kSilu: return fmt::format("fused::multiply({0}, fused::sigmoid({0}))", of(0));
      case ScalarOp::kGelu: return fmt::format("fused::multiply({}, cdf{})", of(0), instruction.arguments[0]);
      case ScalarOp::kAdd: return fmt::format("{} + {}", of(0), of(1));
      case ScalarOp::kSubtract: return fmt::format("{} - {}", of(0), of(1));
      case ScalarOp::kMultiply: return fmt::format("fused::multiply({}, {})", of(0), of(1));
      case ScalarOp::kDivide: return fmt::format("{} / {}", of(0), of(1));
      case ScalarOp::kMaximum: return fmt::format("maximum({}, {})", of(0), of(1));
      case ScalarOp::kGreater: return fmt::format("{} > {} ? 1.0f : 0.0f", of(0), of(1));
      case ScalarOp::kEqual: return fmt::format("{} == {} ? 1.0f : 0.0f", of(0), of(1));
      case ScalarOp::kSelect: return fmt::format("{} != 0.0f ? {} : {}", of(0), of(1), of(2));
      case ScalarOp::kSiluGradient: return fmt::format("fused::multiply(fused::silu_slope({}), {})", of(0), of(1));
      case ScalarOp::kGeluGradient:
        return fmt::format("fused::multiply(fused::gelu_slope({}, cdf{}), {})", of(0), instruction.arguments[0], of(1));
      case ScalarOp::kRandom: return fmt::format("fused::random_uniform({}, {})", of(0), of(1));
      case ScalarOp::kCos: return fmt::format("cosf({})", of(0));
      case ScalarOp::kFloor: return fmt::format("floorf({})", of(0));
      case ScalarOp::kToInteger: return fmt::format("fused::to_integer({})", of(0));
      case ScalarOp::kFromInteger: return fmt::format("to_float(fused::whole({}))", of(0));
      case ScalarOp::kIntegerAdd: return on_words('+');
      case ScalarOp::kIntegerSubtract: return on_words('-');
      case ScalarOp::kIntegerMultiply: return on_words('*');
      case ScalarOp::kIntegerDivide: return fmt::format("fused::divide_integers({}, {})", of(0), of(1));
      case ScalarOp::kIntegerGreater: return compare_integers(">");
      case ScalarOp::kIntegerEqual: return compare_integers("==");
      case ScalarOp::kCopy: break;
    }
    return of(0);
  }

  const Launch& launch_;
  const FusedKernel& kernel_;
  const PassShape& shape_;
  const Held& held_;
  Sizes& sizes_;
  std::vector<Parameter>& parameters_;
  std::vector<Store> stores_;      // The stores without a reduction.
  std::vector<Store> reductions_;  // The stores with a reduction.
  std::vector<bool> varies_;       // By register, as is the next: whether it is computed for each row.
  std::vector<int> uses_;
  std::string text_;
};

}  // namespace

PassCode::PassCode(const Launch& pass, const PassShape& shape, const Held& held)
    : needs_64_bits_(shape.needs_64_bits), width_(shape.width), results_(shape.nest.result_count) {
  sizes_.index("rows", shape.rows.extent());
  structs_ = Writer(pass, shape, held, sizes_, parameters_).run();
  for (const Store& store : pass.get<FusedKernel>().stores) {
    const int floats = store.reduction == Reduction::kNone ? 0 : store.reduction == Reduction::kMoments ? 3 : 1;
    widest_accumulator_ = std::max(widest_accumulator_, floats);
    all_accumulators_ += floats;
  }
}

// The parts merge in one or two levels. A thread of the merging block takes about 8 totals, or more if there are many.
int64_t PassCode::share(int64_t tiles, int64_t parts, int64_t rows) {
  const int64_t most_groups = std::max<int64_t>(kTickets / tiles - 1, 1);
  const auto even = static_cast<int64_t>(std::ceil(std::sqrt(static_cast<double>(parts))));
  const int64_t fan_in = std::max({8 * rows, even, ceil_div(parts, most_groups)});
  const int64_t groups = ceil_div(parts, fan_in);
  const int64_t slots = parts == 1 ? 0 : groups == 1 ? parts : parts + groups;
  sizes_.indices("sharing", {{"results", results_},
                             {"parts", parts},
                             {"fan_in", fan_in},
                             {"slots", slots},
                             {"tile_tickets", groups == 1 ? 1 : groups + 1}});
  return slots * results_ * all_accumulators_ * size_of(DType::kF32);
}

std::string PassCode::definition(std::string_view name) const {
  return fmt::format("namespace {} {{\nusing Index = {};\n{}{}}}\n", name, needs_64_bits_ ? "u64" : "u32",
                     sizes_.definition(), structs_);
}

std::string Signature::add(std::string_view type, const Argument& argument) {
  std::string name = fmt::format("p{}", arguments.size());
  declarations += fmt::format("{} {}, ", type, name);
  arguments.push_back(argument);
  return name;
}

std::string Signature::add(const PassCode& code, const Compound* compound, const Step* step) {
  std::vector<std::string> names;
  for (const auto& [type, argument] : code.parameters()) {
    names.push_back(add(type, compound == nullptr ? argument : compound->locate(*step, argument)));
  }
  return fmt::format("{{{}}}", fmt::join(names, ", "));
}

}  // namespace traind::gpu
