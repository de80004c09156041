#include "tests/engine/gpu/checks.h"

namespace traind::gpu {
namespace {

class LaunchMaker {
 public:
  explicit LaunchMaker(uint64_t seed) : random_{seed} {}

  Program make() && {
    constexpr int64_t kMostPositions = 60'000;
    const int64_t fewest_positions = one_in(2) ? 1 : 20'000;  // Enough for a reduction in two stages.
    do {
      kernel_.domain = {};
      for (int64_t axes = random_.below(4); axes > 0; --axes) kernel_.domain.push_back(pick({1, 2, 3, 8, 37, 600}));
      kernel_.domain.push_back(pick({1, 3, 6, 8, 12, 16, 64, 104, 520, 20'000}));
    } while (kernel_.domain.count() < fewest_positions || kernel_.domain.count() > kMostPositions);

    // Values stay small and positive, so that sums neither cancel nor leave fp16's range.
    const int sine = emit({.op = ScalarOp::kSin, .arguments = {emit({.op = ScalarOp::kIndex})}});
    const int wave = emit({.op = ScalarOp::kMultiply, .arguments = {sine, sine}});
    int value = wave;
    for (int64_t inputs = 1 + random_.below(3); inputs > 0; --inputs) {
      const DType dtype = pick({DType::kF32, DType::kF32, DType::kBF16, DType::kF16, DType::kU8, DType::kI32});
      launch_.inputs.push_back(scattered(one_in(2) ? kernel_.domain : thinned(), dtype));
      int loaded = emit({.op = ScalarOp::kLoad, .input = static_cast<int>(launch_.inputs.size()) - 1});
      if (dtype == DType::kI32) loaded = emit({.op = ScalarOp::kFromInteger, .arguments = {loaded}});
      value =
          emit({.op = pick({ScalarOp::kAdd, ScalarOp::kMultiply, ScalarOp::kMaximum}), .arguments = {value, loaded}});
    }
    // Never constant: the reference's variance of a constant is a rounding error, which no relative bound can match.
    value = emit({.op = ScalarOp::kAdd, .arguments = {value, wave}});
    const bool reduces = !one_in(3);
    if (!reduces || one_in(2)) add_store(value);
    if (reduces) add_reductions(value);

    launch_.attributes = kernel_;
    program_.launches.push_back(launch_);
    return program_;
  }

 private:
  template <typename T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[random_.below(std::ssize(options))];
  }
  bool one_in(int64_t chances) { return random_.below(chances) == 0; }
  DType float_type() { return pick({DType::kF32, DType::kF32, DType::kBF16, DType::kF16}); }

  int emit(const Instruction& instruction) {
    kernel_.instructions.push_back(instruction);
    return static_cast<int>(kernel_.instructions.size()) - 1;
  }

  Shape thinned() {
    Shape shape = kernel_.domain;
    for (int axis = 0; axis < shape.rank(); ++axis) shape[axis] = one_in(2) ? 1 : shape[axis];
    return shape;
  }

  // In a buffer that ends with its last element.
  View place(const Layout& layout, DType dtype) {
    int64_t last = layout.offset;
    for (int axis = 0; axis < layout.shape.rank(); ++axis) last += (layout.shape[axis] - 1) * layout.strides[axis];
    return {program_.add_buffer({BufferKind::kTemporary, (last + 1) * size_of(dtype)}), dtype, layout};
  }

  // Dense, or a slice that may be transposed.
  View scattered(const Shape& shape, DType dtype) {
    Layout layout = Layout::dense(shape);
    if (one_in(2)) return place(layout, dtype);
    layout.offset = pick({0, 1, 2, 4, 8});
    const bool transposed = one_in(3);
    int64_t stride = 1;
    for (int i = 0; i < shape.rank(); ++i) {
      const int axis = transposed ? i : shape.rank() - 1 - i;
      layout.strides[axis] = stride;
      stride = stride * shape[axis] + pick({0, 0, 1, 4, 8});
    }
    return place(layout, dtype);
  }

  void add_store(int value) {
    const View& first = launch_.inputs[0];
    const bool in_place = first.layout.shape == kernel_.domain && is_float(first.dtype);
    kernel_.stores.push_back({value, 0});
    launch_.outputs.push_back(in_place ? first : scattered(kernel_.domain, float_type()));
  }

  void add_reductions(int value) {
    const Layout result = Layout::dense(pick({Shape{}, Shape{kernel_.domain.back()}, thinned(), thinned()}));
    for (int64_t count = 1 + random_.below(2); count > 0; --count) {
      const Reduction reduction = pick({Reduction::kSum, Reduction::kMax, Reduction::kMoments});
      kernel_.stores.push_back({value, static_cast<int>(launch_.outputs.size()), reduction});
      launch_.outputs.push_back(place(result, reduction == Reduction::kSum ? DType::kF32 : float_type()));
      if (reduction == Reduction::kMoments) launch_.outputs.push_back(place(result, DType::kF32));
    }
  }

  Random random_;
  Program program_;
  Launch launch_{.op = &kFused};
  FusedKernel kernel_;
};

}  // namespace

std::vector<Program> random_launches(uint64_t first_seed, int count) {
  std::vector<Program> programs(count);
  for (Program& program : programs) program = LaunchMaker(first_seed++).make();
  return programs;
}

}  // namespace traind::gpu
