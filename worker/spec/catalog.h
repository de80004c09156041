#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/models/model.h"
#include "engine/volumes/volume_set.h"
#include "worker/spec/sources.h"

namespace traind {

// Opens the data sets that a job's phases name, each once.
class Catalog {
 public:
  struct Sets {
    Subset train;
    std::optional<Subset> validation;
  };

  // `job` must have its format and absolute paths. It, `model` and `sources` must outlive this. Photos map to `classes`
  // by name; without any, the first photos opened decide them.
  Catalog(const v1::JobSpec& job, const Model& model, const Sources& sources, int cores,
          std::vector<std::string> classes = {})
      : job_(job), model_(model), sources_(sources), cores_(cores), classes_(std::move(classes)) {}

  // `data` is the job's, with any phase's keys laid over it.
  Sets open(const v1::DataSpec& data);
  // The set at `path`, prepared as `data` says.
  std::shared_ptr<const Dataset> open(const v1::DataSpec& data, const std::string& path);

  const std::vector<std::string>& classes() const { return classes_; }
  std::vector<const DatasetInfo*> opened() const;
  const std::vector<std::shared_ptr<const VolumeSet>>& volumes() const { return volumes_; }
  // What all the sets and splits hold.
  int64_t bytes() const;

 private:
  std::shared_ptr<const Dataset> open_anew(const v1::DataSpec& data, const std::string& path);

  const v1::JobSpec& job_;
  const Model& model_;
  const Sources& sources_;
  int cores_;
  std::vector<std::string> classes_;
  // Both by all that decides them.
  std::map<std::string, std::shared_ptr<const Dataset>> sets_;
  std::map<std::string, Subset::Split> splits_;
  std::vector<std::shared_ptr<const VolumeSet>> volumes_;
};

}  // namespace traind
