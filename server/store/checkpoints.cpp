#include "server/store/checkpoints.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "server/job_state.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Higher is better.
double score(const v1::Validation& validation, const std::string& metric) {
  if (metric == "loss") return -validation.loss();
  if (metric == "top5") return validation.top5();
  if (metric == "dice") return validation.dice();
  return validation.top1();
}

std::vector<int32_t> steps_of(const std::vector<v1::Checkpoint>& checkpoints) {
  std::vector<int32_t> steps(checkpoints.size());
  std::ranges::transform(checkpoints, steps.begin(), &v1::Checkpoint::step);
  return steps;
}

// The validated steps, best first. The earlier one wins a tie.
std::vector<int32_t> ranked_steps(std::vector<v1::Checkpoint> checkpoints, const v1::JobSpec& spec) {
  const auto merit = [&](const v1::Checkpoint& one) { return score(one.validation(), spec.validation().metric()); };
  std::erase_if(checkpoints,
                [&](const v1::Checkpoint& one) { return !one.has_validation() || std::isnan(merit(one)); });
  std::ranges::sort(checkpoints, {}, [&](const v1::Checkpoint& one) { return std::pair(-merit(one), one.step()); });
  return steps_of(checkpoints);
}

int32_t choose_step(const std::vector<v1::Checkpoint>& checkpoints, const v1::Job& job, const std::string& choice) {
  const std::optional<int64_t> step = parse_count(choice);
  if (!step && !choice.empty() && choice != "best" && choice != "latest") {
    refuse("{:?} names no checkpoint; give best, latest or a step", choice);
  }
  const std::vector<int32_t> steps = steps_of(checkpoints);
  if (steps.empty()) {
    fail(ErrorCode::kFailedPrecondition, "job {} has no checkpoint (its state is {})", job.id(),
         state_name(job.state()));
  }
  if (step) {
    if (std::ranges::binary_search(steps, *step)) return static_cast<int32_t>(*step);
    fail(ErrorCode::kNotFound, "job {} has no checkpoint at step {}; it has {}", job.id(), *step,
         fmt::join(steps, ", "));
  }
  const std::vector<int32_t> ranked = ranked_steps(checkpoints, job.spec());
  if (choice == "best" && ranked.empty()) {
    fail(ErrorCode::kFailedPrecondition, "no checkpoint of job {} was validated, so none is the best; ask for latest",
         job.id());
  }
  return choice == "latest" || ranked.empty() ? steps.back() : ranked.front();
}

}  // namespace

fs::path Checkpoints::path(const std::string& id, int32_t step) const {
  return folder_.checkpoints(id) / fmt::format("step-{:08}", step);
}

void Checkpoints::publish(const std::string& id, const internal::StagedCheckpoint& staged) {
  if (std::ranges::binary_search(steps_of(store_.checkpoints(id)), staged.step())) {
    return discard_folder(staged.folder());
  }
  const fs::path target = path(id, staged.step());
  fs::remove_all(target);  // A kill between the rename and the commit leaves one.
  fs::rename(staged.folder(), target);
  sync_folder(target.parent_path());

  v1::Checkpoint row;  // Without its path, so that a state directory can be moved.
  row.set_step(staged.step());
  row.set_bytes(staged.bytes());
  if (staged.has_validation()) *row.mutable_validation() = staged.validation();
  *row.mutable_create_time() = timestamp_now();
  store_.add_checkpoint(id, row);
}

void Checkpoints::prune(const std::string& id, const v1::JobSpec& spec) {
  const std::vector<v1::Checkpoint> all = store_.checkpoints(id);
  std::vector<int32_t> steps = steps_of(all);
  std::set<fs::path> kept;
  const auto keep = [&](auto first, const auto& last, int count) {
    for (; first != last && count > 0; ++first, --count) kept.insert(path(id, *first));
  };
  keep(steps.rbegin(), steps.rend(), std::max(spec.checkpoint().keep_last(), 1));
  const std::vector<int32_t> ranked = ranked_steps(all, spec);
  keep(ranked.begin(), ranked.end(), spec.checkpoint().keep_best());

  std::erase_if(steps, [&](int32_t step) { return kept.contains(path(id, step)); });
  if (!steps.empty()) {
    const std::lock_guard lock(removal_mutex_);
    store_.remove_checkpoints(id, steps);
  }
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_.checkpoints(id), absent)) {
    const bool ours = entry.path().filename().string().starts_with("step-");
    if (ours && !kept.contains(entry.path())) discard_folder(entry.path());
  }
}

std::vector<v1::Checkpoint> Checkpoints::list(const std::string& id) const {
  std::vector<v1::Checkpoint> checkpoints = store_.checkpoints(id);
  for (v1::Checkpoint& checkpoint : checkpoints) checkpoint.set_path(path(id, checkpoint.step()));
  return checkpoints;
}

File Checkpoints::open_weights(const v1::Job& job, const std::string& choice) const {
  const std::lock_guard lock(removal_mutex_);
  const int32_t step = choose_step(store_.checkpoints(job.id()), job, choice);
  return File::open(path(job.id(), step) / "model.safetensors", O_RDONLY);
}

}  // namespace traind
