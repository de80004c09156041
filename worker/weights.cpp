#include "worker/weights.h"

#include <google/protobuf/struct.pb.h>

#include <algorithm>
#include <cmath>

#include "proto/json.h"

namespace traind {
namespace {

constexpr std::string_view kField = "model.weights";

SafetensorsReader open_weights(const v1::ModelSpec& model, const DataRoots& roots) {
  return about(kField, [&] { return SafetensorsReader(roots.open(model.weights())); });
}

// Other programs may use the same keys for other things.
const std::string* own_entry(const Metadata& metadata, const std::string& key) {
  const auto producer = metadata.find("producer");
  const auto entry = metadata.find(key);
  const bool ours = producer != metadata.end() && producer->second == "traind";
  return ours && entry != metadata.end() ? &entry->second : nullptr;
}

std::string classes_as_json(const Recipe& recipe) {
  google::protobuf::ListValue list;
  for (const std::string& name : recipe.classes) list.add_values()->set_string_value(name);
  return to_json(list);
}

}  // namespace

Metadata model_metadata(const Recipe& recipe, const internal::Preprocessing& preprocessing) {
  return {{"format", "pt"},
          {"producer", "traind"},
          {"architecture", recipe.spec.model().name()},
          {"num_classes", std::to_string(recipe.spec.model().num_classes())},
          {"classes", classes_as_json(recipe)},
          {"preprocessing", to_json(preprocessing)}};
}

v1::DataSpec trained_preprocessing(const v1::ModelSpec& model, const DataRoots& roots) {
  const SafetensorsReader file = open_weights(model, roots);
  internal::Preprocessing trained;
  if (const std::string* json = own_entry(file.metadata(), "preprocessing")) {
    about(kField, [&] { from_json(*json, trained); });
  }
  v1::DataSpec data;
  if (trained.interpolation().empty() || trained.input_size().empty() || trained.input_size(0) != model.in_channels()) {
    return data;
  }
  *data.mutable_mean() = trained.mean();
  *data.mutable_std() = trained.std();
  data.set_interpolation(trained.interpolation());
  data.set_crop_pct(trained.crop_pct());
  return data;
}

InitialWeights::InitialWeights(const Recipe& recipe, const StateTable& table, const DataRoots& roots)
    : file_(open_weights(recipe.spec.model(), roots)) {
  about(fmt::format("{}: {} does not fit {}", kField, file_.path().string(), recipe.spec.model().name()),
        [&] { match(recipe, table); });
}

void InitialWeights::match(const Recipe& recipe, const StateTable& table) {
  const std::string& head = recipe.phases.front().task.model->head;
  const auto in_head = [&](const std::string& name) { return name.starts_with(head + "."); };
  std::string head_problem;
  if (const std::string* classes = own_entry(file_.metadata(), "classes");
      classes && *classes != classes_as_json(recipe)) {
    head_problem = "was made for other classes";
  }
  for (const StateSpec& spec : table.specs()) {
    if (spec.role == StateRole::kOptimizer) continue;
    const auto stored = file_.tensors().find(spec.name);
    const Shape wanted = spec.stored_shape();
    if (stored == file_.tensors().end()) {
      if (in_head(spec.name)) {
        head_problem = "is missing";
      } else if (spec.role != StateRole::kCounter) {  // Older files have none, and PyTorch accepts those too.
        refuse("it lacks {}", spec.name);
      }
    } else if (stored->second.shape == wanted) {
      names_.push_back(spec.name);
    } else if (const Shape& found = stored->second.shape; in_head(spec.name) && found.rank() > 0) {
      head_problem = fmt::format("was made for {} classes, not {}", found[0], wanted[0]);
    } else {
      const bool stem = &spec == &table.specs().front();
      refuse("its {} has the shape {}, not {}{}", spec.name, to_string(found), to_string(wanted),
             stem ? "; model.in_channels must be what it was trained with" : "");
    }
  }
  for (const auto& [name, tensor] : file_.tensors()) {
    const StateSpec* spec = table.find(name);
    if (spec == nullptr || spec->role == StateRole::kOptimizer) refuse("it has {}, which the model lacks", name);
  }
  if (head_problem.empty()) return;
  std::erase_if(names_, in_head);
  warning_ = fmt::format("the head ({}) of {} {}, so it starts afresh", head, file_.path().string(), head_problem);
}

void InitialWeights::load(State& state) const {
  for (const std::string& name : names_) {
    const std::vector<float> values = file_.read(name, state.table().find(name)->stored_shape());
    if (!all_finite(values)) refuse("{}: {} in {} has values that are not finite", kField, name, file_.path().string());
    state.write(name, values);
  }
}

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace traind
