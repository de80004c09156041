#include "server/store/checkpoints.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "proto/timestamp.h"
#include "proto/warnings.h"
#include "server/job_state.h"
#include "server/log.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

std::vector<int32_t> steps_of(const std::vector<v1::Checkpoint>& checkpoints) {
  std::vector<int32_t> steps(checkpoints.size());
  std::ranges::transform(checkpoints, steps.begin(), &v1::Checkpoint::step);
  return steps;
}

int32_t choose_step(const std::vector<v1::Checkpoint>& checkpoints, const std::vector<int32_t>& ranked,
                    const v1::Job& job, const std::string& choice) {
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
  const fs::path target = path(id, staged.step());
  if (staged.folder() != target) {
    if (is_indexed(id, staged.step())) return discard_folder(staged.folder());
    fs::remove_all(target);  // A failure between the rename and the commit leaves one.
    fs::rename(staged.folder(), target);
  }
  sync_folder(target.parent_path());

  v1::Checkpoint row;  // Without its path, so that a state directory can be moved.
  row.set_step(staged.step());
  row.set_bytes(staged.bytes());
  if (staged.has_validation()) *row.mutable_validation() = staged.validation();
  const auto written = std::chrono::file_clock::to_sys(fs::last_write_time(target / kManifestFile));
  *row.mutable_create_time() = to_timestamp(written);
  store_.add_checkpoint(id, row, xxh3_of(target / kManifestFile));
}

void Checkpoints::adopt(const v1::Job& job) {
  const std::vector<int32_t> indexed = steps_of(store_.checkpoints(job.id()));
  for (const fs::path& parent : {folder_.checkpoints(job.id()), folder_.staging(job.id(), job.attempt())}) {
    for (const fs::path& found : entries_of(parent)) {
      if (found.filename().string().starts_with("damaged-")) continue;
      try {
        const internal::Manifest manifest = read_manifest(found);
        const int32_t step = manifest.cursor().step();
        if (step > job.step() || (!indexed.empty() && step <= indexed.back())) continue;
        verify_files(found, manifest, CheckpointPart::kWhole);
        for (const fs::path& file : entries_of(found)) File::open(file, O_RDONLY).sync();
        sync_folder(found);
        publish(job.id(), as_staged(found, manifest));
        log_info("job {}: adopted the checkpoint of step {}", job.id(), step);
      } catch (const std::exception& error) {
        log_info("job {}: {} is not adopted: {}", job.id(), found.string(), error.what());
      }
    }
  }
}

void Checkpoints::prune(const std::string& id, const v1::JobSpec& spec) {
  const std::vector<v1::Checkpoint> all = store_.checkpoints(id);
  std::vector<int32_t> steps = steps_of(all);
  std::set<fs::path> kept;
  const auto keep = [&](auto first, const auto& last, int count) {
    for (; first != last && count > 0; ++first, --count) kept.insert(path(id, *first));
  };
  keep(steps.rbegin(), steps.rend(), std::max(spec.checkpoint().keep_last(), 1));
  const std::vector<int32_t> ranked = store_.ranked_steps(id);
  keep(ranked.begin(), ranked.end(), spec.checkpoint().keep_best());

  std::erase_if(steps, [&](int32_t step) { return kept.contains(path(id, step)); });
  if (!steps.empty()) {
    const std::lock_guard lock(removal_mutex_);
    store_.remove_checkpoints(id, steps);
  }
  for (const fs::path& entry : entries_of(folder_.checkpoints(id))) {
    if (entry.filename().string().starts_with("step-") && !kept.contains(entry)) discard_folder(entry);
  }
}

std::vector<v1::Checkpoint> Checkpoints::list(const std::string& id) const {
  std::vector<v1::Checkpoint> checkpoints = store_.checkpoints(id);
  for (v1::Checkpoint& checkpoint : checkpoints) checkpoint.set_path(path(id, checkpoint.step()));
  return checkpoints;
}

bool Checkpoints::is_indexed(const std::string& id, int32_t step) const {
  return std::ranges::binary_search(steps_of(store_.checkpoints(id)), step);
}

void Checkpoints::set_aside(const std::string& id, int32_t step, const std::string& damage, const Warn& warn) {
  const fs::path from = path(id, step);
  const fs::path to = from.parent_path() / ("damaged-" + from.filename().string());
  {
    const std::lock_guard lock(removal_mutex_);
    if (!is_indexed(id, step)) return;
    discard_folder(to);
    std::error_code absent;
    fs::rename(from, to, absent);
    store_.remove_checkpoints(id, {step});
  }
  warn(as_message(fmt::format("{} {} was set aside, and is not used: {}", kDamageWarning, step, damage)));
}

bool Checkpoints::use(const std::string& id, int32_t step, CheckpointPart part, const Warn& warn, const Take& take) {
  const fs::path folder = path(id, step);
  try {
    const std::string recorded = store_.manifest_xxh3(id, step);
    if (!recorded.empty() && xxh3_of(folder / kManifestFile) != recorded) {
      fail(ErrorCode::kDataLoss, "{} does not match its checksum", kManifestFile);
    }
    verify_files(folder, read_manifest(folder), part);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDataLoss) throw;
    set_aside(id, step, error.what(), warn);
    return false;
  }
  const std::lock_guard lock(removal_mutex_);
  if (!is_indexed(id, step)) return false;
  take(folder);
  return true;
}

int32_t Checkpoints::use_choice(const v1::Job& job, const std::string& choice, CheckpointPart part, const Warn& warn,
                                const Take& take) {
  while (true) {
    const std::vector<v1::Checkpoint> all = store_.checkpoints(job.id());
    const int32_t step = choose_step(all, store_.ranked_steps(job.id()), job, choice);
    const auto warn_or_fail = [&](const std::string& warning) {
      warn(warning);
      if (all.size() == 1 || parse_count(choice)) fail(ErrorCode::kDataLoss, "job {}: {}", job.id(), warning);
    };
    if (use(job.id(), step, part, warn_or_fail, take)) return step;
  }
}

std::optional<v1::Checkpoint> Checkpoints::latest(const std::string& id, const Warn& warn) {
  for (std::vector<v1::Checkpoint> all = list(id); !all.empty(); all.pop_back()) {
    if (use(id, all.back().step(), CheckpointPart::kWhole, warn, [](const fs::path&) {})) return all.back();
  }
  return std::nullopt;
}

File Checkpoints::open_weights(const v1::Job& job, const std::string& choice, const Warn& warn) {
  File file;
  use_choice(job, choice, CheckpointPart::kWeights, warn,
             [&](const fs::path& folder) { file = File::open(folder / kWeightsFile, O_RDONLY); });
  return file;
}

int32_t Checkpoints::link(const v1::Job& job, const std::string& choice, CheckpointPart part, const fs::path& target,
                          const Warn& warn) {
  return use_choice(job, choice, part, warn, [&](const fs::path& folder) {
    fs::create_directory(target);
    for (const fs::path& file : entries_of(folder)) {
      const fs::path name = file.filename();
      if (is_in(part, name)) fs::create_hard_link(file, target / name);
    }
  });
}

internal::StagedCheckpoint as_staged(const fs::path& folder, const internal::Manifest& manifest) {
  internal::StagedCheckpoint staged;
  staged.set_folder(folder);
  staged.set_step(manifest.cursor().step());
  staged.set_bytes(static_cast<int64_t>(fs::file_size(folder / kManifestFile)));
  for (const internal::StoredFile& file : manifest.files()) staged.set_bytes(staged.bytes() + file.bytes());
  if (manifest.has_validation()) *staged.mutable_validation() = manifest.validation();
  return staged;
}

}  // namespace traind
