#pragma once

#include <filesystem>
#include <vector>

#include "base/file.h"
#include "traind/internal/worker.pb.h"
#include "traind/v1/job_service.pb.h"

namespace traind {

// Writes a caller's files into a folder, under names of its own choosing.
class Uploads {
 public:
  explicit Uploads(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // Refuses a part that is out of order or past a limit.
  void add(const v1::FilePart& part);
  const std::vector<internal::Input>& inputs() const { return inputs_; }

 private:
  void begin(const std::string& name);

  std::filesystem::path folder_;
  std::vector<internal::Input> inputs_;
  File file_;
  int64_t bytes_ = 0;
};

}  // namespace traind
