#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "worker/artifacts/transformers.h"

namespace traind {
namespace {

using Json = nlohmann::json;

// By model_type. `defaults` has each key that changes what the model computes, with the value that Transformers assumes
// without it. Each of the `models` is a built-in one, and lists where it differs from that.
const Json& families() {
  static const Json table = Json::parse(R"({
    "vit": {
      "defaults": {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
                   "patch_size": 16, "hidden_act": "gelu", "qkv_bias": true},
      "models": {
        "vit_tiny_patch16_224": {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768},
        "vit_small_patch16_224": {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536},
        "vit_base_patch16_224": {},
        "vit_large_patch16_224": {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096,
                                  "num_hidden_layers": 24}}},
    "dinov2": {
      "defaults": {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "mlp_ratio": 4,
                   "patch_size": 14, "hidden_act": "gelu", "qkv_bias": true, "use_swiglu_ffn": false},
      "models": {
        "vit_small_patch14_dinov2": {"hidden_size": 384, "num_attention_heads": 6},
        "vit_base_patch14_dinov2": {},
        "vit_large_patch14_dinov2": {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 24}}},
    "resnet": {
      "defaults": {"layer_type": "bottleneck", "depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048],
                   "embedding_size": 64, "hidden_act": "relu", "downsample_in_first_stage": false,
                   "downsample_in_bottleneck": false},
      "models": {
        "resnet18": {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]},
        "resnet34": {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]},
        "resnet50": {},
        "resnet101": {"depths": [3, 4, 23, 3]},
        "resnet152": {"depths": [3, 8, 36, 3]}}},
    "convnext": {
      "defaults": {"depths": [3, 3, 9, 3], "hidden_sizes": [96, 192, 384, 768], "num_stages": 4, "patch_size": 4,
                   "hidden_act": "gelu"},
      "models": {
        "convnext_tiny": {},
        "convnext_small": {"depths": [3, 3, 27, 3]},
        "convnext_base": {"depths": [3, 3, 27, 3], "hidden_sizes": [128, 256, 512, 1024]}}}})");
  return table;
}

// The key's value, in the spelling of families().
Json setting(const ConfigFile& config, const std::string& key, const Json& usual) {
  const Json value = config.has(key) ? config.json()[key] : usual;
  if (key == "patch_size" && value.is_array() && value.size() == 2 && value[0] == value[1]) return value[0];
  return value == "gelu_python" ? Json("gelu") : value;
}

std::string built_in_model(const ConfigFile& config, const Json& family) {
  std::string nearest;
  std::vector<std::string> fewest;
  for (const auto& [name, own] : family["models"].items()) {
    std::vector<std::string> differences;
    for (const auto& [key, usual] : family["defaults"].items()) {
      const Json given = setting(config, key, usual);
      const Json wanted = own.value(key, usual);
      if (given != wanted) differences.push_back(fmt::format("{} is {}, not {}", key, brief(given), brief(wanted)));
    }
    if (differences.empty()) return name;
    if (!nearest.empty() && differences.size() >= fewest.size()) continue;
    nearest = name;
    fewest = std::move(differences);
  }
  refuse("its config.json differs from the nearest built-in model, {}: {}; export it to ONNX", nearest,
         fmt::join(fewest, "; "));
}

void refuse_extensions(const ConfigFile& config) {
  for (const char* key : {"auto_map", "pruned_heads", "quantization_config"}) {
    if (config.has(key) && !config.json()[key].empty()) {
      refuse("its config.json has {}, which no built-in model follows; export it to ONNX", key);
    }
  }
  if (config.number("layer_scale_init_value", 1) <= 0) {
    config.refuse_value("layer_scale_init_value", "positive, as the built-in ConvNeXts have layer scales");
  }
}

void read_vit_options(const ConfigFile& config, int patch, WeightsFile& weights) {
  weights.network.set_position_antialias(false);
  // Only a grid that is not square cannot be told from its number of cells.
  if (const Json size = config.json().value("image_size", Json()); size.is_array()) {
    const auto is_side = [](const Json& side) { return side.is_number_unsigned() && side <= INT32_MAX; };
    if (size.size() != 2 || !std::ranges::all_of(size, is_side)) config.refuse_value("image_size", "one or two sides");
    for (const Json& side : size) weights.network.add_position_grid(side.get<int>() / patch);
  }
  for (const char* key : {"hidden_dropout_prob", "attention_probs_dropout_prob"}) {
    if (config.number(key, 0) == 0) continue;
    weights.differences.push_back(fmt::format("its {} is not used in training, as a built-in ViT has none", key));
  }
}

}  // namespace

std::string transformers_type(const ConfigFile& config) {
  return config.has("architecture") ? "" : config.text("model_type", "");
}

bool is_built_in_type(std::string_view type) { return families().contains(type); }

void read_transformers_network(const ConfigFile& config, WeightsFile& weights) {
  const std::string type = transformers_type(config);
  if (!is_built_in_type(type)) {
    config.refuse_value("model_type", "vit, dinov2, resnet or convnext for a built-in model; export others to ONNX");
  }
  const Json& family = families()[type];
  refuse_extensions(config);
  weights.architecture = built_in_model(config, family);
  if (type != "resnet") {
    weights.network.set_layer_norm_eps(config.number("layer_norm_eps", type == "dinov2" ? 1e-6 : 1e-12));
  }
  if (type == "vit" || type == "dinov2") read_vit_options(config, family["defaults"]["patch_size"], weights);
  if (type == "dinov2" && weights.has("classifier.weight")) weights.global_pool = "cattokenavg";
  if (const double rate = config.number("drop_path_rate", 0); rate != 0) {
    weights.differences.push_back(fmt::format("its drop_path_rate of {} is left to model.drop_path_rate", rate));
  }
}

void read_transformers_labels(const ConfigFile& config, WeightsFile& weights) {
  const std::string problem = config.text("problem_type", "");
  if (problem == "single_label_classification") weights.task = "classify";
  if (problem == "multi_label_classification") weights.task = "multilabel";
  if (problem == "regression") weights.task = "regress";
  if (!config.has("id2label")) return;
  const Json& labels = config.json()["id2label"];
  for (size_t id = 0; id < labels.size(); ++id) {
    const auto label = labels.find(std::to_string(id));
    if (label == labels.end() || !label->is_primitive() || label->is_null()) {
      config.refuse_value("id2label", fmt::format("a name for each number from 0, and it has none for {}", id));
    }
    weights.classes.push_back(label->is_string() ? label->get<std::string>() : label->dump());
  }
}

}  // namespace traind
