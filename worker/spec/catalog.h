#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "engine/data/dataset.h"
#include "engine/data/roots.h"
#include "traind/v1/job_spec.pb.h"

namespace traind {

// Opens the data sets that a job's phases name, each once. The first photos opened decide the classes.
class Catalog {
 public:
  struct Sets {
    Subset train;
    std::optional<Subset> validation;
  };

  // `job` must have its format and absolute paths. It and `roots` must outlive this.
  Catalog(const v1::JobSpec& job, const DataRoots& roots) : job_(job), roots_(roots) {}

  // `prefix` is the path of `data` in the job file, for messages.
  Sets open(const v1::DataSpec& data, const std::string& prefix);

  const std::vector<std::string>& classes() const { return classes_; }
  std::vector<const DatasetInfo*> opened() const;
  // What all the sets and splits hold.
  int64_t bytes() const;

 private:
  std::shared_ptr<const Dataset> open_once(const std::string& path, int64_t samples);

  const v1::JobSpec& job_;
  const DataRoots& roots_;
  std::vector<std::string> classes_;
  std::map<std::pair<std::string, int64_t>, std::shared_ptr<const Dataset>> sets_;
  std::map<std::tuple<const Dataset*, double, uint32_t>, Subset::Split> splits_;
};

}  // namespace traind
