#pragma once

#include <filesystem>

#include "base/file.h"
#include "traind/v1/job.pb.h"

namespace traind {

// One of the files that make up a job's run in TensorBoard. An event's time is the job's start plus the time that it
// had run. Each call writes whole records, or throws.
class EventFile {
 public:
  // Starts a file in `folder`, which is made if need be. TensorBoard drops what earlier files hold after `steps_kept`.
  EventFile(const std::filesystem::path& folder, const v1::Job& job, int32_t steps_kept);

  const std::filesystem::path& path() const { return file_.path(); }

  void add(const v1::StepRecord& step);
  // Call this after adding the step that was validated.
  void add(const v1::Validation& validation);

 private:
  using Scalars = std::vector<std::pair<std::string, double>>;

  void add_scalars(int32_t step, const Scalars& scalars);
  void add_event(int32_t step, int field, const std::string& content);

  File file_;
  double start_seconds_;
  double elapsed_seconds_ = 0;
};

}  // namespace traind
