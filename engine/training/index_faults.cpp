#include "engine/training/index_faults.h"

#include <fmt/format.h>

#include <cmath>

#include "base/error.h"
#include "base/utf8.h"
#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/gather.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/training/forward.h"

namespace traind {
namespace {

// An index travels as two digits, which are small enough to come through a mean in fp32 unchanged.
constexpr int64_t kBase = 1 << 16;
constexpr int64_t kLargestExact = 1 << 24;

// Unset if the nodes so far need no checks.
Value failed_checks(Graph& graph, int64_t samples) {
  graph.set_label("indices");
  const Value failed = index_faults(graph, samples).failed;
  return failed ? reshape(failed, {samples, 1}) : failed;
}

}  // namespace

bool has_port(const Program& program, std::string_view name) {
  return std::ranges::any_of(program.buffers, [&](const Buffer& buffer) {
    return (buffer.kind == BufferKind::kInput || buffer.kind == BufferKind::kOutput) && buffer.name == name;
  });
}

void output_failed_checks(Graph& graph, const StepConfig& config) {
  if (const Value failed = failed_checks(graph, config.batch.batch_size())) output(ports::kFailedCheck, failed);
}

Value first_fault(Graph& graph, int64_t samples) {
  const Value failed = failed_checks(graph, samples);
  if (!failed) return {};
  const Value numbers = input(graph, ports::kSampleNumbers, {DType::kF32, {samples, kSampleNumbers}});
  // 1 for those of the samples that have the least of `keys`.
  const auto least_of = [](Value chosen, Value keys) {
    const Value merit = chosen * (static_cast<double>(kLargestExact) - keys);
    return chosen * equal(merit, max(merit, {1, 1}));
  };
  // One sample's fault may make a later check fail for all of them.
  const Value is_first = least_of(least_of(nonzero(failed), failed), reshape(iota(graph, samples), {samples, 1}));
  return sum(concat({failed, numbers}, 1) * is_first, {1, kFaultNumbers});
}

Value earlier_fault(Value earlier, Value later) { return select(max(earlier, {1, 1}), earlier, later); }

Value spread_over_ranks(Value fault, int ranks) {
  if (ranks == 1) return fault;
  const Value is_own = equal(reshape(iota(fault.graph(), ranks), {ranks, 1}), slice(fault, 1, kFaultNumbers - 1, 1));
  return is_own * fault * ranks;
}

void write_sample_numbers(std::span<const int64_t> indices, int rank, std::span<float> numbers) {
  for (auto next = numbers.begin(); const int64_t index : indices) {
    for (const int64_t number : {index / kBase, index % kBase, int64_t{rank}}) *next++ = static_cast<float>(number);
  }
}

std::optional<IndexFault> find_fault(std::span<const float> faults) {
  for (; !faults.empty(); faults = faults.subspan(kFaultNumbers)) {
    if (faults[0] > 0)
      return IndexFault{std::llround(faults[0]), std::llround(faults[1]) * kBase + std::llround(faults[2])};
  }
  return std::nullopt;
}

std::string describe_check(const StepConfig& config, Mode mode, int64_t check) {
  Graph graph;
  StateTable state;
  Network network = evaluation_network(graph, config, state);
  network.mode = mode;
  if (!network.sample_keys) network.sample_keys = iota(graph, config.batch.batch_size());
  if (config.task->has_own_loss()) {
    run_signature(network, config);
  } else {
    forward(network, config);
  }
  return index_faults(graph, config.batch.batch_size()).problems.at(check - 1);
}

void fail_for_index(const StepConfig& config, Mode mode, const Dataset& dataset, const IndexFault& fault) {
  fail(ErrorCode::kFailedPrecondition, "the {} sample {:?} has {}; correct or remove it, and submit the job again",
       mode == Mode::kTraining ? "training" : "validation", escaped_utf8(dataset.name(fault.sample)),
       describe_check(config, mode, fault.check));
}

}  // namespace traind
