#include "engine/models/model.h"

#include <fmt/format.h>
#include <strings.h>

#include "base/error.h"
#include "base/text.h"
#include "engine/models/families.h"
#include "engine/ops/elementwise.h"

namespace traind {

ModelOptions Model::resolve(ModelOptions options) const {
  const auto expect_feature = [&](std::string_view option, bool is_given, bool is_known) {
    if (is_given && !is_known) refuse("model.{0}: {1} has no such option; remove {0}", option, name);
  };
  expect_feature("zero_init_last", options.zero_init_last.value_or(false), features.zero_init_last);
  expect_feature("drop_rate", options.drop_rate != 0, features.drop_rate);
  expect_feature("drop_path_rate", options.drop_path_rate != 0, features.drop_path_rate);
  expect_feature("global_pool", !options.global_pool.empty(), !features.global_pools.empty());
  expect_feature("filters", !options.filters.empty(), !features.filters.empty());
  expect_feature("strides", !options.strides.empty(), features.is_unet);
  expect_feature("kernels", !options.kernels.empty(), features.is_unet);
  expect_feature("deep_supervision", options.deep_supervision.value_or(false), features.is_unet);
  expect_feature("norm", !options.norm.empty(), features.is_unet);
  expect_feature("backbone", !options.backbone.empty(), features.backbone.has_value());
  expect_feature("pyramid", !options.pyramid.empty(), !features.pyramid.empty());
  expect_feature("layer_norm_eps", options.layer_norm_eps.has_value(), features.has_layer_norms);
  expect_feature("position_grid", !options.position_grid.empty(), features.patch > 0);
  expect_feature("position_antialias", options.position_antialias.has_value(), features.patch > 0);
  if (!options.position_grid.empty() && options.position_grid.size() != 2) {
    refuse("model.position_grid must be two numbers, the rows and the columns of patches, such as [14, 14]");
  }

  const std::vector<std::string>& pools = features.global_pools;
  if (!options.global_pool.empty() && std::ranges::count(pools, options.global_pool) == 0) {
    refuse("model.global_pool: {} has no {:?}; it has {}", name, options.global_pool, fmt::join(pools, ", "));
  }
  if (options.global_pool.empty() && !pools.empty()) options.global_pool = pools.front();
  if (features.zero_init_last) options.zero_init_last = options.zero_init_last.value_or(true);
  if (options.filters.empty()) options.filters = features.filters;
  if (options.pyramid.empty()) options.pyramid = features.pyramid;
  if (options.backbone.empty()) options.backbone = features.backbone.value_or("");
  if (features.is_unet) options.deep_supervision = options.deep_supervision.value_or(true);
  if (features.has_layer_norms) options.layer_norm_eps = options.layer_norm_eps.value_or(kLayerNormEpsilon);
  if (features.patch > 0) options.position_antialias = options.position_antialias.value_or(true);
  return options;
}

const std::vector<Model>& built_in_models() {
  static const std::vector<Model> models = [] {
    std::vector<Model> all;
    for (const auto family : {resnet_family, efficientnet_family, densenet_family, convnext_family, vit_family,
                              unet_family, detector_family}) {
      std::ranges::move(family(), std::back_inserter(all));
    }
    return all;
  }();
  return models;
}

const Model& find_model(std::string_view name) {
  std::vector<std::string> names;
  for (const Model& model : built_in_models()) {
    if (model.name == name) return model;
    names.push_back(model.name);
  }
  // Suggests a name only if its first two letters match, so that another family is not taken for a misspelling.
  const std::string guess = nearest(name, names);
  const bool is_close = strncasecmp(std::string(name).c_str(), guess.c_str(), 2) == 0;
  refuse("the model {:?} is unknown{} The models are {}", name,
         is_close ? fmt::format("; did you mean {:?}?", guess) : ".", fmt::join(names, ", "));
}

const Model& find_backbone(std::string_view name) {
  std::vector<std::string> names;
  for (const Model& model : built_in_models()) {
    if (!model.trunk) continue;
    if (model.name == name) return model;
    names.push_back(model.name);
  }
  refuse("model.backbone cannot be {:?}; did you mean {:?}? The backbones are {}", name, nearest(name, names),
         fmt::join(names, ", "));
}

Value layer_scale(const Scope& scope, Value x, double initial) {
  return x * scope.declare({"gamma", {x.shape().back()}, StateRole::kParameter, {.scale = initial}});
}

Values backbone_stages(const Scope& root, Value images, std::string_view backbone) {
  const Model& model = find_backbone(backbone);
  Shape colours = images.shape();
  if (colours.back() == 1) colours.back() = 3;  // Pretrained weights take RGB.
  return model.trunk(root / kBackboneModule, broadcast(images, colours), model.resolve({.num_classes = 1}));
}

}  // namespace traind
