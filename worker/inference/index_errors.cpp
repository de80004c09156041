#include "worker/inference/index_errors.h"

#include <fmt/format.h>

#include <cmath>

#include "base/error.h"
#include "base/utf8.h"
#include "engine/training/index_faults.h"

namespace traind {

IndexErrors::IndexErrors(const ProgramPlan& program, StepConfig config)
    : config_(std::move(config)),
      failed_checks_(has_port(program.program, ports::kFailedCheck) ? config_.batch.batch_size() : 0) {}

void IndexErrors::read(const Executor& executor) {
  if (!failed_checks_.empty()) executor.read(ports::kFailedCheck, std::as_writable_bytes(std::span(failed_checks_)));
}

bool IndexErrors::report(int64_t place, std::span<float> row, v1::Prediction& prediction) {
  if (failed_checks_.empty() || failed_checks_[place] == 0) return false;
  prediction.set_error(fmt::format(R"(the sample "{}" has {})", prediction.index(), problem_of(failed_checks_[place])));
  std::ranges::fill(row, NAN);
  return true;
}

void IndexErrors::refuse_any() {
  for (const float check : failed_checks_) {
    if (check > 0) refuse("it has {}", problem_of(check));
  }
}

const std::string& IndexErrors::problem_of(float check) {
  const auto [problem, is_new] = problems_.try_emplace(std::llround(check));
  if (is_new) problem->second = valid_utf8(describe_check(config_, Mode::kEvaluation, problem->first));
  return problem->second;
}

}  // namespace traind
