#include "worker/artifacts/weights_file.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "base/error.h"
#include "proto/json.h"
#include "worker/artifacts/hub.h"

namespace traind {
namespace {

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

std::shared_ptr<const WeightsFile> open_hub_weights(const std::string& address) {
  const HubModel model = fetch_from_hub(address);
  const std::shared_ptr<WeightsFile> weights = read_header(address, File::open(model.weights, O_RDONLY));
  if (weights->written_by_traind) return weights;
  // timm caches no config. Its own repositories are named ARCHITECTURE.TAG.
  if (std::smatch parts; std::regex_search(address, parts, std::regex("^hf://timm/([^.@]+)[.]"))) {
    weights->architecture = parts[1];
  }
  if (model.config.empty()) {
    weights->warning = fmt::format("the preprocessing of {} is not known, as {}; check data.mean and data.std", address,
                                   model.why_no_config);
    return weights;
  }
  try {
    read_timm_config(Json::parse(File::open(model.config, O_RDONLY).read_all()), *weights);
  } catch (const Json::exception& error) {
    refuse("the config.json of {} is not as timm writes them: {}", address, error.what());
  }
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

void check_architecture(const WeightsFile& weights, const std::string& name, std::string_view field) {
  // DeiT is the same network as ViT, and position embeddings are resampled to any size.
  const std::string same =
      std::regex_replace(weights.architecture, std::regex("^(?:vit|deit)(_[a-z]+_patch16)_[0-9]{3}$"), "vit$1_224");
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

std::shared_ptr<const WeightsFile> open_weights(const std::string& name, const DataRoots& roots,
                                                TensorNames /*names*/) {
  if (name.starts_with(kHubScheme)) return open_hub_weights(name);
  return read_header(name, roots.open(name));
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
  if (model.has_strides() || model.has_backbone()) {
    v1::ModelSpec network;
    *network.mutable_filters() = model.filters();
    if (model.has_strides()) *network.mutable_strides() = model.strides();
    if (model.has_kernels()) *network.mutable_kernels() = model.kernels();
    if (model.has_backbone()) network.set_backbone(model.backbone());
    if (model.has_norm()) network.set_norm(model.norm());
    if (model.has_deep_supervision()) network.set_deep_supervision(model.deep_supervision());
    *network.mutable_pyramid() = model.pyramid();
    metadata["network"] = to_json(network);
  }
  return metadata;
}

}  // namespace traind
