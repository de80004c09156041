#include "worker/config/records.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "engine/data/format.h"
#include "engine/tasks/task.h"

namespace traind {
namespace {

using Json = nlohmann::json;

Json describe(const TaskDef& task) {
  Json record;
  record["name"] = task.name;
  record["learns"] = describe_target(task.target);
  record["metric"] = task.metric;
  for (const LossDef& loss : task.losses) record["losses"].push_back({{"name", loss.name}, {"keys", loss.keys}});
  record["scores"] = Json::array();
  for (const ScoreDef& score : task.scores) record["scores"].push_back(score.name);
  return record;
}

Json describe(const FormatDef& format) {
  Json record;
  record["name"] = format.name;
  record["layout"] = format.layout;
  record["keys"] = format.all_keys();
  record["validation_fraction"] = format.validation_fraction;
  for (const TaskDef* task : all_tasks()) {
    const bool fits =
        task->has_own_loss() ? format.feeds_by_name : std::ranges::count(format.targets, task->target) > 0;
    if (fits) record["tasks"].push_back(task->name);
  }
  return record;
}

}  // namespace

std::string records_as_json() {
  Json records;
  for (const TaskDef* task : all_tasks()) records["tasks"].push_back(describe(*task));
  for (const FormatDef* format : all_formats()) records["formats"].push_back(describe(*format));
  return records.dump(2);
}

}  // namespace traind
