#include "server/service/queries.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <cmath>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "base/upload_uri.h"
#include "proto/uploads.h"
#include "server/launcher/query.h"
#include "server/launcher/restarts.h"
#include "server/log.h"
#include "server/service/evaluation_reply.h"
#include "server/service/metered_reservation.h"
#include "server/service/uploads.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int32_t kUsualMistakes = 20;
constexpr int32_t kMostMistakes = 1000;

// The device with the most free memory, among those of the job's own model if there are any.
v1::Device choose_device(const std::vector<v1::Device>& devices, const v1::Job& job) {
  return std::ranges::max(devices, {}, [&](const v1::Device& device) {
    return std::pair(device.gpu().model() == job.gpu_model(), device.capacity_bytes() - device.reserved_bytes());
  });
}

void check_options(const v1::PredictRequest& request, const v1::Job& job) {
  if (request.overlay() && !job.predicts_masks() && !job.predicts_boxes()) {
    refuse("an overlay draws masks or boxes, and job {} predicts none: its task is {}", job.id(), job.spec().task());
  }
  if (request.has_min_score() && !job.predicts_boxes()) {
    refuse("min_score chooses among boxes, and job {} predicts none: its task is {}", job.id(), job.spec().task());
  }
  if (std::isnan(request.min_score()) || request.min_score() < 0 || request.min_score() > 1) {
    refuse("min_score is {}, and must be from 0 to 1", request.min_score());
  }
  if (request.embeddings() && (job.predicts_masks() || job.predicts_boxes())) {
    refuse(
        "an embedding is one vector for a whole sample, and the head of job {} sees each place of it: its task is {}",
        job.id(), job.spec().task());
  }
  if (request.embeddings() && !request.average_with().empty()) {
    refuse("the embeddings of several jobs cannot be averaged; ask one job at a time for them");
  }
  if (!request.average_with().empty() && job.predicts_boxes()) {
    refuse("job {} is a detector, and boxes cannot be averaged; predict with one job at a time", job.id());
  }
}

// The workers compare the classes, which only they can read.
void check_alike(const v1::Job& first, const v1::Job& other) {
  const auto require_same = [&](std::string_view field, const auto& firsts, const auto& others) {
    if (firsts == others) return;
    refuse("jobs {0} and {1} cannot be averaged, as their {2} differ: {3} in {0} and {4} in {1}", first.id(),
           other.id(), field, firsts, others);
  };
  require_same("tasks", first.spec().task(), other.spec().task());
  require_same("numbers of classes or targets", first.spec().model().num_classes(), other.spec().model().num_classes());
  if (first.predicts_masks()) {
    require_same("numbers of channels", first.spec().model().in_channels(), other.spec().model().in_channels());
  }
}

}  // namespace

v1::Validation Queries::evaluate(const v1::EvaluateJobRequest& request, const Caller& caller,
                                 const Check& check_wanted) {
  v1::Job job = scheduler_.snapshot(request.id()).job;
  if (caller.name == kAdminName) job.set_owner(kAdminName);  // So that the path may be in anyone's upload.
  internal::DaemonMessage message;
  internal::EvaluateTask& task = *message.mutable_evaluate();
  give_data_roots(job, *task.mutable_query());
  task.set_mistakes(request.has_mistakes() ? request.mistakes() : kUsualMistakes);
  if (task.mistakes() < 0 || task.mistakes() > kMostMistakes) {
    refuse("mistakes is {}, and must be from 0 to {}", task.mistakes(), kMostMistakes);
  }
  task.set_thumbnails(request.thumbnails() || request.report());
  if (request.path().starts_with(kUploadScheme)) {
    task.set_path(request.path());
  } else if (is_bucket_uri(request.path())) {
    task.set_path(BucketUri::parse_plain(request.path()).text());
  } else if (!request.path().empty()) {
    const fs::path near = fs::path(request.working_folder()) / request.path();
    std::error_code absent;
    const fs::path found = near.is_absolute() ? fs::canonical(near, absent) : fs::path();
    task.set_path(planner_.holds(found) ? near : planner_.base_folder({}) / request.path());
  }
  const Workspace workspace(components_.folder);
  const int32_t step = link_weights(job, request.checkpoint(), workspace.path(), *task.mutable_query());
  v1::Validation result = run(job, message, *task.mutable_query(), "evaluated the job", check_wanted).evaluation();
  result.set_step(step);
  return evaluation_reply(request, job, std::move(result));
}

void Queries::predict(const Source<v1::PredictRequest>& receive, const Caller& caller, const Check& check_wanted,
                      const Sink<v1::PredictResponse>& send) {
  v1::PredictRequest request;
  if (!receive(request)) refuse("the call has no message; the first one gives the job's id");
  // An input may name files in its folder, so the jobs' files lie in another.
  const Workspace links(components_.folder);
  const Workspace workspace(components_.folder);
  v1::PredictResponse first_answer;
  const std::vector<Member> members = link_members(request, links, first_answer);
  internal::DaemonMessage message;
  internal::PredictTask& task = *message.mutable_predict();
  task.set_overlay(request.overlay());
  task.set_embeddings(request.embeddings());
  if (request.has_min_score()) task.set_min_score(request.min_score());
  for (const Member& member : members) {
    internal::Member& listed = *task.add_members();
    listed.set_job_id(member.job.id());
    listed.set_checkpoint_folder(member.query.checkpoint_folder());
    listed.set_weight(member.weight);
  }

  Uploads uploads(workspace.path());
  do {
    for (const v1::FilePart& part : request.files()) uploads.add(part);
    check_wanted();
  } while (receive(request));
  if (uploads.inputs().empty()) refuse("the call has no files");
  task.mutable_inputs()->Assign(uploads.inputs().begin(), uploads.inputs().end());

  PredictionSpool spool(workspace.path() / "predictions");
  constexpr std::string_view kPurpose = "made the predictions";
  // A worker may have added to some of the sums before it asks for a restart, so all start again.
  with_restarts(members.front().job, kPurpose, check_wanted, [&] {
    for (int index = 0; const Member& member : members) {
      spool.clear();
      task.set_member(index++);
      *task.mutable_query() = member.query;
      run_once(member.job, message, *task.mutable_query(), kPurpose, check_wanted, &spool);
    }
  });
  for (const Member& member : members) caller.record(member.job.id(), fmt::format("{} files", task.inputs_size()));
  spool.send_all(first_answer, send);
  ::malloc_trim(0);  // Or each thread's heap would keep the room that the classes' names took.
}

v1::Profile Queries::profile(const v1::ProfileJobRequest& request, const Check& check_wanted) {
  const v1::Job job = scheduler_.snapshot(request.id()).job;
  const int phases = std::max(job.spec().phases_size(), 1);
  if (request.phase() < 0 || request.phase() > phases) {
    refuse("there is no phase {}; job {} has {}", request.phase(), job.id(), phases);
  }
  internal::DaemonMessage message;
  internal::ProfileTask& task = *message.mutable_profile();
  task.set_phase(std::max(request.phase(), 1));
  give_data_roots(job, *task.mutable_query());
  v1::Profile profile = run(job, message, *task.mutable_query(), "profiled the job", check_wanted).profile();
  const v1::Device& device = task.query().device();
  profile.set_device(device.name());
  profile.set_phase(task.phase());
  if (!device.job_ids().empty()) {
    profile.add_warnings(fmt::format("{} was also running {}, so these times are too long; pause that for true ones",
                                     device.name(), fmt::join(device.job_ids(), ", ")));
  }
  return profile;
}

File Queries::export_graph(const v1::Job& job, const std::string& checkpoint, const Check& check_wanted) {
  const Workspace workspace(components_.folder);
  internal::DaemonMessage message;
  internal::ExportTask& task = *message.mutable_export_graph();
  task.set_file(workspace.path() / "model.onnx");
  link_weights(job, checkpoint, workspace.path(), *task.mutable_query());
  run(job, message, *task.mutable_query(), "exported the graph", check_wanted);
  return File::open(task.file(), O_RDONLY);
}

std::vector<Queries::Member> Queries::link_members(const v1::PredictRequest& request, const Workspace& workspace,
                                                   v1::PredictResponse& answer) {
  if (request.average_with_size() >= kMaxAveragedJobs) {
    refuse("{} jobs are named, and at most {} can be averaged", request.average_with_size() + 1, kMaxAveragedJobs);
  }
  std::vector<Member> members;
  const auto add = [&](const std::string& id, const std::string& choice, int place) {
    Member member{scheduler_.snapshot(id).job};
    check_options(request, member.job);
    if (!members.empty()) check_alike(members.front().job, member.job);
    const fs::path folder = workspace.path() / fmt::format("job-{}", place);
    fs::create_directory(folder);
    describe(member.job, member.query);
    member.step = link_weights(member.job, choice, folder, member.query);
    if (const fs::path model = member.query.folders().model(); fs::exists(model)) {
      fs::copy(model, folder / "model", fs::copy_options::recursive | fs::copy_options::create_hard_links);
      member.query.mutable_folders()->set_model(folder / "model");
    }
    const auto is_same = [&](const Member& other) { return other.job.id() == id && other.step == member.step; };
    if (const auto same = std::ranges::find_if(members, is_same); same != members.end()) {
      ++same->weight;
    } else {
      members.push_back(member);
    }
    return member.step;
  };
  answer.set_step(add(request.id(), request.checkpoint(), 0));
  for (int place = 0; const std::string& named : request.average_with()) {
    const size_t at = named.find('@');
    answer.add_averaged_steps(
        add(named.substr(0, at), at == std::string::npos ? request.checkpoint() : named.substr(at + 1), ++place));
  }
  return members;
}

int32_t Queries::link_weights(const v1::Job& job, const std::string& choice, const fs::path& folder,
                              internal::Query& query) {
  query.set_checkpoint_folder(folder / "checkpoint");
  return components_.checkpoints.link(job, choice, CheckpointPart::kWeights, query.checkpoint_folder(),
                                      [&](const std::string& warning) { scheduler_.warn(job.id(), warning); });
}

void Queries::describe(const v1::Job& job, internal::Query& query) const {
  *query.mutable_spec() = job.spec();
  *query.mutable_folders() = worker_folders(components_.folder, job.owner());
  query.mutable_folders()->set_model(components_.folder.model(job.id()));
}

void Queries::give_data_roots(const v1::Job& job, internal::Query& query) const {
  const std::vector<std::string> roots = scheduler_.data_roots(job.id());
  query.mutable_data_roots()->Assign(roots.begin(), roots.end());
}

internal::WorkerMessage Queries::run(const v1::Job& job, const internal::DaemonMessage& task, internal::Query& query,
                                     std::string_view purpose, const Check& check_wanted) {
  internal::WorkerMessage outcome;
  with_restarts(job, purpose, check_wanted, [&] {
    describe(job, query);
    outcome = run_once(job, task, query, purpose, check_wanted, nullptr);
  });
  return outcome;
}

void Queries::with_restarts(const v1::Job& job, std::string_view purpose, const Check& check_wanted,
                            const std::function<void()>& work) {
  const Turns::Turn turn = turns_.take(check_wanted);
  for (std::vector<std::string> reasons;;) {
    try {
      return work();
    } catch (const RestartWanted& restart) {
      if (is_restart_loop(reasons, restart.what())) throw;
      reasons.emplace_back(restart.what());
      log_warning("job {}: the worker that {} starts again: {}", job.id(), purpose, restart.what());
    }
  }
}

internal::WorkerMessage Queries::run_once(const v1::Job& job, const internal::DaemonMessage& task,
                                          internal::Query& query, std::string_view purpose, const Check& check_wanted,
                                          PredictionSpool* spool) {
  const v1::Device device = choose_device(scheduler_.devices(), job);
  fs::create_directories(components_.folder.staging());
  *query.mutable_device() = device;
  query.set_device_lock_file(components_.folder.device_lock(device.name()));

  MeteredReservation planning(scheduler_, device.name(), components_.folder.data_cache(), check_wanted);
  Scheduler::Reserved reservation;
  const auto admit = [&](const internal::Need& need) {
    planning.release();
    try {
      reservation = scheduler_.reserve({device.name(), need.bytes(), need.host_bytes()}, check_wanted);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kUnavailable) throw;
      fail(error.code(), "there is no room for a worker: {}", error.what());
    }
    log_info("job {}: the worker that {} has {} bytes of {} reserved", job.id(), purpose, need.bytes(), device.name());
  };
  const auto collect = [spool](internal::Predictions some) { spool->add(std::move(some)); };
  return run_query(components_.launcher, task, device, purpose,
                   {check_wanted, std::bind_front(&MeteredReservation::cover, &planning), admit, collect});
}

}  // namespace traind
