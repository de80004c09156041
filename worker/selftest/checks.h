#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "engine/conformance/case.h"
#include "worker/device/device.h"
#include "worker/selftest/supervisor.h"
#include "worker/selftest/training.h"

namespace traind::selftest {

// The checks of one device. Nothing is opened until one of them runs, and they must not outlive this object.
class Suite {
 public:
  struct Options {
    std::string device;
    std::filesystem::path cache_folder;  // Must be new, as the tuner checks no candidates where it has a cached choice.
    GpuFeatures disabled;
    bool small = false;  // One model, and one allocation for each tensor.
  };

  explicit Suite(Options options) : options_(std::move(options)) {}

  // Opens the device and describes it.
  Check opening();

  std::vector<Check> checks();

 private:
  OpenedDevice& device();
  gpu::BackendOptions backend_options();
  // Opens the device a second time, pinned to the kernels that it has chosen so far.
  OpenedDevice open_again(const GpuFeatures& also_disabled = {});

  // Skips `body` if the device lacks the precision, and fails it if the back end warns of anything meanwhile.
  Check in_precision(DType precision, std::string_view name, std::function<Outcome()> body);

  Outcome check_libraries();
  Outcome check_all_reduce();
  Outcome check_op(const conformance::Case& subject, DType precision);
  Outcome check_matrix_op(const conformance::Case& subject, DType precision);
  Outcome check_replay(const Model& model, DType precision);
  Outcome check_exchange(const Model& model, DType precision);
  Outcome check_training(const Model& model, DType precision);

  Options options_;
  std::vector<std::string> warnings_;  // The warnings since the current check began.
  std::optional<OpenedDevice> device_;
  std::optional<OpenedDevice> on_matrix_kernels_;    // The same device, where those kernels win every race.
  std::map<std::string, TrainingRun> trusted_runs_;  // By model.
};

}  // namespace traind::selftest
