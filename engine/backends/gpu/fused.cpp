// Writes the source of a fused launch. In it, x3 holds input 3, y2 output 2, r5 register 5 and a1 the accumulator of
// reduction 1; `v` counts through a vector and `b` through a batch of rows. Only the instructions and the pattern of
// the strides are compiled in: all extents, strides and constants are Sizes.

#include <fmt/core.h>

#include <bit>

#include "base/error.h"
#include "engine/backends/gpu/fused_mapping.h"
#include "engine/backends/gpu/recipe.h"
#include "engine/backends/gpu/sizes.h"
#include "engine/memory/placement.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr const char* kEachElement = "UNROLL for (int v = 0; v < kWidth; ++v)";

class Text {
 public:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text_ += fmt::format(format, std::forward<Args>(args)...) + '\n';
  }
  std::string take() { return std::exchange(text_, {}); }

 private:
  std::string text_;
};

std::string_view element_type(DType dtype) {
  if (dtype == DType::kF64) fail(ErrorCode::kUnimplemented, "a GPU has no kernels for f64");
  return dtype == DType::kF32 ? "float" : to_string(dtype);
}

std::string_view accumulator_type(Reduction reduction) {
  return reduction == Reduction::kSum ? "fused::Sum" : reduction == Reduction::kMax ? "fused::Max" : "fused::Moments";
}

int64_t accumulator_bytes(Reduction reduction) { return reduction == Reduction::kMoments ? 12 : 4; }

class Generator {
 public:
  Generator(const Launch& launch, const DeviceInfo& device)
      : launch_(launch), kernel_(launch.get<FusedKernel>()), mapping_(launch, device), lanes_(device.lanes) {
    for (const Store& store : kernel_.stores)
      (store.reduction == Reduction::kNone ? stores_ : reductions_).push_back(store);
    for (const Instruction& instruction : kernel_.instructions) {
      bool varies = std::ranges::any_of(instruction.arguments, [&](int argument) { return varies_[argument]; });
      if (instruction.op == ScalarOp::kLoad) varies = mapping_.rows.moves(instruction.input);
      if (instruction.op == ScalarOp::kIndex) varies = mapping_.rows.moves(mapping_.nest.index_operand());
      varies_.push_back(varies);
    }
  }

  Recipe run() && {
    recipe_.dispatches.push_back(main_kernel());
    if (mapping_.parts > 1) recipe_.dispatches.push_back(merging_kernel());
    return std::move(recipe_);
  }

 private:
  Dispatch main_kernel() {
    sizes_.radix("columns", mapping_.columns.extent());
    sizes_.index("rows", mapping_.rows.extent());
    sizes_.index("row_step", mapping_.row_step);
    text_.line("constexpr int kWidth = {}, kBatch = {};", mapping_.width, mapping_.batch);
    for (int input = 0; input < std::ssize(launch_.inputs); ++input) {
      add_view(Argument::kInput, input, fmt::format("in{}", input));
    }
    for (const Store& store : stores_) add_view(Argument::kOutput, store.output, fmt::format("out{}", store.output));
    mapping_.parts > 1 ? add_parts() : add_results();
    begin_kernel(mapping_.parts > 1 ? mapping_.resident_blocks : 0);
    place_thread();
    for (size_t i = 0; i < reductions_.size(); ++i) {
      text_.line("{0} a{1}[kWidth];\n{2} a{1}[v] = {0}::empty();", accumulator_type(reductions_[i].reduction), i,
                 kEachElement);
    }
    text_.line("if (column < sizes.columns.value && first_row < sizes.rows) {{");
    hoist();
    walk_rows();
    text_.line("}}");
    if (!reductions_.empty()) merge_block();
    return finish(mapping_.blocks());
  }

  Dispatch merging_kernel() {
    const int64_t results = mapping_.nest.result_count;
    const auto group = std::min<int64_t>(std::bit_ceil<uint64_t>(mapping_.parts), lanes_);
    sizes_.radix("group", group);
    sizes_.index("results", results);
    add_parts();
    add_results();
    begin_kernel();
    text_.line("const Index thread = Index{{blockIdx.x}} * {} + threadIdx.x, result = thread / sizes.group;",
               kFusedThreads);
    text_.line("const u32 count = result < sizes.results ? sizes.parts : 0;");
    for (size_t i = 0; i < reductions_.size(); ++i) {
      text_.line("const auto total{0} = fused::merge_parts<{1}>(parts{0}, result, count, sizes.group.value);", i,
                 kFusedThreads);
    }
    text_.line("if (thread % sizes.group != 0 || result >= sizes.results) return;");
    write_results();
    return finish(ceil_div(results * group, kFusedThreads));
  }

  // Without `resident_blocks`, the compiler chooses how many registers to use.
  void begin_kernel(int64_t resident_blocks = 0) {
    const std::string head = resident_blocks > 0
                                 ? fmt::format("RESIDENT_KERNEL({}, {})", kFusedThreads, resident_blocks)
                                 : fmt::format("KERNEL({})", kFusedThreads);
    text_.line("{}({}const Sizes sizes) {{", head, std::exchange(parameters_, {}));
  }

  Dispatch finish(int64_t blocks) {
    const Sizes sizes = std::exchange(sizes_, {});
    return {fmt::format("using Index = {};\n{}{}}}\n", mapping_.needs_64_bits ? "u64" : "u32", sizes.definition(),
                        text_.take()),
            {{static_cast<uint32_t>(blocks), 1, 1}, kFusedThreads},
            std::exchange(arguments_, {}),
            sizes.words()};
  }

  // No pointer is __restrict__, so a kernel is the same whether or not the plan lets it overwrite its inputs.
  void add_parameter(const Argument& argument, std::string_view type, std::string_view name) {
    parameters_ += fmt::format("{}{}* {}, ", argument.kind == Argument::kInput ? "const " : "", type, name);
    arguments_.push_back(argument);
  }

  void add_view(Argument::Kind kind, int index, std::string_view name) {
    const View& view = (kind == Argument::kInput ? launch_.inputs : launch_.outputs)[index];
    add_parameter({kind, index}, element_type(view.dtype), name);
  }

  void add_results() {
    for (size_t i = 0; i < reductions_.size(); ++i) {
      const auto [source, output, reduction] = reductions_[i];
      add_view(Argument::kOutput, output, fmt::format("value{}", i));
      if (reduction == Reduction::kMoments) add_view(Argument::kOutput, output + 1, fmt::format("variance{}", i));
    }
  }

  void add_parts() {
    sizes_.index("parts", mapping_.parts);
    int64_t offset = 0;
    for (size_t i = 0; i < reductions_.size(); ++i) {
      const Reduction reduction = reductions_[i].reduction;
      add_parameter({Argument::kWorkspace, 0, offset}, accumulator_type(reduction), fmt::format("parts{}", i));
      offset += round_up(mapping_.nest.result_count * mapping_.parts * accumulator_bytes(reduction), kAlignment);
    }
    recipe_.workspace_bytes = offset;
  }

  // Neighbouring threads get neighbouring vectors.
  void place_thread() {
    if (mapping_.kind == FusedMapping::kElementwise) {
      text_.line("const Index thread = Index{{blockIdx.x}} * {} + threadIdx.x;", kFusedThreads);
      text_.line("if (thread >= sizes.columns.value * sizes.row_step) return;");
      text_.line("const Index column = thread % sizes.columns, first_row = thread / sizes.columns;");
      return;
    }
    const bool down = mapping_.kind == FusedMapping::kColumnReduction;
    sizes_.radix("tiles", mapping_.blocks() / mapping_.parts);
    sizes_.radix("neighbours", down ? mapping_.block_columns : mapping_.block_rows);
    text_.line("const Index block = blockIdx.x, thread = threadIdx.x;");
    text_.line("const Index tile = block % sizes.tiles, part = block / sizes.tiles;");
    text_.line("const Index column = tile * {} + thread {} sizes.neighbours;",
               sizes_.index("block_columns", mapping_.block_columns), down ? '%' : '/');
    text_.line("const Index first_row = part * {} + thread {} sizes.neighbours;",
               sizes_.index("block_rows", mapping_.block_rows), down ? '/' : '%');
  }

  // Emits the loads and instructions that are the same in every row, ahead of the loop.
  void hoist() {
    for (int input = 0; input < mapping_.nest.input_count; ++input) {
      if (mapping_.rows.moves(input)) continue;
      text_.line("{} x{};", vector_type(input, launch_.inputs[input]), input);
      load(input);
    }
    for (int i = 0; i < std::ssize(varies_); ++i) {
      if (!varies_[i]) text_.line("float r{}[kWidth];", i);
    }
    text_.line("{} {{", kEachElement);
    for (int i = 0; i < std::ssize(varies_); ++i) {
      if (!varies_[i]) text_.line("r{}[v] = {};", i, expression(i));
    }
    text_.line("}}");
  }

  // A batch's loads all come first: a compiler cannot move them past stores that may alias them.
  void walk_rows() {
    constexpr const char* kEachRow =
        "UNROLL for (int b = 0; b < kBatch; ++b) if (const Index row = start + b * sizes.row_step; row < sizes.rows)";
    std::vector<int> streamed;
    for (int input = 0; input < mapping_.nest.input_count; ++input) {
      if (mapping_.rows.moves(input)) streamed.push_back(input);
    }
    if (!reductions_.empty()) text_.line("float seen = 0.0f;");
    text_.line("for (Index start = first_row; start < sizes.rows; start += kBatch * sizes.row_step) {{");
    for (const int input : streamed) text_.line("{} x{}[kBatch];", vector_type(input, launch_.inputs[input]), input);
    text_.line("{} {{", kEachRow);
    for (const int input : streamed) load(input);
    text_.line("}}\n{} {{", kEachRow);
    compute_row();
    text_.line("}}\n}}");
  }

  void compute_row() {
    const LoopNest& nest = mapping_.nest;
    for (const Store& store : stores_) {
      text_.line("{} y{};", vector_type(nest.output_operand(store.output), launch_.outputs[store.output]),
                 store.output);
    }
    if (!reductions_.empty()) text_.line("seen += 1.0f;\nconst float weight = 1.0f / seen;");
    text_.line("{} {{", kEachElement);
    for (int i = 0; i < std::ssize(varies_); ++i) {
      if (varies_[i]) text_.line("const float r{} = {};", i, expression(i));
    }
    for (const Store& store : stores_) text_.line("y{}.set(v, {});", store.output, value(store.source));
    for (size_t i = 0; i < reductions_.size(); ++i) {
      text_.line("a{}[v].add({}, seen, weight);", i, value(reductions_[i].source));
    }
    text_.line("}}");
    for (const Store& store : stores_) {
      text_.line("y{0}.store(out{0} + {1});", store.output, address(nest.output_operand(store.output)));
    }
  }

  void merge_block() {
    const bool down = mapping_.kind == FusedMapping::kColumnReduction;
    for (size_t i = 0; i < reductions_.size(); ++i) {
      text_.line("const auto total{0} = fused::merge_{1}<{2}>(a{0}, sizes.neighbours.value);", i,
                 down ? "down" : "across", kFusedThreads);
    }
    text_.line("const Index result = {};", down ? "tile * sizes.block_columns * kWidth + thread" : "column");
    text_.line("if (thread {} || result >= {}) return;",
               down ? ">= sizes.block_columns * kWidth" : "% sizes.neighbours != 0",
               sizes_.index("results", mapping_.nest.result_count));
    if (mapping_.parts == 1) return write_results();
    for (size_t i = 0; i < reductions_.size(); ++i) text_.line("parts{0}[result * sizes.parts + part] = total{0};", i);
  }

  void write_results() {
    for (size_t i = 0; i < reductions_.size(); ++i) {
      const auto [source, output, reduction] = reductions_[i];
      text_.line("value{0}[result] = from_float<{1}>(total{0}.value);", i, element_type(launch_.outputs[output].dtype));
      if (reduction != Reduction::kMoments) continue;
      text_.line("variance{0}[result] = from_float<{1}>(total{0}.variance());", i,
                 element_type(launch_.outputs[output + 1].dtype));
    }
  }

  void load(int input) { text_.line("{}.load(in{} + {});", loaded(input), input, address(input)); }

  std::string loaded(int input) const { return fmt::format("x{}{}", input, mapping_.rows.moves(input) ? "[b]" : ""); }
  std::string value(int index) const { return fmt::format("r{}{}", index, varies_[index] ? "" : "[v]"); }

  std::string vector_type(int operand, const View& view) const {
    const Access& access = mapping_.accesses[operand];
    return fmt::format("fused::Vector<{}, {}, {}>", element_type(view.dtype), access.count, access.pack);
  }

  std::string offset(int operand) {
    const std::string along_columns = offset_terms(mapping_.columns, "column", operand);
    return "Index{0}" + along_columns + offset_terms(mapping_.rows, "row", operand);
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
        terms += " * " + (stride == mapping_.width ? "kWidth" : sizes_.index(name("stride", first_alike), stride));
      }
      below *= extent;
    }
    return terms;
  }

  // The end of the arguments of Vector's load() and store().
  std::string address(int operand) {
    const auto [count, pack, step] = mapping_.accesses[operand];
    const std::string start = offset(operand);
    if (count == pack || step == pack) return fmt::format("({}), Index{{{}}}", start, pack);
    return fmt::format("({}), {}", start, sizes_.index(fmt::format("step{}", operand), step));
  }

  std::string expression(int index) {
    const Instruction& instruction = kernel_.instructions[index];
    const auto of = [&](int argument) { return value(instruction.arguments[argument]); };
    switch (instruction.op) {
      case ScalarOp::kLoad:
        return loaded(instruction.input) + (mapping_.accesses[instruction.input].count == 1 ? ".get(0)" : ".get(v)");
      case ScalarOp::kConstant:
        return sizes_.real(fmt::format("constant{}", index), static_cast<float>(instruction.constant));
      case ScalarOp::kIndex: return fmt::format("to_float({} + v)", offset(mapping_.nest.index_operand()));
      case ScalarOp::kExp: return fmt::format("expf({})", of(0));
      case ScalarOp::kLog: return fmt::format("logf({})", of(0));
      case ScalarOp::kSqrt: return fmt::format("sqrtf({})", of(0));
      case ScalarOp::kSin: return fmt::format("sinf({})", of(0));
      case ScalarOp::kSigmoid: return fmt::format("fused::sigmoid({})", of(0));
      case ScalarOp::kSilu: return fmt::format("{0} * fused::sigmoid({0})", of(0));
      case ScalarOp::kGelu: return fmt::format("{0} * fused::normal_cdf({0})", of(0));
      case ScalarOp::kAdd: return fmt::format("{} + {}", of(0), of(1));
      case ScalarOp::kSubtract: return fmt::format("{} - {}", of(0), of(1));
      case ScalarOp::kMultiply: return fmt::format("{} * {}", of(0), of(1));
      case ScalarOp::kDivide: return fmt::format("{} / {}", of(0), of(1));
      case ScalarOp::kMaximum: return fmt::format("maximum({}, {})", of(0), of(1));
      case ScalarOp::kGreater: return fmt::format("{} > {} ? 1.0f : 0.0f", of(0), of(1));
      case ScalarOp::kEqual: return fmt::format("{} == {} ? 1.0f : 0.0f", of(0), of(1));
      case ScalarOp::kSelect: return fmt::format("{} != 0.0f ? {} : {}", of(0), of(1), of(2));
      case ScalarOp::kSiluGradient: return fmt::format("fused::silu_slope({}) * {}", of(0), of(1));
      case ScalarOp::kGeluGradient: return fmt::format("fused::gelu_slope({}) * {}", of(0), of(1));
      case ScalarOp::kRandom: return fmt::format("fused::random_uniform({}, {})", of(0), of(1));
      case ScalarOp::kCopy: break;
    }
    return of(0);
  }

  const Launch& launch_;
  const FusedKernel& kernel_;
  FusedMapping mapping_;
  int lanes_;
  std::vector<Store> stores_;      // The stores without a reduction.
  std::vector<Store> reductions_;  // The stores with a reduction.
  std::vector<bool> varies_;       // By register: whether it depends on the row.

  Recipe recipe_;
  Text text_;  // This member and the next three belong to the kernel that is being written.
  Sizes sizes_;
  std::string parameters_;
  std::vector<Argument> arguments_;
};

}  // namespace

Recipe fused_recipe(const Launch& launch, const DeviceInfo& device) { return Generator(launch, device).run(); }

}  // namespace traind::gpu
