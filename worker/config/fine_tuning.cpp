#include "worker/config/fine_tuning.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "worker/artifacts/hub.h"
#include "worker/config/step_config.h"
#include "worker/onnx/weight_summary.h"

namespace traind {
namespace {

// Adam moves each weight by about the rate in a step, whatever its gradient. So the rate that a trained network bears
// is a share of the size of its weights, which differs tenfold between published models. Batch norms re-centre and
// re-scale what every layer gives, so their networks bear more.
constexpr double kShareOfWeight = 1e-3;
constexpr double kShareWithBatchNorms = 5e-3;
// For optimisers whose steps follow the gradient's size.
constexpr double kShareOfUsualRate = 0.1;

double to_one_digit(double value) {
  const double scale = std::pow(10, -std::floor(std::log10(value)));
  return std::round(value * scale) / scale;
}

// Grey photos get the mean over the colours.
std::vector<double> for_channels(const std::vector<double>& values, int64_t channels) {
  if (std::ssize(values) == channels || values.size() == 1) return values;
  const double mean = std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
  return {std::round(mean * 1000) / 1000};
}

std::vector<WeightSummary> starting_weights(const Model& model, const WeightsFile* file) {
  std::vector<WeightSummary> weights = model.imported.weights;
  for (WeightSummary& weight : weights) {
    if (file == nullptr || !file->has(weight.name)) continue;
    onnx::measure(file->reader.read(weight.name, file->reader.tensors().at(weight.name).shape), weight);
  }
  return weights;
}

// Whether model.freeze leaves only the head to train, and vectors such as a norm's.
bool has_frozen_trunk(const v1::ModelSpec& spec, const Model& model) {
  if (spec.freeze().empty()) return false;
  StateTable table;
  prediction_graph(default_step(model, {.num_classes = 2}, {DType::kF32, model.batch_shape(1, model.default_size, 3)}),
                   table);
  const Freezing freezing = freezing_of(spec);
  return std::ranges::all_of(table.specs(), [&](const StateSpec& tensor) {
    return tensor.shape.rank() < 2 || tensor.name == model.head + ".weight" || freezing.covers(tensor.name);
  });
}

int64_t count_known(const WeightsFile& weights, const std::vector<std::string>& names) {
  const std::set<std::string_view> known(weights.classes.begin(), weights.classes.end());
  return std::ranges::count_if(names, [&](const std::string& name) { return known.contains(name); });
}

}  // namespace

bool looks_pretrained(const std::vector<WeightSummary>& weights) {
  return 3 * std::ranges::count(weights, true, &WeightSummary::looks_trained) > std::ssize(weights);
}

double fine_tuning_lr(const v1::JobSpec& spec, const Model& model, const WeightsFile* file, double usual) {
  const std::vector<WeightSummary> weights = starting_weights(model, file);
  const bool can_tell = looks_pretrained(weights);
  if (!(spec.model().has_pretrained() ? spec.model().pretrained() : can_tell)) return usual;
  const Freezing freezing = freezing_of(spec.model());
  std::vector<double> sizes;
  for (const WeightSummary& weight : weights) {
    const bool is_trained = !weight.is_frozen && !freezing.covers(weight.name) && weight.name != model.head + ".weight";
    if (is_trained && weight.rms > 0 && (weight.looks_trained || !can_tell)) sizes.push_back(weight.rms);
  }
  if (sizes.empty()) return usual;  // Only new layers are trained.
  if (spec.optimizer().name() != "adamw") return usual * kShareOfUsualRate;
  const auto median = sizes.begin() + std::ssize(sizes) / 2;
  std::ranges::nth_element(sizes, median);
  return std::min(usual,
                  to_one_digit(*median * (model.imported.is_scale_invariant ? kShareWithBatchNorms : kShareOfWeight)));
}

std::optional<double> layer_normed_lr(const v1::ModelSpec& spec, const Model& model) {
  // No batch norm undoes what a large step does to these networks. New layers have nothing to lose, and far to go.
  constexpr double kForTrainedLayers = 1e-4;
  constexpr double kForBoth = 3e-4;
  constexpr double kForNewLayers = 1e-3;
  if (!spec.has_weights()) return std::nullopt;
  if (model.features.has_layer_norms) return has_frozen_trunk(spec, model) ? kForNewLayers : kForTrainedLayers;
  if (!model.features.backbone || !spec.has_backbone() || !find_backbone(spec.backbone()).features.has_layer_norms) {
    return std::nullopt;
  }
  return freezing_of(spec).covers(kBackboneModule) ? kForNewLayers : kForBoth;
}

bool has_head_of_other_task(const Recipe& recipe, const TaskDef& task, const std::vector<std::string>& names) {
  const WeightsFile& weights = *recipe.weights;
  // A job that trains nothing can only want its weights as they are.
  if (recipe.spec.has_max_steps() && recipe.spec.max_steps() == 0) return false;
  if (task.has_own_loss()) return false;
  if (!weights.task.empty()) return weights.task != task.name;
  if (weights.written_by_traind) return !task.has_exclusive_classes;
  // The hub's models are classifiers, unless they name the job's outputs. A user's own file was made for this job.
  return !task.has_exclusive_classes && weights.name.starts_with(kHubScheme) && count_known(weights, names) == 0;
}

bool keeps_whole_head(const Recipe& recipe, const TaskDef& task, const std::vector<std::string>& names) {
  if (!recipe.weights || has_head_of_other_task(recipe, task, names)) return false;
  const WeightsFile& weights = *recipe.weights;
  const int64_t outputs = recipe.spec.model().num_classes();
  const std::optional<int64_t> stored = weights.outputs(recipe.model().head);
  if (!stored || !weights.has(recipe.model().head + ".bias")) return false;
  if (const int64_t known = count_known(weights, names); known > 0) return known == outputs;
  return stored == outputs && (!weights.written_by_traind || weights.classes == names);
}

Normalisation usual_normalisation(const v1::ModelSpec& spec, const Model& model) {
  const Model fresh{};
  const Model& source = fine_tunes(spec) ? model : fresh;
  return {for_channels(source.mean, spec.in_channels()), for_channels(source.std, spec.in_channels())};
}

}  // namespace traind
