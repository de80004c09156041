#pragma once

#include <map>
#include <optional>
#include <string>

#include "proto/spec_fields.h"
#include "traind/v1/job.pb.h"

namespace traind {

// What a comparison knows of one job. It keeps no long values, so a thousand take little memory.
struct JobSettings {
  // `submitted` is the spec before its defaults were filled in. Without it, every field counts as chosen.
  JobSettings(const v1::Job& job, const std::optional<v1::JobSpec>& submitted);

  // Without its fields, and what depends on other jobs.
  v1::ComparedJob row;
  // The fields that the job was submitted with, but for those that say nothing about its training, such as `priority`.
  SpecFields chosen;
  // `chosen`, and the defaults.
  SpecFields all;
  // What two jobs must agree on for their scores to be comparable, by the name of the field.
  std::map<std::string, std::string> basis;
  // The number of samples that the best validation scored.
  int samples = 0;
  int folds = 0;
  bool validates = false;
  // "min" or "max".
  std::string mode;
  int64_t create_nanoseconds = 0;
};

}  // namespace traind
