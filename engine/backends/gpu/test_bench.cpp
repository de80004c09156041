#include "engine/backends/gpu/test_bench.h"

#include <fmt/core.h>

#include "engine/backends/gpu/queued_program.h"
#include "engine/tensor/elements.h"
#include "engine/tensor/random.h"

namespace traind::gpu {
namespace {

// From the view's first element to its last.
int64_t spanned_elements(const Layout& layout) {
  int64_t last = 0;
  for (int axis = 0; axis < layout.shape.rank(); ++axis) last += (layout.shape[axis] - 1) * layout.strides[axis];
  return last + 1;
}

double root_mean_square(const std::vector<float>& values) {
  double total = 0;
  for (const double value : values) total += value * value;
  return std::sqrt(total / static_cast<double>(values.size()));
}

// As a share of a value plus the typical value. For 16 bits, a few units in the last place. For fp32, room for the
// order of millions of additions.
double tolerance(DType precision) {
  if (precision == DType::kBF16) return 0x1p-5;
  return precision == DType::kF16 ? 0x1p-7 : 0x1p-11;
}

}  // namespace

TestBench::TestBench(Driver& driver, Transfers& transfers, const Program& program, const Launch& launch,
                     const Addresses& addresses)
    : driver_(driver), transfers_(transfers), program_(program), launch_(launch), addresses_(addresses) {
  for (int input = 0; input < std::ssize(launch.inputs); ++input) {
    if (program.buffers[launch.inputs[input].buffer].kind != BufferKind::kState) seed(input);
  }
}

// One period is made on the host, and then doubled on the device.
void TestBench::seed(int input) {
  constexpr int64_t kPeriod = 65521;  // A prime, so that no mistaken stride finds the same values.
  constexpr double kLargest = 0.5;    // The longest sums of products stay within fp16.
  const View& view = launch_.inputs[input];
  const int64_t size = size_of(view.dtype);
  const int64_t bytes = spanned_elements(view.layout) * size;
  std::vector<std::byte> period(std::min(bytes, kPeriod * size));
  Random random{static_cast<uint64_t>(input)};
  for (size_t at = 0; at < period.size(); at += size) {
    store_element(view.dtype, random.uniform(-kLargest, kLargest), &period[at]);
  }
  std::byte* const start = addresses_.inputs[input];
  transfers_.upload(period, start);
  for (int64_t filled = std::ssize(period); filled < bytes; filled *= 2) {
    driver_.copy(Stream::kCompute, start, start + filled, std::min(filled, bytes - filled));
  }
}

bool TestBench::trust(Kernel& kernel) {
  expected_ = results_of(kernel);
  return std::ranges::all_of(expected_, [](const auto& values) { return std::isnormal(root_mean_square(values)); });
}

std::optional<std::string> TestBench::find_difference(Kernel& kernel) {
  const std::vector<std::vector<float>> results = results_of(kernel);
  const double share = tolerance(launch_.outputs[0].dtype);
  for (size_t output = 0; output < results.size(); ++output) {
    const double typical = root_mean_square(expected_[output]);
    const auto agrees = [&](double found, double wanted) {
      return std::abs(found - wanted) <= share * (std::abs(wanted) + typical);
    };
    const auto [found, wanted] = std::ranges::mismatch(results[output], expected_[output], agrees);
    if (found != results[output].end()) return fmt::format("output {} has {} in place of {}", output, *found, *wanted);
  }
  return std::nullopt;
}

double TestBench::seconds(Kernel& kernel, bool capture) {
  constexpr int kRounds = 3;
  constexpr int kRunsPerRound = 2;
  const Work round = record(driver_, capture, [&] {
    for (int run = 0; run < kRunsPerRound; ++run) kernel.run(addresses_);
  });
  // All rounds are queued at once, so the later ones do not include the host's delays.
  std::array<std::unique_ptr<Event>, kRounds + 1> marks;
  for (auto& mark : marks) mark = driver_.make_event();
  for (int mark = 0; mark <= kRounds; ++mark) {
    if (mark > 0) round();
    marks[mark]->record(Stream::kCompute);
  }
  for (const auto& mark : marks) mark->wait();
  double best = INFINITY;
  for (int mark = 0; mark < kRounds; ++mark) best = std::min(best, marks[mark + 1]->seconds_since(*marks[mark]));
  return best / kRunsPerRound;
}

std::vector<std::vector<float>> TestBench::results_of(Kernel& kernel) {
  constexpr uint8_t kNan = 0xff;  // So that no kernel passes on what the one before it left.
  for (size_t output = 0; output < launch_.outputs.size(); ++output) {
    const View& view = launch_.outputs[output];
    driver_.fill(addresses_.outputs[output], kNan, TensorType{view.dtype, view.layout.shape}.bytes());
  }
  if (launch_.workspace) driver_.fill(addresses_.workspace, kNan, program_.buffers[*launch_.workspace].bytes);
  kernel.run(addresses_);
  std::vector<std::vector<float>> results(launch_.outputs.size());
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
    transfers_.download(addresses_.outputs[output] + first * size, bytes);
    for (size_t at = 0; at < bytes.size(); at += size) values.push_back(load_element(view.dtype, &bytes[at]));
  }
  return values;
}

}  // namespace traind::gpu
