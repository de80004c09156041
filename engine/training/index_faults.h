#pragma once

// A gather clamps an index that is out of range. These nodes tell the host whose it was, so that it can fail the job.

#include <optional>
#include <span>

#include "engine/passes/program.h"
#include "engine/training/steps.h"

namespace traind {

// A graph has these only if index_faults() finds something to check in it.
namespace ports {
// Output of evaluation and prediction, f32[samples, 1]: from 1, the number of a check that the sample fails; else 0.
constexpr const char* kFailedCheck = "failed_check";
// Input of training, f32[samples, kSampleNumbers]: see write_sample_numbers().
constexpr const char* kSampleNumbers = "sample_numbers";
// Output of training, f32[ranks, kFaultNumbers], which is the same on every rank: see find_fault().
constexpr const char* kIndexFaults = "index_faults";
}  // namespace ports

inline constexpr int64_t kSampleNumbers = 3;
inline constexpr int64_t kFaultNumbers = 1 + kSampleNumbers;

bool has_port(const Program& program, std::string_view name);

// Adds ports::kFailedCheck, if the nodes so far need checks.
void output_failed_checks(Graph& graph, const StepConfig& config);

// [1, kFaultNumbers]: the check and the numbers of the first sample that fails one, or zeros. Declares
// ports::kSampleNumbers. Unset if the nodes so far need no checks.
Value first_fault(Graph& graph, int64_t samples);
// `earlier` if that is a fault, else `later`.
Value earlier_fault(Value earlier, Value later);
// A tensor whose mean over the ranks is ports::kIndexFaults.
Value spread_over_ranks(Value fault, int ranks);

struct IndexFault {
  int64_t check = 0;
  // In its data set.
  int64_t sample = 0;
};

// Fills ports::kSampleNumbers for the samples at these indices of their data set.
void write_sample_numbers(std::span<const int64_t> indices, int rank, std::span<float> numbers);
// The lowest rank's fault in ports::kIndexFaults, if there is any.
std::optional<IndexFault> find_fault(std::span<const float> faults);

// Says what is wrong with a sample that failed this check, as in: an index outside the 10 rows of "table.weight".
std::string describe_check(const StepConfig& config, Mode mode, int64_t check);

// Fails the job, naming the sample.
[[noreturn]] void fail_for_index(const StepConfig& config, Mode mode, const Dataset& dataset, const IndexFault& fault);

}  // namespace traind
