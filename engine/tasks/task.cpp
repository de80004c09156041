#include "engine/tasks/task.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"

namespace traind {
namespace {

template <typename Def>
const Def* find_named(const std::vector<Def>& defs, std::string_view name) {
  const auto found = std::ranges::find(defs, name, &Def::name);
  return found == defs.end() ? nullptr : &*found;
}

}  // namespace

const LossDef* TaskDef::find_loss(std::string_view loss) const { return find_named(losses, loss); }
const ScoreDef* TaskDef::find_score(std::string_view score) const { return find_named(scores, score); }

const TaskDef& find_task(std::string_view name) {
  for (const TaskDef* task : all_tasks()) {
    if (task->name == name) return *task;
  }
  refuse("there is no task {:?}", name);
}

std::vector<const TaskDef*> possible_tasks(const Model& model, std::string_view task, std::string_view loss) {
  std::vector<const TaskDef*> tasks(all_tasks().begin(), all_tasks().end());
  if (!task.empty()) tasks = {&find_task(task)};
  if (!loss.empty()) {
    std::vector<std::string_view> others;
    for (const LossDef& other : tasks.front()->losses) others.push_back(other.name);
    std::erase_if(tasks, [&](const TaskDef* one) { return one->find_loss(loss) == nullptr; });
    if (tasks.empty()) refuse("loss.name is {:?}, and the task {:?} has {}", loss, task, fmt::join(others, ", "));
  }
  // A graph's own loss is what it is meant to minimise, unless the job says otherwise.
  const bool has_loss = model.signature && model.signature->has_loss();
  const auto own = std::ranges::find_if(tasks, &TaskDef::has_own_loss);
  if (own != tasks.end() && has_loss) return {*own};
  if (own != tasks.end() && tasks.size() == 1) {
    refuse("{} is {:?}, which needs an ONNX graph that has an output called {:?}, and {} has none",
           task.empty() ? "loss.name" : "task", task.empty() ? loss : task, kLossOutput, model.name);
  }
  if (own != tasks.end()) tasks.erase(own);
  const std::string_view needed = describe_target(tasks.front()->target);
  std::erase_if(tasks, [&](const TaskDef* one) {
    return one->has_masks() != model.segments || one->has_boxes() != model.detects;
  });
  if (tasks.empty()) {
    const char* labels = model.segments ? "labels each pixel or voxel" : "labels whole images";
    if (model.signature) labels = "is fed by name, so it can only label whole samples, or have its own loss";
    refuse("{} is {:?}, which needs {}, and {} {}", task.empty() ? "loss.name" : "task", task.empty() ? loss : task,
           needed, model.name, model.detects ? "finds boxes" : labels);
  }
  return tasks;
}

void refuse_final_sigmoid(const Model& model, std::string_view remedy) {
  if (model.imported.final_sigmoid.empty()) return;
  refuse(
      "{} ends in a {}, which gives each class a probability of its own, and the data has one class for each label; {}",
      model.name, model.imported.final_sigmoid, remedy);
}

}  // namespace traind
