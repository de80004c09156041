#include "engine/models/model.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/text.h"
#include "engine/models/resnet.h"

namespace traind {

const std::vector<Model>& built_in_models() {
  static const std::vector<Model> models = resnet_family();
  return models;
}

const Model& find_model(std::string_view name) {
  std::vector<std::string> names;
  for (const Model& model : built_in_models()) {
    if (model.name == name) return model;
    names.push_back(model.name);
  }
  refuse("unknown or unsupported model \"{}\"; did you mean \"{}\"? The models are {}", name, nearest(name, names),
         fmt::join(names, ", "));
}

}  // namespace traind
