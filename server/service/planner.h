#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/scheduler/scheduler.h"
#include "server/service/turns.h"
#include "traind/v1/job_service.pb.h"

namespace traind {

// Checks what the daemon itself knows about a job, and has a worker check and plan the rest. That worker's memory is
// in the scheduler's ledger. Thread-safe.
class Planner {
 public:
  struct Options {
    // The most host memory that a GPU's job may take.
    int64_t host_bytes;
    // The folders that jobs may read, as canonical paths.
    std::vector<std::string> data_roots;
    // Where a relative path starts if the caller's own folder is not under a data root.
    std::filesystem::path base_folder;
    std::chrono::milliseconds timeout;
    // The names that a job's `notify` may hold.
    std::vector<std::string> webhooks;
  };

  Planner(Launcher& launcher, Scheduler& scheduler, Options options)
      : launcher_(launcher), scheduler_(scheduler), options_(std::move(options)) {}

  // If `devices` are of several models, plans for the least busy model that can hold the job. A worker's refusal is
  // rethrown unchanged. `check_wanted` is called several times a second, and ends the work by throwing. The caller sets
  // the task's folders and `details`, and this fills in the rest.
  v1::Plan plan(const v1::PlanJobRequest& request, internal::PlanTask task, const std::vector<v1::Device>& devices,
                const std::function<void()>& check_wanted);

  // Why the plan can never run here, if it cannot.
  std::optional<std::string> misfit(const v1::Plan& plan) const;

  // Whether a canonical path is under a data root.
  bool holds(const std::filesystem::path& path) const;
  // Where a relative path starts: at the folder of `beside` if the daemon finds that under a data root, else at
  // Options::base_folder.
  std::filesystem::path base_folder(const std::filesystem::path& beside) const;

 private:
  v1::Plan plan_for(const v1::Device& device, const internal::PlanTask& task,
                    const std::function<void()>& check_wanted);

  Launcher& launcher_;
  Scheduler& scheduler_;
  const Options options_;
  Turns turns_{4};
};

// Refuses a name of more than 128 bytes. `what` names the field in the error.
void check_name(std::string_view what, const std::string& name);
void check_labels(const google::protobuf::Map<std::string, std::string>& labels);

}  // namespace traind
