#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "client/trainctl/upload/sender.h"

namespace traind::trainctl {

// What --upload does.
class JobUploader {
 public:
  // Relative paths start at the folder of `job_file` or, if that is empty, at the working directory.
  JobUploader(Connection& connection, const Arguments& arguments, const std::filesystem::path& job_file);

  // Uploads the local paths that the spec names, with what their files point at, and puts URIs in their place. A second
  // spec with the same paths costs nothing.
  void rewrite(v1::JobSpec& spec);

 private:
  Sender sender_;
  std::filesystem::path base_;
  // The URI of each path, by all the paths of a spec.
  std::map<std::vector<std::string>, std::map<std::string, std::string>> rewritten_;
};

// Whether a key such as "data.train" or "phases.0.data.root" is one that rewrite() may change.
bool is_path_field(std::string_view key);

}  // namespace traind::trainctl
