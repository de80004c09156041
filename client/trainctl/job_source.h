#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "traind/v1/job_spec.pb.h"

namespace traind::trainctl {

struct JobSource {
  v1::JobSpec spec;
  std::filesystem::path file;  // Canonical; empty if the job came through a pipe.
};

// Reads a job file, or standard input for "-", and applies --set's assignments in order.
JobSource read_job(const std::string& path, std::span<const std::string> assignments);
void apply_assignments(v1::JobSpec& spec, std::span<const std::string> assignments);

// What a private daemon must be able to read for this job: the working directory, the job file's folder and
// the folders of the paths that it names. Of a wide folder (base/wide_folders.h), only what the job names.
std::vector<std::filesystem::path> data_roots_for(const JobSource& job);
// What a private daemon must be able to read for the data at one path.
std::vector<std::filesystem::path> data_roots_for(const std::filesystem::path& data);

}  // namespace traind::trainctl
