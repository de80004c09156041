#include "worker/artifacts/weights_file.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "base/error.h"
#include "proto/json.h"
#include "worker/artifacts/hub.h"
#include "worker/artifacts/transformers.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

std::shared_ptr<WeightsFile> read_header(const std::string& name, File file) {
  auto weights = std::make_shared<WeightsFile>(WeightsFile{name, SafetensorsReader(std::move(file))});
  Metadata metadata = weights->reader.metadata();
  // Other programs may use the same keys for other things.
  weights->written_by_traind = metadata["producer"] == "traind";
  if (!weights->written_by_traind) return weights;
  if (metadata["architecture"] != "onnx") weights->architecture = metadata["architecture"];
  weights->global_pool = metadata["global_pool"];
  weights->trained_on_arrays = metadata["trained_on"] == "arrays";
  if (weights->trained_on_arrays) {
    weights->warning = fmt::format(
        "the preprocessing of {} is not known, as it was trained on arrays; check data.mean and data.std", name);
  }
  try {
    if (metadata.contains("classes")) Json::parse(metadata["classes"]).get_to(weights->classes);
    if (metadata.contains("preprocessing")) from_json(metadata["preprocessing"], weights->preprocessing);
    if (metadata.contains("network")) from_json(metadata["network"], weights->network);
  } catch (const std::exception& error) {
    refuse("the metadata of {} is malformed: {}", name, error.what());
  }
  weights->task = stored_task(metadata["task"], weights->classes);
  return weights;
}

std::string text_in(const Json& object, const char* key, const std::string& otherwise) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : otherwise;
}

void read_timm_network(const Json& config, WeightsFile& weights) {
  // A job sets these itself, or they show in the tensors' shapes.
  static const std::set<std::string> kHarmless{"drop_path_rate", "drop_rate", "dynamic_img_size", "global_pool",
                                               "img_size",       "in_chans",  "num_classes",      "zero_init_last"};
  weights.architecture = text_in(config, "architecture", weights.architecture);
  weights.global_pool = text_in(config, "global_pool", "");
  const auto arguments = config.find("model_args");
  if (arguments == config.end() || !arguments->is_object()) return;
  weights.global_pool = text_in(*arguments, "global_pool", weights.global_pool);
  for (const auto& [name, value] : arguments->items()) {
    if (!kHarmless.contains(name)) weights.changed_arguments.push_back(name);
  }
}

// timm nests these keys in "pretrained_cfg"; older repositories have them at the top.
void read_timm_config(const Json& config, WeightsFile& weights) {
  const Json& trained = config.contains("pretrained_cfg") ? config["pretrained_cfg"] : config;
  read_timm_network(config, weights);
  internal::Preprocessing& preprocessing = weights.preprocessing;
  for (const int extent : trained.value("input_size", std::vector<int>())) preprocessing.add_input_size(extent);
  for (const double mean : trained.value("mean", std::vector<double>())) preprocessing.add_mean(mean);
  for (const double std : trained.value("std", std::vector<double>())) preprocessing.add_std(std);
  preprocessing.set_interpolation(trained.value("interpolation", ""));
  preprocessing.set_crop_pct(trained.value("crop_pct", 0.0));
  if (text_in(trained, "crop_mode", "") == "squash") preprocessing.set_crop_mode("squash");
  if (const auto names = config.find("label_names"); names != config.end() && names->is_array()) {
    names->get_to(weights.classes);
  }
}

// What lies beside a model's weights, on the hub or in its folder.
struct Configs {
  std::optional<File> model;
  std::optional<File> preprocessor;
  std::string why_no_model = "it has no config.json";
};

void read_transformers_configs(const ConfigFile& config, const Configs& configs, TensorNames names,
                               WeightsFile& weights) {
  const std::string type = transformers_type(config);
  if (names == TensorNames::kBuiltIn) {
    read_transformers_network(config, weights);
    rename_as_in_timm(type, weights.reader);
  }
  if (!is_built_in_type(type)) return;
  read_transformers_labels(config, weights);
  if (configs.preprocessor) {
    read_transformers_preprocessing(config, ConfigFile(kPreprocessorFile, *configs.preprocessor), weights);
  } else {
    weights.differences.emplace_back("it comes without a preprocessor_config.json; check size, data.mean and data.std");
  }
}

void read_configs(const Configs& configs, TensorNames names, WeightsFile& weights) {
  if (!configs.model) {
    if (names == TensorNames::kBuiltIn && has_transformers_names(weights.reader)) {
      refuse("{} has Transformers' names, which need its config.json, and {}", weights.name, configs.why_no_model);
    }
    weights.warning = fmt::format("the preprocessing of {} is not known, as {}; check data.mean and data.std",
                                  weights.name, configs.why_no_model);
    return;
  }
  about(weights.name, [&] {
    const ConfigFile config(kConfigFile, *configs.model);
    if (!transformers_type(config).empty()) return read_transformers_configs(config, configs, names, weights);
    try {
      read_timm_config(config.json(), weights);
    } catch (const Json::exception& error) {
      refuse("its config.json is not as timm writes them: {}", error.what());
    }
  });
}

std::shared_ptr<const WeightsFile> open_hub_weights(const std::string& address, TensorNames names) {
  const HubModel model = fetch_from_hub(address);
  const std::shared_ptr<WeightsFile> weights = read_header(address, File::open(model.weights, O_RDONLY));
  if (weights->written_by_traind) return weights;
  // timm caches no config. Its own repositories are named ARCHITECTURE.TAG.
  if (std::smatch parts; std::regex_search(address, parts, std::regex("^hf://timm/([^.@]+)[.]"))) {
    weights->architecture = parts[1];
  }
  const auto open = [](const fs::path& path) {
    return path.empty() ? std::nullopt : std::optional(File::open(path, O_RDONLY));
  };
  read_configs({open(model.config), open(model.preprocessor), model.why_no_config}, names, *weights);
  return weights;
}

std::shared_ptr<const WeightsFile> open_folder_weights(const fs::path& folder, const DataRoots& roots,
                                                       TensorNames names) {
  const auto open = [&](const char* name) -> std::optional<File> {
    try {
      return roots.open(folder / name);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound) throw;
      return std::nullopt;
    }
  };
  std::optional<File> file = open(kModelFile);
  if (!file) refuse("the folder {} has no {}, and no other format is read", folder.string(), kModelFile);
  const std::shared_ptr<WeightsFile> weights = read_header(folder, std::move(*file));
  if (!weights->written_by_traind) read_configs({open(kConfigFile), open(kPreprocessorFile)}, names, *weights);
  return weights;
}

}  // namespace

std::optional<int64_t> WeightsFile::outputs(const std::string& head) const {
  const auto found = reader.tensors().find(head + ".weight");
  if (found == reader.tensors().end() || found->second.shape.rank() == 0) return std::nullopt;
  return found->second.shape[0];
}

std::string stored_task(const std::string& stated, const std::vector<std::string>& classes) {
  return stated.empty() && classes.empty() ? "regress" : stated;
}

std::string built_in_name(const WeightsFile& weights) {
  constexpr size_t kLongestName = 128;  // A regular expression recurses over its text.
  // DeiT is the same network as ViT, and position embeddings are resampled to any size.
  return std::regex_replace(weights.architecture.substr(0, kLongestName),
                            std::regex("^(?:vit|deit)(_[a-z]+_patch16)_[0-9]{3}$"), "vit$1_224");
}

void check_architecture(const WeightsFile& weights, const std::string& name, std::string_view field) {
  const std::string same = built_in_name(weights);
  if (!same.empty() && same != name) {
    refuse(
        "model.weights: {} is for the architecture {}, and {} is {}; name that model if it is built in, or "
        "else export it to ONNX",
        weights.name, weights.architecture, field, name);
  }
  if (!weights.changed_arguments.empty()) {
    refuse(
        "model.weights: the config of {} changes its {} with the model_args {}, which traind's lacks; export it to "
        "ONNX",
        weights.name, name, fmt::join(weights.changed_arguments, ", "));
  }
}

std::shared_ptr<const WeightsFile> open_weights(const std::string& name, const DataRoots& roots, TensorNames names) {
  if (name.starts_with(kHubScheme)) return open_hub_weights(name, names);
  if (roots.is_folder(name)) return open_folder_weights(name, roots, names);
  std::shared_ptr<const WeightsFile> weights = read_header(name, roots.open(name));
  if (names == TensorNames::kBuiltIn && has_transformers_names(weights->reader)) {
    refuse("{} has Transformers' names, which need its config.json; name the folder that has both", name);
  }
  return weights;
}

std::shared_ptr<const WeightsFile> open_checkpoint_weights(const std::string& name,
                                                           const std::filesystem::path& folder) {
  return read_header(name, File::open(folder / kModelFile, O_RDONLY));
}

Metadata model_metadata(const v1::JobSpec& job, const std::vector<std::string>& classes,
                        const internal::Preprocessing& preprocessing) {
  const v1::ModelSpec& model = job.model();
  Metadata metadata{{"format", "pt"},
                    {"task", job.task()},
                    {"producer", "traind"},
                    {"architecture", model.has_onnx() ? "onnx" : model.name()},
                    {"num_classes", std::to_string(model.num_classes())},
                    {"classes", Json(classes).dump()},
                    {"preprocessing", to_json(preprocessing)}};
  if (model.has_global_pool()) metadata["global_pool"] = model.global_pool();
  if (!model.filters().empty())
    metadata["filters"] = Json(std::vector(model.filters().begin(), model.filters().end())).dump();
  if (model.has_strides() || model.has_backbone() || model.has_layer_norm_eps()) {
    v1::ModelSpec network;
    *network.mutable_filters() = model.filters();
    if (model.has_strides()) *network.mutable_strides() = model.strides();
    if (model.has_kernels()) *network.mutable_kernels() = model.kernels();
    if (model.has_backbone()) network.set_backbone(model.backbone());
    if (model.has_norm()) network.set_norm(model.norm());
    if (model.has_deep_supervision()) network.set_deep_supervision(model.deep_supervision());
    *network.mutable_pyramid() = model.pyramid();
    if (model.has_layer_norm_eps()) network.set_layer_norm_eps(model.layer_norm_eps());
    if (model.has_position_antialias()) network.set_position_antialias(model.position_antialias());
    *network.mutable_position_grid() = model.position_grid();
    metadata["network"] = to_json(network);
  }
  return metadata;
}

}  // namespace traind
