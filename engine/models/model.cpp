#include "engine/models/model.h"

#include <fmt/format.h>
#include <strings.h>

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
  // Another family's name is no misspelling of one of these.
  const std::string guess = nearest(name, names);
  const bool is_close = strncasecmp(std::string(name).c_str(), guess.c_str(), 2) == 0;
  refuse("the model {:?} is unknown or not supported yet{} The models are {}", name,
         is_close ? fmt::format("; did you mean {:?}?", guess) : ".", fmt::join(names, ", "));
}

}  // namespace traind
