#include "client/trainctl/job_source.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iostream>

#include "base/error.h"
#include "proto/job_file.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

// Stops one byte past the limit, which is enough for the parser to refuse it.
std::string read_bounded(const std::string& path) {
  // Not /dev/stdin, which cannot be opened if it is a socket or another user's pipe.
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& stream = path == "-" ? std::cin : file;
  std::string text(kMaxJobFileBytes + 1, '\0');
  stream.read(text.data(), std::ssize(text));
  if (stream.fail() && !stream.eof()) refuse("cannot read it: {}", std::generic_category().message(errno));
  text.resize(stream.gcount());
  return text;
}

template <typename Step>
void in_context(const std::string& context, const Step& step) {
  try {
    step();
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", context, error.what());
  }
}

std::vector<std::string> named_paths(const v1::JobSpec& spec) {
  std::vector<std::string> paths{spec.model().weights(), spec.model().onnx(), spec.data().train(),
                                 spec.data().validation()};
  for (const v1::PhaseSpec& phase : spec.phases()) {
    paths.insert(paths.end(), {phase.data().train(), phase.data().validation()});
  }
  std::erase_if(paths, [](const std::string& path) { return path.empty() || path.find("://") != std::string::npos; });
  return paths;
}

// A file stands for its folder, where its labels may lie. A missing path stands for the nearest folder above it, so
// that the daemon can say that it is missing.
fs::path enclosing_folder(fs::path path) {
  std::error_code error;
  while (path.has_relative_path() && !fs::is_directory(path, error)) path = path.parent_path();
  return fs::canonical(path);
}

void add_roots(const fs::path& path, std::vector<fs::path>& roots) {
  std::error_code error;
  for (const fs::path& named : {path, fs::canonical(path, error)}) {  // The second is a link's target.
    if (named.empty()) continue;
    const fs::path folder = enclosing_folder(named);
    if (std::ranges::find(roots, folder) == roots.end()) roots.push_back(folder);
  }
}

}  // namespace

JobSource read_job(const std::string& path, std::span<const std::string> assignments) {
  JobSource job;
  in_context(path, [&] { job.spec = parse_job_file(read_bounded(path)); });
  apply_assignments(job.spec, assignments);
  if (path != "-" && fs::is_regular_file(path)) job.file = fs::canonical(path);
  return job;
}

void apply_assignments(v1::JobSpec& spec, std::span<const std::string> assignments) {
  for (const std::string& assignment : assignments) {
    in_context("--set " + assignment, [&] { override_field(spec, assignment); });
  }
}

std::vector<fs::path> data_roots_for(const JobSource& job) {
  std::vector<fs::path> roots{fs::current_path()};
  const fs::path base = job.file.empty() ? roots.front() : job.file.parent_path();
  add_roots(base, roots);
  for (const std::string& path : named_paths(job.spec)) add_roots(base / path, roots);
  return roots;
}

std::vector<fs::path> data_roots_for(const fs::path& data) {
  std::vector<fs::path> roots{fs::current_path()};
  add_roots(roots.front() / data, roots);
  return roots;
}

}  // namespace traind::trainctl
