#include "worker/config/job_model.h"

#include <sys/mman.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/upload_uri.h"
#include "proto/json.h"
#include "worker/config/data_defaults.h"
#include "worker/config/fine_tuning.h"
#include "worker/config/step_config.h"
#include "worker/onnx/graph_model.h"
#include "worker/onnx/weight_summary.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// UploadModel's answer has no file's name.
bool is_uploaded_model(const std::string& path) {
  return path.starts_with(kUploadScheme) && path.find('/', kUploadScheme.size()) == std::string::npos;
}

onnx::UserGraph open_graph(const v1::ModelSpec& model, const Locations& locations, Warnings& warnings,
                           GraphFacts* facts) {
  const std::string& name = model.onnx();
  const fs::path copy = locations.folders.model();
  if (!locations.is_submission) return onnx::UserGraph::open_kept(copy);
  onnx::UserGraph graph =
      onnx::UserGraph::open(locations.roots, is_uploaded_model(name) ? name + "/" + kUploadedModelFile : name);
  if (!graph.folding().empty() && !model.allow_folded()) {
    refuse("{}. To train the folded graph as it stands, set model.allow_folded", graph.folding());
  }
  warnings.insert(warnings.end(), graph.warnings().begin(), graph.warnings().end());
  if (facts != nullptr) facts->other_outputs = graph.other_outputs();
  if (copy.empty() || fs::exists(copy)) return graph;
  onnx::UserGraph(std::move(graph)).keep(copy);
  return onnx::UserGraph::open_kept(copy);
}

// The Python client and `export` both record how a graph's weights were trained.
void take_normalisation(const onnx::UserGraph& graph, Model& model) {
  internal::Preprocessing trained;
  try {
    from_json(graph.metadata("preprocessing"), trained);
  } catch (const Error&) {
    return;  // Other programs may use the key for other things.
  }
  if (trained.mean().empty() || trained.std().empty()) return;
  model.mean.assign(trained.mean().begin(), trained.mean().end());
  model.std.assign(trained.std().begin(), trained.std().end());
}

SafetensorsReader reader_of_nothing() {
  File file(::memfd_create("no tensors", MFD_CLOEXEC), "no tensors");
  file.write(std::as_bytes(std::span(std::string_view("\2\0\0\0\0\0\0\0{}", 10))));
  return SafetensorsReader(std::move(file));
}

std::shared_ptr<const WeightsFile> exported_facts(const onnx::UserGraph& graph, const std::string& name) {
  if (graph.metadata("classes").empty()) return nullptr;
  const auto facts = std::make_shared<WeightsFile>(WeightsFile{name, reader_of_nothing()});
  try {
    nlohmann::json::parse(graph.metadata("classes")).get_to(facts->classes);
    from_json(graph.metadata("preprocessing"), facts->preprocessing);
  } catch (const std::exception&) {
    return nullptr;  // Other programs may use the keys for other things.
  }
  facts->written_by_traind = true;
  facts->task = stored_task(graph.metadata("task"), facts->classes);
  facts->trained_on_arrays = graph.metadata("trained_on") == "arrays";
  return facts;
}

// For a JobSpec or a PhaseSpec.
template <typename Spec>
std::vector<int64_t> given_extents(const Spec& spec) {
  return spec.has_size() ? std::vector<int64_t>{spec.size()}
                         : std::vector<int64_t>(spec.shape().begin(), spec.shape().end());
}

// For a model that takes images and volumes alike.
int axes_of_samples(v1::JobSpec& job, const Locations& locations) {
  const FormatDef& format = resolve_format(job, locations);
  if (format.spatial_axes > 0) return format.spatial_axes;
  if (const std::vector<Dims> strides = model_options(job.model()).strides; !strides.empty()) return strides[0].rank();
  if (!job.shape().empty()) return job.shape_size() == 3 ? 3 : 2;
  if (format.survey == nullptr || !locations.is_submission) return 2;
  const auto found = about(
      "data.train", [&] { return format.survey(locations.roots, absolute_path(locations.base, job.data().train())); });
  return found && !found->extents.empty() ? 3 : 2;
}

}  // namespace

std::shared_ptr<const WeightsFile> starting_weights(const v1::JobSpec& job, const Locations& locations) {
  if (!locations.own_checkpoint.empty()) return open_checkpoint_weights("the checkpoint", locations.own_checkpoint);
  const bool resumes = job.has_resume_from();
  if (!resumes && !job.model().has_weights()) return nullptr;
  const std::string& name = resumes ? job.resume_from() : job.model().weights();
  const std::string& folder = resumes ? locations.folders.resume_from() : locations.folders.weights();
  return about(resumes ? "resume_from" : "model.weights", [&] {
    if (!name.starts_with("job://"))
      return open_weights(name, locations.roots, job.model().has_onnx() ? TensorNames::kStored : TensorNames::kBuiltIn);
    if (folder.empty()) refuse("there is no checkpoint {}", name);
    return open_checkpoint_weights(name, folder);
  });
}

std::shared_ptr<const Model> open_model(v1::JobSpec& spec, const Locations& locations, Warnings& warnings,
                                        GraphFacts* facts) {
  v1::ModelSpec& model = *spec.mutable_model();
  if (model.has_name() && model.has_onnx()) refuse("model.name and model.onnx are two models; give only one");
  if (model.has_name()) {
    drop_field(model, "model.", "pretrained", !model.pretrained(), "a built-in model is pretrained by model.weights",
               warnings);
    drop_field(model, "model.", "allow_folded", true, "it is for model.onnx", warnings);
    const auto built = about("model.name", [&] { return std::make_shared<Model>(find_model(model.name())); });
    if (built->features.is_unet) built->spatial_axes = axes_of_samples(spec, locations);
    return built;
  }
  if (!model.has_onnx())
    refuse("model.name is required, such as \"resnet18\"; or else model.onnx, or model.weights that name it");

  model.set_onnx(absolute_path(locations.base, model.onnx()));
  const bool is_upload = is_uploaded_model(model.onnx());
  std::vector<int64_t> extents = spec.phases().empty() ? std::vector<int64_t>() : given_extents(spec.phases(0));
  if (extents.empty()) extents = given_extents(spec);
  return about(fmt::format("model.onnx: {}", model.onnx()), [&] {
    const onnx::UserGraph graph = open_graph(model, locations, warnings, facts);
    const std::string name = is_upload ? "the uploaded model" : fs::path(model.onnx()).filename().string();
    const auto result = std::make_shared<Model>(onnx::model_of(graph, name, extents));
    if (facts != nullptr) facts->exported = exported_facts(graph, name);
    if (!locations.is_submission) return result;
    take_normalisation(graph, *result);
    result->imported.weights = onnx::summarise_weights(graph.module());
    if (!model.has_pretrained() && !model.has_weights()) {
      model.set_pretrained(looks_pretrained(result->imported.weights));
    }
    return result;
  });
}

}  // namespace traind
