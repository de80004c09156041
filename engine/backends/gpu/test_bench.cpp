#include "engine/backends/gpu/test_bench.h"

#include <fmt/core.h>

#include <cmath>
#include <set>

#include "embedded/seed.h"
#include "engine/backends/gpu/layers/mma.h"
#include "engine/backends/gpu/sizes.h"
#include "engine/ops/attention.h"
#include "engine/tensor/arithmetic.h"
#include "engine/tensor/elements.h"

namespace traind::gpu {
namespace {

enum AttentionInput { kQueries, kKeys, kValues, kAttended, kLogSums, kOutputGradient };

bool is_attention(const Launch& launch) { return launch.op == &kAttention || launch.op == &kAttentionGradient; }

// Neighbouring axes merge where they can. Then only attention's operands have as many as four.
Layout in_four_axes(const Layout& layout) {
  Layout merged = Layout::dense({1, 1, 1, 1});
  for (int axis = layout.shape.rank() - 1, last = 3; axis >= 0; --axis) {
    if (layout.shape[axis] == 1) continue;
    if (merged.shape[last] > 1 && layout.strides[axis] != merged.shape[last] * merged.strides[last]) --last;
    if (last < 0) break;
    if (merged.shape[last] == 1) merged.strides[last] = layout.strides[axis];
    merged.shape[last] *= layout.shape[axis];
  }
  return merged;
}

// The inputs of a compound launch that a pass takes a root or a logarithm of, or divides by, such as variances.
std::set<int> inputs_to_keep_positive(const Compound& compound) {
  std::set<int> inputs;
  for (const Step& step : compound.steps) {
    if (step.launch.op != &kFused) continue;
    const std::vector<Instruction>& instructions = step.launch.get<FusedKernel>().instructions;
    std::vector<bool> matters(instructions.size());
    for (size_t index = instructions.size(); index-- > 0;) {
      const auto& [op, arguments, input, constant] = instructions[index];
      if (op == ScalarOp::kSqrt || op == ScalarOp::kLog || op == ScalarOp::kDivide) matters[arguments.back()] = true;
      if (!matters[index]) continue;
      for (const int argument : arguments) matters[argument] = true;
      if (op == ScalarOp::kLoad && step.inputs[input].kind == Argument::kInput) inputs.insert(step.inputs[input].index);
    }
  }
  return inputs;
}

// The type in which the launch's kernels round what they multiply.
DType precision_of(const Launch& launch) {
  const Step* const product = product_step(launch);
  return (product == nullptr ? launch : product->launch).outputs[0].dtype;
}

// Fills `to` with the view's elements from `first` on, counted densely. The view begins at `start`.
void download_elements(Transfers& transfers, const View& view, const std::byte* start, int64_t first,
                       std::span<std::byte> to) {
  const auto& [shape, strides, offset] = view.layout;
  const int64_t size = size_of(view.dtype);
  int outer_axes = shape.rank();
  int64_t run = 1;  // The elements that lie side by side.
  for (; outer_axes > 0; --outer_axes) {
    if (shape[outer_axes - 1] > 1 && strides[outer_axes - 1] != run) break;
    run *= shape[outer_axes - 1];
  }
  while (!to.empty()) {
    int64_t position = first % run;
    int64_t rest = first / run;
    for (int axis = outer_axes - 1; axis >= 0; rest /= shape[axis--]) position += rest % shape[axis] * strides[axis];
    const int64_t length = std::min(run - first % run, std::ssize(to) / size);
    transfers.download(start + position * size, to.first(length * size));
    to = to.subspan(length * size);
    first += length;
  }
}

double root_mean_square(const std::vector<float>& values) {
  double total = 0;
  for (const double value : values) total += value * value;
  return std::sqrt(total / static_cast<double>(values.size()));
}

// The allowed error, as a fraction of a value's magnitude plus the output's RMS. For 16 bits it is a few units in the
// last place. For fp32 it allows for millions of additions in another order.
double tolerance(DType precision) {
  if (precision == DType::kBF16) return 0x1p-5;
  return precision == DType::kF16 ? 0x1p-7 : 0x1p-11;
}

}  // namespace

Recipe seed_recipe(const View& view, int input, double low, double high, const DeviceInfo& device) {
  constexpr uint32_t kThreads = 256;
  const Layout layout = in_four_axes(view.layout);
  Sizes sizes;
  sizes.index("count", layout.shape.count());
  sizes.index("seed", input);
  sizes.real("low", static_cast<float>(low));
  sizes.real("high", static_cast<float>(high));
  for (int axis = 0; axis < 4; ++axis) {
    sizes.index(fmt::format("extent{}", axis), layout.shape[axis]);
    sizes.index(fmt::format("stride{}", axis), layout.strides[axis]);
  }
  const auto blocks = std::min<int64_t>(ceil_div(layout.shape.count(), kThreads), 8 * device.multiprocessors);
  const std::string_view type = view.dtype == DType::kF32 ? "float" : to_string(view.dtype);
  return {{{fmt::format("using Index = i64;\nusing T = {};\n{}{}", type, sizes.definition(), embedded::seed),
            {{static_cast<uint32_t>(blocks), 1, 1}, kThreads},
            {{Argument::kInput, input}},
            sizes.words()}}};
}

void TestBench::find_zero_state() {
  std::vector<std::byte> piece;
  for (size_t input = 0; input < launch_.inputs.size(); ++input) {
    const View& view = launch_.inputs[input];
    const Buffer& buffer = program_.buffers[view.buffer];
    if (buffer.kind != BufferKind::kState) continue;
    std::byte* const start = addresses_.inputs[input] - view.layout.offset * size_of(view.dtype);
    bool is_zero = true;
    for (int64_t done = 0; is_zero && done < buffer.bytes; done += std::ssize(piece)) {
      piece.resize(std::min<int64_t>(buffer.bytes - done, 256 << 10));
      tools_.transfers.download(start + done, piece);
      is_zero = std::ranges::count(piece, std::byte{0}) == std::ssize(piece);
    }
    if (is_zero) zero_state_[view.buffer] = start;
  }
}

void TestBench::restore_state() {
  try {
    for (const auto& [buffer, start] : zero_state_) tools_.driver.fill(start, 0, program_.buffers[buffer].bytes);
  } catch (const Error& error) {
    throw DeviceError(error.what());  // Even for a lack of memory, as trying again would train from wrong weights.
  }
}

void TestBench::seed(Scale scale) {
  if (compound_of(launch_) != nullptr) return seed_compound();
  const bool is_fp16 = launch_.outputs[0].dtype == DType::kF16;
  // This bound keeps the longest sums of products finite. Except in fp16, one large product is beyond fp16's range.
  const double largest = scale == kSmall ? 0.5 : is_fp16 || is_attention(launch_) ? 4 : 1024;
  for (int input = 0; input < std::ssize(launch_.inputs); ++input) {
    // Queries and keys of opposite signs make exp(score) underflow for all scores, as it can in a trained model.
    const bool opposes = scale == kLarge && is_attention(launch_) && input <= kKeys;
    if (opposes) {
      fill(input, 0, input == kQueries ? 3 * largest : -3 * largest);
    } else {
      fill(input, -largest, largest);
    }
  }
  if (launch_.op == &kAttentionGradient) attend();
}

void TestBench::seed_compound() {
  const std::set<int> positive = inputs_to_keep_positive(launch_.get<Compound>());
  for (int input = 0; input < std::ssize(launch_.inputs); ++input) {
    if (!is_float(launch_.inputs[input].dtype)) {
      fill(input, 0, 2);  // Such as a mask.
    } else {
      fill(input, positive.contains(input) ? 0.25 : -0.5, 0.5);
    }
  }
}

void TestBench::fill(int input, double low, double high) {
  const View& view = launch_.inputs[input];
  if (program_.buffers[view.buffer].kind == BufferKind::kState && !zero_state_.contains(view.buffer)) return;
  tools_.own_kernels.make(seed_recipe(view, input, low, high, tools_.driver.info()))->run(addresses_);
}

// Attention's gradient is finite only if it is given the forward pass's real results.
void TestBench::attend() {
  const auto split = [](const auto& all, int begin, int end) { return std::vector(&all[begin], &all[end]); };
  // The bias and the seeds, if there are any, follow dy.
  const auto forward_inputs = [](auto all) {
    all.erase(all.begin() + kAttended, all.begin() + kOutputGradient + 1);
    return all;
  };
  const Launch forward{&kAttention, launch_.attributes, forward_inputs(launch_.inputs),
                       split(launch_.inputs, kAttended, kLogSums + 1)};
  if (!std::ranges::all_of(forward.outputs, &Layout::is_dense, &View::layout)) return;
  tools_.own_kernels.make(forward)->run(
      {forward_inputs(addresses_.inputs), split(addresses_.inputs, kAttended, kLogSums + 1)});
}

bool TestBench::trust(Kernel& kernel) {
  find_zero_state();
  for (const Scale scale : {kLarge, kSmall}) {
    if (scale == kLarge && compound_of(launch_) != nullptr) continue;
    Results& results = expected_[scale] = results_of(kernel, scale);
    const auto tells = [](const std::vector<float>& values) { return std::isnormal(root_mean_square(values)); };
    if (!std::ranges::all_of(results, tells)) results.clear();
  }
  return !expected_[kSmall].empty();
}

std::optional<std::string> TestBench::find_difference(Kernel& kernel) {
  for (const Scale scale : {kLarge, kSmall}) {
    if (expected_[scale].empty()) continue;
    const Results results = results_of(kernel, scale);
    // Large scores pass their rounding errors through an exponential.
    const double share = tolerance(precision_of(launch_)) * (scale == kLarge && is_attention(launch_) ? 8 : 1);
    for (size_t output = 0; output < results.size(); ++output) {
      const double typical = root_mean_square(expected_[scale][output]);
      const auto agrees = [&](double found, double wanted) {
        return std::abs(found - wanted) <= share * (std::abs(wanted) + typical);
      };
      const auto [found, wanted] = std::ranges::mismatch(results[output], expected_[scale][output], agrees);
      if (found == results[output].end()) continue;
      return fmt::format("on {} inputs, output {} has {} in place of {}", scale == kLarge ? "large" : "small", output,
                         *found, *wanted);
    }
  }
  return std::nullopt;
}

double TestBench::seconds(Kernel& kernel, bool is_trusted) {
  constexpr int kRounds = 3;
  constexpr int kRunsPerRound = 2;
  const Work runs = [&] {
    for (int run = 0; run < kRunsPerRound; ++run) kernel.run(addresses_);
  };
  const Work round = is_trusted ? tools_.recorder.record(runs) : tools_.recorder.record_or_throw(runs);
  // All rounds are queued at once, so the later ones do not include the host's delays.
  std::array<std::unique_ptr<Event>, kRounds + 1> marks;
  for (auto& mark : marks) mark = tools_.driver.make_event();
  for (int mark = 0; mark <= kRounds; ++mark) {
    if (mark > 0) round();
    marks[mark]->record(Stream::kCompute);
  }
  for (const auto& mark : marks) mark->wait();
  double best = INFINITY;
  for (int mark = 0; mark < kRounds; ++mark) best = std::min(best, marks[mark + 1]->seconds_since(*marks[mark]));
  return best / kRunsPerRound;
}

TestBench::Results TestBench::results_of(Kernel& kernel, Scale scale) {
  constexpr uint8_t kNan = 0xff;  // Poisons the outputs, so that no kernel passes with an earlier kernel's results.
  Driver& driver = tools_.driver;
  for (int output = 0; output < std::ssize(launch_.outputs); ++output) {
    const View& view = launch_.outputs[output];
    if (view.layout.is_dense()) {
      driver.fill(addresses_.outputs[output], kNan, TensorType{view.dtype, view.layout.shape}.bytes());
    } else {
      tools_.own_kernels.make(seed_recipe(view, output, NAN, NAN, driver.info()))->run({.inputs = addresses_.outputs});
    }
  }
  if (workspace_bytes_ > 0) driver.fill(addresses_.workspace, kNan, workspace_bytes_);
  seed(scale);  // After the poison, as an epilogue may write over one of its inputs.
  const std::array marks{driver.make_event(), driver.make_event()};
  marks[0]->record(Stream::kCompute);
  kernel.run(addresses_);
  marks[1]->record(Stream::kCompute);
  for (const auto& mark : marks) mark->wait();
  rough_seconds_ = marks[1]->seconds_since(*marks[0]);
  Results results(launch_.outputs.size());
  for (int output = 0; output < std::ssize(results); ++output) results[output] = sample(output);
  return results;
}

// The pieces include the first and the last element, and all of a small output.
std::vector<float> TestBench::sample(int output) {
  constexpr int64_t kPieces = 32;
  constexpr int64_t kPieceElements = 8192;
  const View& view = launch_.outputs[output];
  const int64_t count = view.layout.shape.count();
  const int64_t size = size_of(view.dtype);
  const bool is_whole = count <= kPieces * kPieceElements;
  std::vector<std::byte> bytes((is_whole ? count : kPieceElements) * size);
  std::vector<float> values;
  for (int64_t piece = 0; piece < (is_whole ? 1 : kPieces); ++piece) {
    const int64_t first = (count - kPieceElements) * piece / (kPieces - 1);
    download_elements(tools_.transfers, view, addresses_.outputs[output], first, bytes);
    for (size_t at = 0; at < bytes.size(); at += size) values.push_back(load_element(view.dtype, &bytes[at]));
  }
  return values;
}

}  // namespace traind::gpu
