#include "server/service/errands.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>

#include "base/error.h"
#include "server/launcher/errand.h"
#include "server/launcher/restarts.h"
#include "server/log.h"
#include "server/service/metered_loan.h"
#include "server/service/uploads.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// The one with the most memory free, of the job's own kind if there is one.
v1::Device choose_device(const std::vector<v1::Device>& devices, const v1::Job& job) {
  return std::ranges::max(devices, {}, [&](const v1::Device& device) {
    return std::pair(device.gpu().model() == job.gpu_model(), device.capacity_bytes() - device.reserved_bytes());
  });
}

}  // namespace

v1::Validation Errands::evaluate(const v1::EvaluateJobRequest& request, const Check& check_wanted) {
  const v1::Job job = scheduler_.snapshot(request.id()).job;
  internal::DaemonMessage message;
  internal::EvaluateTask& task = *message.mutable_evaluate();
  if (!request.path().empty()) {
    const fs::path near = fs::path(request.working_folder()) / request.path();
    std::error_code absent;
    const fs::path found = near.is_absolute() ? fs::canonical(near, absent) : fs::path();
    task.set_path(planner_.holds(found) ? near : planner_.base_folder({}) / request.path());
  }
  const Workspace workspace(facilities_.folder);
  const int32_t step = link_weights(job, request.checkpoint(), workspace, *task.mutable_errand());
  v1::Validation result = run(job, message, *task.mutable_errand(), "evaluated the job", check_wanted).evaluation();
  result.set_step(step);
  return result;
}

void Errands::predict(const Source<v1::PredictRequest>& receive, const Check& check_wanted,
                      const Sink<v1::PredictResponse>& send) {
  v1::PredictRequest request;
  if (!receive(request)) refuse("the call has no message; the first one gives the job's id");
  const v1::Job job = scheduler_.snapshot(request.id()).job;
  const Workspace workspace(facilities_.folder);
  internal::DaemonMessage message;
  internal::PredictTask& task = *message.mutable_predict();
  const int32_t step = link_weights(job, request.checkpoint(), workspace, *task.mutable_errand());

  Uploads uploads(workspace.path());
  do {
    for (const v1::FilePart& part : request.files()) uploads.add(part);
    check_wanted();
  } while (receive(request));
  if (uploads.inputs().empty()) refuse("the call has no files");
  task.mutable_inputs()->Assign(uploads.inputs().begin(), uploads.inputs().end());

  PredictionSpool spool(workspace.path() / "predictions");
  run(job, message, *task.mutable_errand(), "made the predictions", check_wanted, &spool);
  spool.send_all(step, send);
  ::malloc_trim(0);  // Or each thread's heap would keep the room that the classes' names took.
}

v1::Profile Errands::profile(const v1::ProfileJobRequest& request, const Check& check_wanted) {
  const v1::Job job = scheduler_.snapshot(request.id()).job;
  const int phases = std::max(job.spec().phases_size(), 1);
  if (request.phase() < 0 || request.phase() > phases) {
    refuse("there is no phase {}; job {} has {}", request.phase(), job.id(), phases);
  }
  internal::DaemonMessage message;
  internal::ProfileTask& task = *message.mutable_profile();
  task.set_phase(std::max(request.phase(), 1));
  v1::Profile profile = run(job, message, *task.mutable_errand(), "profiled the job", check_wanted).profile();
  const v1::Device& device = task.errand().device();
  profile.set_device(device.name());
  profile.set_phase(task.phase());
  if (!device.job_ids().empty()) {
    profile.add_warnings(fmt::format("{} was also running {}, so these times are too long; pause that for true ones",
                                     device.name(), fmt::join(device.job_ids(), ", ")));
  }
  return profile;
}

File Errands::export_graph(const v1::Job& job, const std::string& checkpoint, const Check& check_wanted) {
  if (!job.spec().model().has_onnx()) {
    fail(ErrorCode::kFailedPrecondition,
         "job {} has no model.onnx to write its weights into; export them as safetensors", job.id());
  }
  const Workspace workspace(facilities_.folder);
  internal::DaemonMessage message;
  internal::ExportTask& task = *message.mutable_export_graph();
  task.set_file(workspace.path() / "model.onnx");
  link_weights(job, checkpoint, workspace, *task.mutable_errand());
  run(job, message, *task.mutable_errand(), "exported the graph", check_wanted);
  return File::open(task.file(), O_RDONLY);
}

int32_t Errands::link_weights(const v1::Job& job, const std::string& choice, const Workspace& workspace,
                              internal::Errand& errand) {
  errand.set_checkpoint_folder(workspace.path() / "checkpoint");
  return facilities_.checkpoints.link(job, choice, CheckpointPart::kWeights, errand.checkpoint_folder(),
                                      [&](const std::string& warning) { scheduler_.warn(job.id(), warning); });
}

internal::WorkerMessage Errands::run(const v1::Job& job, const internal::DaemonMessage& task, internal::Errand& errand,
                                     std::string_view purpose, const Check& check_wanted, PredictionSpool* spool) {
  const Turns::Turn turn = turns_.take(check_wanted);
  for (std::vector<std::string> reasons;;) {
    try {
      return run_once(job, task, errand, purpose, check_wanted, spool);
    } catch (const RestartWanted& restart) {
      if (is_restart_loop(reasons, restart.what())) throw;
      reasons.emplace_back(restart.what());
      log_warning("job {}: the worker that {} starts again: {}", job.id(), purpose, restart.what());
      if (spool != nullptr) spool->clear();
    }
  }
}

internal::WorkerMessage Errands::run_once(const v1::Job& job, const internal::DaemonMessage& task,
                                          internal::Errand& errand, std::string_view purpose, const Check& check_wanted,
                                          PredictionSpool* spool) {
  const v1::Device device = choose_device(scheduler_.devices(), job);
  const std::vector<std::string> roots = scheduler_.data_roots(job.id());
  fs::create_directories(facilities_.folder.staging());
  *errand.mutable_spec() = job.spec();
  errand.mutable_data_roots()->Assign(roots.begin(), roots.end());
  *errand.mutable_device() = device;
  errand.set_device_lock_file(facilities_.folder.device_lock(device.name()));
  *errand.mutable_folders() = worker_folders(facilities_.folder);
  errand.mutable_folders()->set_model(facilities_.folder.model(job.id()));

  MeteredLoan planning(scheduler_, device.name(), check_wanted);
  Scheduler::Borrowed loan;
  const auto admit = [&](const internal::Need& need) {
    planning.give_back();
    try {
      loan = scheduler_.borrow({device.name(), need.bytes(), need.host_bytes()}, check_wanted);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kUnavailable) throw;
      fail(error.code(), "there is no room for a worker: {}", error.what());
    }
    log_info("job {}: the worker that {} has {} bytes of {} reserved", job.id(), purpose, need.bytes(), device.name());
  };
  const auto collect = [spool](internal::Predictions some) { spool->add(std::move(some)); };
  return run_errand(facilities_.launcher, task, device, purpose,
                    {check_wanted, std::bind_front(&MeteredLoan::cover, &planning), admit, collect});
}

}  // namespace traind
