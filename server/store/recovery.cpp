#include "server/store/recovery.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "server/account.h"
#include "server/job_state.h"
#include "server/log.h"
#include "server/store/class_scores.h"
#include "server/store/upgrade.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

void recover_job(Store& store, Checkpoints& checkpoints, JobRecord record) {
  v1::Job& job = record.job;
  checkpoints.adopt(job);
  checkpoints.prune(job.id(), job.spec());
  record.pausing ? set_paused(job) : set_stopped(job, v1::JOB_STATE_QUEUED, "");
  store.end_attempt(job, {Ending::kInterrupted, "the daemon died"});
  log_info("job {}: left running by the last daemon, and now {} at step {}", job.id(), state_name(job.state()),
           job.step());
}

bool has_damaged_database(const StateFolder& folder) {
  try {
    return !Store(folder.database(), [&] { return folder.release_reserve(); }).is_sound();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDataLoss) throw;
    return true;
  }
}

void set_database_aside(const fs::path& database) {
  for (const char* suffix : {"-wal", "-shm", "-journal", ""}) {
    const std::string file = database.string() + suffix;
    if (fs::exists(file)) fs::rename(file, database.string() + ".damaged" + suffix);
  }
  log_warning("the damaged database was renamed to {}.damaged", database.string());
}

struct FoundJob {
  v1::Job job;
  std::vector<internal::StagedCheckpoint> checkpoints;
};

// Checksums are left for when a checkpoint is used.
FoundJob read_job(const StateFolder& folder, const std::string& id) {
  FoundJob found;
  v1::Job& job = found.job;
  job.set_id(id);
  for (const fs::path& path : entries_of(folder.checkpoints(id))) {
    if (!path.filename().string().starts_with("step-")) continue;
    try {
      const internal::Manifest manifest = read_manifest(path);
      found.checkpoints.push_back(as_staged(path, manifest));
      if (!job.has_create_time()) *job.mutable_create_time() = manifest.create_time();
      *job.mutable_spec() = manifest.spec();
      job.set_owner(manifest.owner().empty() ? kAdminName : manifest.owner());
      job.set_step(manifest.cursor().step());
      job.set_total_steps(manifest.total_steps());
      job.set_skipped_samples(manifest.cursor().skipped_files_size());
      if (manifest.has_validation()) *job.mutable_validation() = without_class_scores(manifest.validation());
      job.set_state(manifest.finished() ? v1::JOB_STATE_SUCCEEDED : v1::JOB_STATE_PAUSED);
      job.set_reason(manifest.finished() ? ""
                                         : "it was unfinished when the index was rebuilt; trainctl resume goes on");
      if (manifest.finished()) *job.mutable_end_time() = manifest.create_time();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDataLoss) throw;
      log_warning("{} is left out: {}", path.string(), error.what());
    }
  }
  upgrade_stored_job(job);
  job.add_warnings(
      fmt::format("it was rebuilt from its checkpoints, so the history up to step {} is lost", job.step()));
  return found;
}

}  // namespace

std::vector<std::string> unindexed_ids(const StateFolder& folder, const Store& store) {
  const std::vector<std::string> known = store.all_ids();
  std::vector<std::string> ids;
  for (const fs::path& entry : entries_of(folder.jobs())) {
    const std::string id = entry.filename();
    if (!std::ranges::binary_search(known, id) && !entries_of(folder.checkpoints(id)).empty()) ids.push_back(id);
  }
  return ids;
}

void recover(const StateFolder& folder, Store& store, Checkpoints& checkpoints) {
  for (const std::string& id : store.deleted_ids()) finish_deletion(folder, store, id);
  for (const v1::JobState state : {v1::JOB_STATE_QUEUED, v1::JOB_STATE_RUNNING}) {
    for (const std::string& id : store.ids_in_state(state)) {
      JobRecord record = *store.find(id);
      if (state == v1::JOB_STATE_RUNNING || record.pausing) recover_job(store, checkpoints, std::move(record));
    }
  }
  discard_folder(folder.staging());
  for (const fs::path& links : entries_of(folder.sources())) {
    const std::optional<JobRecord> record = store.find(links.filename());
    // A submission that was cut short may have left its model.
    const fs::path model = folder.model(links.filename());
    if (!record && entries_of(model.parent_path()) == std::vector{model}) discard_folder(model.parent_path());
    // Without a row, a job that has a folder may yet get one from a back-up or a rebuilt index.
    if (record ? is_final(record->job) : !fs::exists(model.parent_path())) discard_folder(links);
  }
  if (const size_t count = unindexed_ids(folder, store).size(); count > 0) {
    log_warning("the database lacks {} of the jobs in {}; traind --rebuild-index adds them", count,
                folder.jobs().string());
  }
}

int rebuild_index(const StateFolder& folder, const std::string& gpu_model) {
  if (has_damaged_database(folder)) set_database_aside(folder.database());
  Store store(folder.database(), [&] { return folder.release_reserve(); });
  Checkpoints checkpoints(folder, store);
  std::vector<v1::Job> jobs;
  for (const std::string& id : unindexed_ids(folder, store)) {
    if (FoundJob found = read_job(folder, id); !found.checkpoints.empty()) jobs.push_back(std::move(found.job));
  }
  std::ranges::sort(jobs, [](const v1::Job& a, const v1::Job& b) { return a.create_time() < b.create_time(); });
  for (v1::Job& job : jobs) {
    job.set_gpu_model(gpu_model);
    store.insert({.job = job});
  }
  // A job may have lost its checkpoints' rows to a kill during an earlier rebuild.
  for (const std::string& id : store.all_ids()) {
    if (!store.find(id) || !store.checkpoints(id).empty()) continue;
    const FoundJob found = read_job(folder, id);
    for (const auto& staged : std::views::reverse(found.checkpoints)) checkpoints.publish(id, staged);
  }
  return static_cast<int>(jobs.size());
}

void finish_deletion(const StateFolder& folder, Store& store, const std::string& id) {
  try {
    fs::remove_all(folder.sources() / id);
    if (fs::remove_all(folder.jobs() / id) > 0) sync_folder(folder.jobs());
    store.purge(id);
  } catch (const std::exception& error) {
    log_warning("job {}: the rest of its deletion is left for the next start: {}", id, error.what());
  }
}

}  // namespace traind
