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
#include "server/store/upgrade.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

std::vector<int32_t> steps_of(const std::vector<v1::Checkpoint>& checkpoints) {
  std::vector<int32_t> steps(checkpoints.size());
  std::ranges::transform(checkpoints, steps.begin(), &v1::Checkpoint::step);
  return steps;
}

// A folder that stays within reach through path(), wherever it is moved meanwhile. So a file that is missing there is
// missing from the folder itself.
class PinnedFolder {
 public:
  explicit PinnedFolder(const fs::path& folder) {
    try {
      handle_ = File::open(folder, O_RDONLY | O_DIRECTORY);
    } catch (const Error& error) {
      throw OutOfReach(error.what());
    }
  }

  fs::path path() const { return fmt::format("/proc/self/fd/{}", handle_.descriptor()); }

 private:
  File handle_;
};

// The steps that would do for `choice`, the most fitting first.
std::vector<int32_t> candidates_for(const std::string& choice, const v1::Job& job, const Store& store) {
  const std::optional<int64_t> step = parse_count(choice);
  if (!step && !choice.empty() && choice != "best" && choice != "latest") {
    refuse("{:?} names no checkpoint; give best, latest or a step", choice);
  }
  const std::vector<int32_t> steps = steps_of(store.checkpoints(job.id()));
  if (steps.empty()) {
    fail(ErrorCode::kFailedPrecondition, "job {} has no checkpoint (its state is {})", job.id(),
         state_name(job.state()));
  }
  if (step) {
    if (std::ranges::binary_search(steps, *step)) return {static_cast<int32_t>(*step)};
    fail(ErrorCode::kNotFound, "job {} has no checkpoint at step {}; it has {}", job.id(), *step,
         fmt::join(steps, ", "));
  }
  std::vector<int32_t> candidates = choice == "latest" ? std::vector<int32_t>() : store.ranked_steps(job.id());
  if (choice != "best") {
    const std::set<int32_t> ranked(candidates.begin(), candidates.end());
    std::copy_if(steps.rbegin(), steps.rend(), std::back_inserter(candidates),
                 [&](int32_t one) { return !ranked.contains(one); });
  } else if (candidates.empty()) {
    fail(ErrorCode::kFailedPrecondition, "no checkpoint of job {} was validated, so none is the best; ask for latest",
         job.id());
  }
  return candidates;
}

}  // namespace

fs::path Checkpoints::path(const std::string& id, int32_t step) const {
  return folder_.checkpoints(id) / fmt::format("step-{:08}", step);
}

void Checkpoints::publish(const std::string& id, const internal::StagedCheckpoint& staged) {
  const bool is_in_place = staged.folder() == path(id, staged.step());
  if (!is_in_place && is_indexed(id, staged.step())) return discard_folder(staged.folder());
  const PinnedFolder parent(folder_.checkpoints(id));
  const fs::path target = parent.path() / path(id, staged.step()).filename();
  if (is_in_place) return index(id, staged, target);
  fs::remove_all(target);  // A kill between the rename and the commit leaves one.
  fs::rename(staged.folder(), target);
  try {
    index(id, staged, target);
  } catch (const std::exception&) {
    discard_folder(target);  // The job's history now goes back, and adopt() would skip those steps for good.
    throw;
  }
}

void Checkpoints::index(const std::string& id, const internal::StagedCheckpoint& staged, const fs::path& place) {
  sync_folder(place.parent_path());
  v1::Checkpoint row;  // Without its path, so that a state directory can be moved.
  row.set_step(staged.step());
  row.set_bytes(staged.bytes());
  if (staged.has_validation()) *row.mutable_validation() = staged.validation();
  const auto written = std::chrono::file_clock::to_sys(fs::last_write_time(place / kManifestFile));
  *row.mutable_create_time() = to_timestamp(written);
  // Only the worker can tell whether a stored job's earlier scores can be compared with this one.
  const bool is_best =
      has_redefined_score(row.validation()) && read_manifest(place).cursor().best().step() == row.step();
  store_.add_checkpoint(id, row, xxh3_of(place / kManifestFile), is_best);
}

void Checkpoints::adopt(const v1::Job& job) {
  const std::vector<int32_t> indexed = steps_of(store_.checkpoints(job.id()));
  std::set<fs::path> known;
  for (const int32_t step : indexed) known.insert(path(job.id(), step));
  for (const fs::path& parent : {folder_.checkpoints(job.id()), folder_.staging(job.id(), job.attempt())}) {
    for (const fs::path& found : entries_of(parent)) {
      if (found.filename().string().starts_with("damaged-") || known.contains(found)) continue;
      try {
        const internal::Manifest manifest = read_manifest(found);
        const int32_t step = manifest.cursor().step();
        const bool has_history = step <= job.step() || found == path(job.id(), step);
        if (!has_history || (!indexed.empty() && step <= indexed.back())) continue;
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

bool Checkpoints::has_latest_in_full(const std::string& id) const {
  const std::vector<v1::Checkpoint> all = list(id);
  if (all.empty()) return true;
  int64_t bytes = 0;
  for (const fs::path& file : entries_of(all.back().path())) {
    std::error_code unreadable;
    if (const uintmax_t size = fs::file_size(file, unreadable); !unreadable) bytes += static_cast<int64_t>(size);
  }
  return bytes >= all.back().bytes();
}

bool Checkpoints::is_indexed(const std::string& id, int32_t step) const {
  return std::ranges::binary_search(steps_of(store_.checkpoints(id)), step);
}

bool Checkpoints::set_aside(const std::string& id, int32_t step, const std::string& damage, const Warn& warn) {
  const fs::path from = path(id, step);
  const fs::path to = from.parent_path() / ("damaged-" + from.filename().string());
  {
    const std::lock_guard lock(removal_mutex_);
    if (!is_indexed(id, step)) return true;
    if (store_.checkpoints(id).size() == 1) return false;
    discard_folder(to);
    std::error_code has_gone;
    fs::rename(from, to, has_gone);
    if (has_gone) return false;
    store_.remove_checkpoints(id, {step});
  }
  warn(as_message(fmt::format("{} {} was set aside, and is not used: {}", kDamageWarning, step, damage)));
  return true;
}

bool Checkpoints::use(const std::string& id, int32_t step, CheckpointPart part, const Take& take) {
  try {
    const PinnedFolder folder(path(id, step));
    const std::string recorded = store_.manifest_xxh3(id, step);
    if (!recorded.empty() && xxh3_of(folder.path() / kManifestFile) != recorded) {
      fail(ErrorCode::kDataLoss, "{} does not match its checksum", kManifestFile);
    }
    verify_files(folder.path(), read_manifest(folder.path()), part);
    const std::lock_guard lock(removal_mutex_);
    if (!is_indexed(id, step)) return false;
    take(folder.path());
    return true;
  } catch (const Error&) {
    if (is_indexed(id, step)) throw;
    return false;
  }
}

int32_t Checkpoints::use_choice(const v1::Job& job, const std::string& choice, CheckpointPart part, const Warn& warn,
                                const Take& take) {
  while (true) {
    std::vector<std::pair<int32_t, std::string>> damaged;
    const std::vector<int32_t> candidates = candidates_for(choice, job, store_);
    for (const int32_t step : candidates) {
      try {
        if (!use(job.id(), step, part, take)) break;
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kDataLoss && damaged.empty()) throw;
        if (error.code() != ErrorCode::kDataLoss) refuse_damaged(job.id(), damaged[0].first, damaged[0].second);
        damaged.emplace_back(step, error.what());
        continue;
      }
      for (const auto& [other, damage] : damaged) set_aside(job.id(), other, damage, warn);
      return step;
    }
    if (damaged.size() == candidates.size()) refuse_damaged(job.id(), damaged[0].first, damaged[0].second);
  }
}

std::optional<v1::Checkpoint> Checkpoints::latest(const v1::Job& job, const Warn& warn) {
  const std::vector<v1::Checkpoint> all = list(job.id());
  if (all.empty()) return std::nullopt;
  const int32_t step = use_choice(job, "latest", CheckpointPart::kWhole, warn, [](const fs::path&) {});
  return *std::ranges::find(all, step, &v1::Checkpoint::step);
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
    // Without an inventory, the optimiser's file is what tells which samples the job had.
    const bool has_inventory = fs::exists(folder / "inventory.pb");
    for (const fs::path& file : entries_of(folder)) {
      const fs::path name = file.filename();
      if (is_in(part, name) || !has_inventory) fs::create_hard_link(file, target / name);
    }
  });
}

void refuse_damaged(const std::string& id, int32_t step, const std::string& damage) {
  fail(ErrorCode::kDataLoss,
       "the checkpoint of step {} of job {} is damaged, and no other can stand in for it: {}; restore it from a "
       "back-up, or submit the job again",
       step, id, damage);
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
