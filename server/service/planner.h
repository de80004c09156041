#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <semaphore>
#include <string>
#include <vector>

#include "server/launcher/launcher.h"
#include "traind/v1/job_service.pb.h"

namespace traind {

// Checks what the daemon itself knows about a job, and has a worker check and plan the rest. Thread-safe.
class Planner {
 public:
  struct Options {
    // The most host memory that a GPU's job may take.
    int64_t host_bytes;
    // Canonical, and at least one.
    std::vector<std::string> data_roots;
    std::chrono::milliseconds timeout;
  };

  Planner(Launcher& launcher, Options options) : launcher_(launcher), options_(std::move(options)) {}

  // Of unlike `devices`, plans for the least busy model that can hold the job. A worker's refusal is thrown as it is.
  // `check_wanted` is called several times a second, and ends the work by throwing.
  v1::Plan plan(const v1::PlanJobRequest& request, const std::vector<v1::Device>& devices,
                const std::function<void()>& check_wanted);

  // Why the plan can never run here, if it cannot.
  std::optional<std::string> misfit(const v1::Plan& plan) const;

 private:
  static constexpr int kMaxWorkers = 4;

  std::string base_folder(const std::string& job_file) const;
  v1::Plan plan_for(const v1::Device& device, const v1::PlanJobRequest& request,
                    const std::function<void()>& check_wanted);

  Launcher& launcher_;
  const Options options_;
  std::counting_semaphore<kMaxWorkers> free_workers_{kMaxWorkers};
};

// Refuses a name of more than 128 bytes. `what` says whose it is.
void check_name(std::string_view what, const std::string& name);
void check_labels(const google::protobuf::Map<std::string, std::string>& labels);

}  // namespace traind
