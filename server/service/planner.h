#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <semaphore>
#include <string>
#include <vector>

#include "server/launcher/launcher.h"

namespace traind {

// Checks what the daemon itself knows about a job, and has a worker check and plan the rest. Thread-safe.
class Planner {
 public:
  struct Options {
    // The device to plan for. A plan that fits it is accepted.
    v1::Device device;
    // Canonical, and at least one.
    std::vector<std::string> data_roots;
    std::chrono::milliseconds timeout;
  };

  Planner(Launcher& launcher, Options options) : launcher_(launcher), options_(std::move(options)) {}

  // A worker's refusal is thrown as it is. `check_wanted` is called several times a second, and ends the work by
  // throwing.
  v1::Plan plan(const v1::JobSpec& spec, const std::string& job_file, const std::function<void()>& check_wanted);

  // Why the plan can never run here, if it cannot.
  std::optional<std::string> misfit(const v1::Plan& plan) const;

 private:
  static constexpr int kMaxWorkers = 4;

  std::string base_folder(const std::string& job_file) const;

  Launcher& launcher_;
  const Options options_;
  std::counting_semaphore<kMaxWorkers> free_workers_{kMaxWorkers};
};

// Refuses a name of more than 128 bytes. `what` says whose it is.
void check_name(std::string_view what, const std::string& name);
void check_labels(const google::protobuf::Map<std::string, std::string>& labels);

}  // namespace traind
