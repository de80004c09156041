#include "client/trainctl/job_source.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iostream>

#include "base/bucket_uri.h"
#include "base/error.h"
#include "base/path_pattern.h"
#include "base/wide_folders.h"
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
  std::vector<std::string> paths{spec.model().weights(), spec.model().onnx()};
  const auto add_data = [&](const v1::DataSpec& data) {
    paths.insert(paths.end(), {data.train(), data.validation(), data.root()});
    if (data.validation_list_size() == 1 && data.validation_list(0).ends_with(".txt"))
      paths.push_back(data.validation_list(0));
  };
  add_data(spec.data());
  for (const v1::PhaseSpec& phase : spec.phases()) add_data(phase.data());
  return paths;
}

void add_root(const fs::path& root, std::vector<fs::path>& roots) {
  if (std::ranges::find(roots, root) == roots.end()) roots.push_back(root);
}

// Adds the file, and the files beside it whose names start with the same word, as an idx file's labels and an ONNX
// graph's external data do.
void add_file_and_companions(const fs::path& file, std::vector<fs::path>& roots) {
  const auto first_word = [](const std::string& name) { return name.substr(0, name.find_first_of("-._", 1)); };
  add_root(file, roots);
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(file.parent_path(), error)) {
    if (entry.is_regular_file(error) && first_word(entry.path().filename()) == first_word(file.filename())) {
      add_root(entry.path(), roots);
    }
  }
}

// COCO's annotations/ lies beside its photos, and a part of a YOLO set has its labels and their names above it.
void add_set_of_boxes(const fs::path& path, std::vector<fs::path>& roots) {
  const fs::path parent = path.parent_path();
  std::error_code error;
  for (const fs::path& top : {parent, parent.parent_path()}) {
    const auto has = [&](const char* name) { return fs::is_regular_file(top / name, error); };
    const bool is_set = fs::is_directory(path, error)
                            ? has("data.yaml") || has("dataset.yaml") || has("classes.txt")
                            : path.extension() == ".json" && top != parent &&
                                  (parent.filename() == "annotations" || parent.filename() == "Annotations");
    if (is_set && !is_wide_folder(top)) return add_root(top, roots);
  }
}

// A file stands for its folder, where its labels may lie, unless that is a wide one. A missing path stands for itself,
// so that the daemon can say that it is missing. A pattern stands for the folder that it searches.
void add_roots(const fs::path& named, std::vector<fs::path>& roots) {
  std::error_code error;
  const fs::path path = literal_part(named, [&](const std::string& part) { return fs::exists(part, error); });
  const fs::path target = fs::weakly_canonical(path, error);
  if (path != named && is_wide_folder(target)) return;
  if (fs::exists(target, error)) add_set_of_boxes(target, roots);
  if (!fs::is_regular_file(target, error)) return add_root(target.empty() ? path : target, roots);
  for (const fs::path& file : {fs::canonical(path.parent_path()) / path.filename(), target}) {  // It may be a link.
    is_wide_folder(file.parent_path()) ? add_file_and_companions(file, roots) : add_root(file.parent_path(), roots);
  }
}

// Only its store could say whether a path in a bucket is a file with others beside it, so it stands for the bucket.
void add_roots(const fs::path& base, const std::string& named, std::vector<fs::path>& roots) {
  if (is_bucket_uri(named)) {
    const BucketUri uri = BucketUri::parse(named);
    add_root(BucketUri{uri.scheme, uri.bucket}.text(), roots);
  } else if (!named.empty() && named.find("://") == std::string::npos) {
    add_roots(base / named, roots);
  }
}

std::vector<fs::path> working_folder_unless_wide() {
  return is_wide_folder(fs::current_path()) ? std::vector<fs::path>() : std::vector{fs::current_path()};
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
  std::vector<fs::path> roots = working_folder_unless_wide();
  const fs::path base = job.file.empty() ? fs::current_path() : fs::path(job.file).parent_path();
  if (!job.file.empty()) add_root(is_wide_folder(base) ? fs::path(job.file) : base, roots);
  for (const std::string& path : named_paths(job.spec)) add_roots(base, path, roots);
  return roots;
}

std::vector<fs::path> data_roots_for(const fs::path& data) {
  std::vector<fs::path> roots = working_folder_unless_wide();
  add_roots(fs::current_path(), data, roots);
  return roots;
}

}  // namespace traind::trainctl
