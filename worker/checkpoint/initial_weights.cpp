#include "worker/checkpoint/initial_weights.h"

#include <algorithm>
#include <cmath>

#include "engine/models/positions.h"
#include "worker/config/fine_tuning.h"
#include "worker/config/network_defaults.h"
#include "worker/config/step_config.h"

namespace traind {
namespace {

constexpr const char* kPatchWeight = "patch_embed.proj.weight";

// At its usual scale, a new head's random values outweigh all that a short run adds to them, and the pretrained layers
// are bent to fit that noise. MAE starts its head near zero too.
constexpr float kFreshHeadScale = 0.01F;

bool has_rows_like(const WeightsFile& file, const StateSpec& weight) {
  Shape shape = file.reader.tensors().at(weight.name).shape;
  shape[0] = weight.shape[0];
  return shape == weight.stored_shape();
}

}  // namespace

InitialWeights::InitialWeights(const Recipe& recipe, const StateTable& table)
    : recipe_(recipe), file_(*recipe.weights) {
  for (const auto& [name, tensor] : file_.reader.tensors()) unsettled_.insert(name);
  for (const StateSpec& spec : table.specs()) {
    if (is_in_model(spec)) unsettled_.insert(spec.name);
  }
  for (const std::string& difference : file_.differences) warnings_.push_back(file_.name + ": " + difference);
  about(fmt::format("model.weights: {} does not fit {}", file_.name, recipe.model().name), [&] {
    if (are_backbone_weights(recipe.spec.model(), file_)) return match_backbone(table);
    match_coarser_heads(table);
    match_head(table);
    match_final_norm(table);
    match_positions(table);
    match_carried();
    match_rest(table);
  });
}

void InitialWeights::pass_over(const std::string& module) {
  std::erase_if(unsettled_, [&](const std::string& name) { return name.starts_with(module + "."); });
}

// The file is a classifier's. Its head is left out, and all of the model but its backbone starts afresh.
void InitialWeights::match_backbone(const StateTable& table) {
  const std::string prefix = std::string(kBackboneModule) + ".";
  const std::string& head = find_backbone(recipe_.spec.model().backbone()).head;
  pass_over(head.substr(0, head.find('.')));  // A ConvNeXt keeps its last norm there too.
  for (const StateSpec& spec : table.specs()) {
    unsettled_.erase(spec.name);
    if (!is_in_model(spec) || !spec.name.starts_with(prefix)) continue;
    const std::string source = spec.name.substr(prefix.size());
    unsettled_.erase(source);
    match_tensor(spec, source);
  }
  if (!unsettled_.empty()) refuse("it has {}, which the backbone lacks", *unsettled_.begin());
}

// Only training uses them, so either side may lack them.
void InitialWeights::match_coarser_heads(const StateTable& table) {
  const auto is_on_one_side = [&](const std::string& name) { return !file_.has(name) || table.find(name) == nullptr; };
  std::erase_if(unsettled_,
                [&](const std::string& name) { return name.starts_with(kCoarserHeadsModule) && is_on_one_side(name); });
}

void InitialWeights::match_head(const StateTable& table) {
  const std::string& head = recipe_.model().head;
  const StateSpec* weight = table.find(head + ".weight");
  if (weight == nullptr) return;
  const int64_t wanted = weight->shape[0];
  const std::optional<int64_t> found = file_.outputs(head);
  const bool is_missing = !found || (table.find(head + ".bias") && !file_.has(head + ".bias"));
  const bool is_for_other_task = has_head_of_other_task(recipe_, recipe_.task(), recipe_.output_names);
  RowSources rows;
  if (!is_missing && !is_for_other_task && *found == std::ssize(file_.classes) &&
      wanted == std::ssize(recipe_.output_names) && has_rows_like(file_, *weight)) {
    rows = match_classes(file_.classes, recipe_.output_names);
  }
  const int64_t kept = std::ssize(rows) - std::ranges::count(rows, std::optional<size_t>());
  if (kept == 0) rows.clear();
  // Another program's names for its classes need not be those of the folders.
  const bool has_others = file_.classes != recipe_.output_names && (file_.written_by_traind || kept > 0);
  if (!is_missing && *found == wanted && !has_others && !is_for_other_task) return;

  const std::string problem = is_missing          ? "is missing"
                              : is_for_other_task ? "was made for another task"
                              : *found != wanted  ? fmt::format("was made for {} classes, not {}", *found, wanted)
                                                  : "was made for other classes";
  if (kept < wanted && recipe_.total_steps > 0 && freezing_of(recipe_.spec.model()).covers(weight->name)) {
    refuse("its head ({}) {}, and model.freeze would leave the new one untrained; leave the head out of that", head,
           problem);
  }
  pass_over(head);
  head_rows_ = std::move(rows);
  if (kept == wanted) return;
  warnings_.push_back(
      fmt::format("the head ({}) of {} {}, so {}", head, file_.name, problem,
                  kept == 0 ? "it starts afresh"
                            : fmt::format("{} classes keep their rows, and {} start afresh", kept, wanted - kept)));
}

// A ViT has `norm` before it takes the class token, or `fc_norm` after it averages the patches.
void InitialWeights::match_final_norm(const StateTable& table) {
  for (const auto& [stored, wanted] : {std::pair("norm", "fc_norm"), std::pair("fc_norm", "norm")}) {
    const std::string stored_weight = fmt::format("{}.weight", stored);
    const std::string wanted_weight = fmt::format("{}.weight", wanted);
    if (!file_.has(stored_weight) || file_.has(wanted_weight) || !table.find(wanted_weight)) continue;
    pass_over(stored);
    pass_over(wanted);
    warnings_.push_back(fmt::format("{} was made for another global_pool, so its {} is left out and {} starts afresh",
                                    file_.name, stored, wanted));
  }
}

void InitialWeights::match_positions(const StateTable& table) {
  const StateSpec* positions = table.find(kPositions);
  const StateSpec* patches = table.find(kPatchWeight);
  if (positions == nullptr || patches == nullptr || !file_.has(kPositions)) return;
  const int64_t patch = patches->stored_shape().back();
  const std::optional<Shape> from = stored_position_grid(file_, patch);
  const auto& grid = recipe_.spec.model().position_grid();
  const Shape extents = recipe_.phases.front().train.options.transform.extents();
  const Shape to = grid.empty() ? Shape{extents[0] / patch, extents[1] / patch} : Shape{grid[0], grid[1]};
  if (!from || *from == to) return;
  if (positions->shape != Shape{1, to.count() + 1, file_.reader.tensors().at(kPositions).shape.back()}) return;
  grids_ = {*from, to};
  unsettled_.erase(kPositions);
  warnings_.push_back(fmt::format("the position embeddings ({}) of {} are resampled from {} x {} patches to {} x {}",
                                  kPositions, file_.name, (*from)[0], (*from)[1], to[0], to[1]));
}

void InitialWeights::match_carried() {
  for (const CarriedTensor& tensor : recipe_.model().imported.carried) {
    unsettled_.erase(tensor.name);
    if (!tensor.is_read || !file_.has(tensor.name)) continue;
    const SafetensorsReader::Tensor& stored = file_.reader.tensors().at(tensor.name);
    const bool is_rounded = stored.dtype != tensor.dtype && stored.dtype.find('F') != std::string::npos;
    if (stored.shape == tensor.shape && (is_rounded || file_.reader.read_bytes(tensor.name) == tensor.bytes()))
      continue;
    refuse("its {} differs from the graph's, which has it built in; export the model with these weights", tensor.name);
  }
}

void InitialWeights::match_tensor(const StateSpec& spec, const std::string& source) {
  if (!file_.has(source)) {
    if (spec.role == StateRole::kCounter) return;  // Older files have none, and PyTorch accepts those too.
    refuse("it lacks {}", source);
  }
  const Shape& found = file_.reader.tensors().at(source).shape;
  const Shape wanted = spec.stored_shape();
  if (found != wanted) {
    const bool stem = spec.channels_last && found.rank() == wanted.rank() && found[0] == wanted[0] &&
                      wanted[1] == recipe_.spec.model().in_channels();
    refuse("its {} has the shape {}, not {}{}", source, to_string(found), to_string(wanted),
           stem ? "; model.in_channels must be what it was trained with" : "");
  }
  copied_[spec.name] = source;
}

void InitialWeights::match_rest(const StateTable& table) {
  std::map<std::string, std::string> other_names;  // A file may have tied tensors under any of their names.
  for (const auto& [alias, name] : recipe_.model().imported.tied) {
    if (unsettled_.erase(alias) > 0 && !file_.has(name)) other_names[name] = alias;
  }
  for (const StateSpec& spec : table.specs()) {
    if (!is_in_model(spec) || unsettled_.erase(spec.name) == 0) continue;
    match_tensor(spec, other_names.contains(spec.name) ? other_names.at(spec.name) : spec.name);
  }
  if (!unsettled_.empty()) refuse("it has {}, which the model lacks", *unsettled_.begin());
}

void InitialWeights::load(State& state) const {
  const auto read = [&](const std::string& name) {
    std::vector<float> values = file_.reader.read(name, file_.reader.tensors().at(name).shape);
    if (!all_finite(values)) refuse("model.weights: {} in {} has values that are not finite", name, file_.name);
    return values;
  };
  for (const auto& [name, source] : copied_) state.write(name, read(source));
  if (grids_) {
    const bool antialias = model_options(recipe_.spec.model()).position_antialias.value_or(true);
    state.write(kPositions, resample_positions(read(kPositions), grids_->first, grids_->second, antialias));
  }
  const TargetScale scale = target_scale_of(recipe_.spec);
  for (const std::string& name : {recipe_.model().head + ".weight", recipe_.model().head + ".bias"}) {
    if ((!head_rows_ && !scale) || state.table().find(name) == nullptr) continue;
    std::vector<float> values = state.read(name);
    if (head_rows_) {
      for (float& value : values) value *= kFreshHeadScale;
    }
    if (head_rows_ && !head_rows_->empty()) {
      const std::vector<float> stored = read(name);
      if (stored.size() * head_rows_->size() != values.size() * file_.classes.size()) {
        refuse("model.weights: {} in {} does not fit its {} classes", name, file_.name, file_.classes.size());
      }
      take_rows(values, *head_rows_, stored, file_.classes.size(), recipe_.task().has_exclusive_classes);
    }
    // A row that is kept goes on predicting what it did.
    if (scale) unfold_scale(values, name.ends_with(".bias"), scale, head_rows_ ? &*head_rows_ : nullptr);
    state.write(name, values);
  }
  state.restart_averages();
}

bool is_in_model(const StateSpec& spec) {
  return spec.role == StateRole::kParameter || spec.role == StateRole::kStatistic || spec.role == StateRole::kCounter;
}

CarriedTensor current_version(const CarriedTensor& tensor, const Recipe& recipe) {
  if (tensor.is_read || !recipe.weights || !recipe.weights->has(tensor.name)) return tensor;
  const SafetensorsReader::Tensor& stored = recipe.weights->reader.tensors().at(tensor.name);
  if (stored.shape != tensor.shape) return tensor;
  return {tensor.name, stored.dtype, stored.shape,
          [weights = recipe.weights, name = tensor.name] { return weights->reader.read_bytes(name); }};
}

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace traind
