#pragma once

#include <functional>
#include <optional>
#include <string>

#include "engine/data/loader.h"
#include "traind/v1/job.pb.h"

namespace traind {

// What a training loader did over some time.
struct LoaderActivity {
  Loader::Times times;
  CacheStatus cache;
  bool is_remote = false;
};

// Where a loader's time went, and what would help.
std::string advise_on_data(const LoaderActivity& activity, const LoaderOptions& options, int cores);

// Tells from a phase's last few seconds whether its loader holds it up.
class DataWatch {
 public:
  // Of the loader, which may use `cores`.
  DataWatch(LoaderOptions options, int cores) : options_(std::move(options)), cores_(cores) {}

  // `waited_seconds` and the activity count from the loader's start. Returns whether the verdict has been renewed.
  bool add_step(double seconds, double waited_seconds, const std::function<LoaderActivity()>& read_activity);

  // The host waits for a batch while a GPU still runs the step before, so that wait is more than the device loses.
  // When this is true, the next step should be timed from its queueing to its result.
  bool wants_device_time() const { return wants_device_time_; }
  void set_device_time(double seconds);

  // Empty if the device waits for less than a tenth of its time.
  const std::optional<v1::DataWait>& verdict() const { return verdict_; }

 private:
  void start_period(double waited_seconds, const LoaderActivity& activity);

  const LoaderOptions options_;
  const int cores_;

  // Of this period. The first step is in none, as it always waits.
  bool has_started_ = false;
  double seconds_ = 0;
  int64_t steps_ = 0;
  double earlier_wait_seconds_ = 0;
  LoaderActivity earlier_;

  bool wants_device_time_ = false;
  std::optional<double> device_seconds_;
  std::optional<v1::DataWait> verdict_;
};

}  // namespace traind
