#include "worker/spec/job_model.h"

#include <algorithm>

#include "worker/onnx/graph_model.h"
#include "worker/spec/data_defaults.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kUploadScheme = "upload://";

onnx::UserGraph open_upload(const std::string& address, const Sources& sources) {
  const std::string name = address.substr(kUploadScheme.size());
  const fs::path shelf = fs::path(sources.folders.cache()) / "uploads";
  const bool is_plain = std::ranges::all_of(name, [](unsigned char letter) { return std::isalnum(letter) != 0; });
  if (std::error_code unreadable; !is_plain || !fs::exists(shelf / (name + ".onnx"), unreadable)) {
    refuse("there is no such upload; one is kept for a day");
  }
  return onnx::UserGraph::open(DataRoots({shelf}), shelf / (name + ".onnx"));
}

onnx::UserGraph open_graph(const std::string& name, const Sources& sources) {
  const fs::path copy = sources.folders.model();
  if (!sources.is_submission) return onnx::UserGraph::open_kept(copy);
  const onnx::UserGraph graph =
      name.starts_with(kUploadScheme) ? open_upload(name, sources) : onnx::UserGraph::open(sources.roots, name);
  if (!copy.empty() && !fs::exists(copy)) graph.keep(copy);
  return graph;
}

// For a JobSpec or a PhaseSpec.
template <typename Spec>
std::vector<int64_t> given_extents(const Spec& spec) {
  return spec.has_size() ? std::vector<int64_t>{spec.size()}
                         : std::vector<int64_t>(spec.shape().begin(), spec.shape().end());
}

}  // namespace

std::shared_ptr<const Model> open_model(v1::JobSpec& spec, const Sources& sources, Warnings& warnings) {
  v1::ModelSpec& model = *spec.mutable_model();
  if (model.has_name() && model.has_onnx()) refuse("model.name and model.onnx are two models; give only one");
  if (model.has_name()) return about("model.name", [&] { return std::make_shared<Model>(find_model(model.name())); });
  if (!model.has_onnx()) refuse("model.name is required, such as \"resnet18\"; or else model.onnx");

  const bool is_upload = model.onnx().starts_with(kUploadScheme);
  if (!is_upload) model.set_onnx(absolute_path(sources.base, model.onnx()));
  std::vector<int64_t> extents = spec.phases().empty() ? std::vector<int64_t>() : given_extents(spec.phases(0));
  if (extents.empty()) extents = given_extents(spec);
  return about(fmt::format("model.onnx: {}", model.onnx()), [&] {
    const onnx::UserGraph graph = open_graph(model.onnx(), sources);
    warnings.insert(warnings.end(), graph.warnings().begin(), graph.warnings().end());
    const std::string name = is_upload ? "the uploaded model" : fs::path(model.onnx()).filename().string();
    return std::make_shared<Model>(onnx::model_of(graph, name, extents));
  });
}

}  // namespace traind
