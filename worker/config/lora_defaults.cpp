#include "worker/config/lora_defaults.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <regex>
#include <set>

#include "base/text.h"
#include "engine/nn/weight_uses.h"
#include "engine/tensor/arithmetic.h"
#include "worker/artifacts/manifest.h"
#include "worker/config/fine_tuning.h"
#include "worker/config/network_defaults.h"
#include "worker/config/step_config.h"

namespace traind {
namespace {

constexpr int32_t kUsualRank = 8;  // PEFT's.
// A CPU's matrix products run at their full speed from about this many rows.
constexpr int64_t kEnoughRows = 768;
constexpr std::string_view kWeightEnding = ".weight";

using Names = std::vector<std::string>;

// What a phase's forward pass is made of.
struct Outline {
  explicit Outline(StepConfig config) {
    config.score_names = {kLossOutput};  // Only a graph with its own loss reads them.
    Graph graph = evaluation_graph(config, table);
    std::vector<int64_t> rows;
    for (const WeightUse& use : weight_uses(graph)) {
      if (use.kind == WeightUse::kOther) {
        read_otherwise.insert(use.weight);
      } else if (table.find(use.weight)->role == StateRole::kParameter) {
        layers.push_back(use.weight);
        if (use.kind == WeightUse::kLinear) rows.push_back(use.input.shape()[0]);
      }
    }
    std::ranges::sort(rows);
    if (!rows.empty()) tokens = std::max<int64_t>(rows[rows.size() / 2] / config.batch.batch_size(), 1);
  }

  StateTable table;
  Names layers;  // The weights of the linear layers and convolutions, in the order of their uses.
  std::set<std::string> read_otherwise;
  int64_t tokens = 1;  // The rows that a sample gives the median linear layer.
};

std::string escaped(const std::string& name) {
  static const std::regex special(R"([*?[\\])");
  return std::regex_replace(name, special, R"(\$&)");
}

// "blocks.3.attn.qkv.weight" gives "blocks.*.attn.qkv". Each glob is listed once.
Names globs_for(const Names& weights) {
  static const std::regex number(R"((^|\.)\d+(?=\.))");
  Names globs;
  std::set<std::string> seen;
  for (std::string name : weights) {
    if (name.ends_with(kWeightEnding)) name.resize(name.size() - kWeightEnding.size());
    std::string glob = std::regex_replace(escaped(name), number, "$1*");
    if (seen.insert(glob).second) globs.push_back(std::move(glob));
  }
  return globs;
}

// By the names that timm, Transformers and torch.nn give them.
bool is_attention_projection(const std::string& weight) {
  static const std::regex name(R"(attn|attention|(^|\.)(qkv|query|key|value|(in|out|[qkvo])_proj)[._])",
                               std::regex::icase);
  return std::regex_search(weight, name);
}

std::string describe_layers(const Outline& outline) {
  constexpr size_t kMostShown = 12;
  Names globs = globs_for(outline.layers);
  if (globs.empty()) return "It has no such layer";
  const bool has_more = globs.size() > kMostShown;
  if (has_more) globs.resize(kMostShown);
  return fmt::format("Its layers {} {:?}", has_more ? "include" : "are", fmt::join(globs, ", "));
}

void choose_targets(Recipe& recipe, const Outline& outline) {
  const Freezing frozen{.globs = freezing_of(recipe.spec.model()).globs};
  Names weights = outline.layers;
  std::erase_if(weights, [&](const std::string& weight) {
    return !is_attention_projection(weight) || frozen.covers(weight) || outline.read_otherwise.contains(weight);
  });
  // A graph that freezes only some of its attention has a part that is to stay as it is, such as a teacher.
  std::set<std::string> frozen_in_graph;
  for (const WeightSummary& weight : recipe.model().imported.weights) {
    if (weight.is_frozen) frozen_in_graph.insert(weight.name);
  }
  const auto is_frozen = [&](const std::string& weight) { return frozen_in_graph.contains(weight); };
  if (!std::ranges::all_of(weights, is_frozen)) std::erase_if(weights, is_frozen);
  if (weights.empty()) {
    refuse(
        "model.lora.targets are attention's projections by default, and {} has none{}; name the linear layers or "
        "convolutions to adapt. {}",
        recipe.model().name, frozen.globs.empty() ? "" : " outside model.freeze", describe_layers(outline));
  }
  const Names globs = globs_for(weights);
  recipe.spec.mutable_model()->mutable_lora()->mutable_targets()->Assign(globs.begin(), globs.end());
}

void check_targets(const Recipe& recipe, const Outline& outline) {
  const Freezing freezing = freezing_of(recipe.spec.model());
  for (const std::string& glob : recipe.spec.model().lora().targets()) {
    const auto matches = [](const std::string& one) { return std::bind_front(glob_covers, one); };
    const auto is_adapted = [&](const std::string& name) { return glob_covers(glob, name) && freezing.adapts(name); };
    if (std::ranges::any_of(outline.layers, is_adapted)) continue;
    if (std::ranges::any_of(outline.layers, matches(glob))) {
      refuse("model.lora.targets: {:?} matches only layers that model.freeze names, or that are trained in full: {:?}",
             glob, *std::ranges::find_if(outline.layers, matches(glob)));
    }
    // PEFT takes the end of a name.
    const bool is_ending = std::ranges::any_of(outline.layers, matches("*." + glob));
    refuse("model.lora.targets: {:?} matches no linear layer or convolution of {}{} {}", glob, recipe.model().name,
           is_ending ? fmt::format("; did you mean {:?}?", "*." + glob) : ".", describe_layers(outline));
  }
}

void check_unfrozen(const v1::LoraSpec& lora, const Outline& outline) {
  Names tensors;
  for (const StateSpec& spec : outline.table.specs()) tensors.push_back(spec.name);
  for (const std::string& glob : lora.unfreeze()) {
    if (std::ranges::any_of(tensors, std::bind_front(glob_covers, glob))) continue;
    refuse("model.lora.unfreeze: {:?} matches no module that has weights; did you mean {:?}?", glob,
           nearest(glob, globs_for(tensors)));
  }
}

// A head with as many outputs may still be for other classes than the data's.
bool has_head_for(const Recipe& trial, const Names& classes) {
  if (!keeps_whole_head(trial, trial.task(), classes.empty() ? trial.output_names : classes)) return false;
  if (classes.empty()) return true;
  const Names& stored = trial.weights->classes;
  return std::ssize(classes) == trial.spec.model().num_classes() &&
         (stored.empty() || std::ranges::count(stored, classes.front()) > 0);
}

// For a weight of a graph.
bool looks_new(const Recipe& trial, const Outline& outline, const std::string& weight) {
  if (outline.read_otherwise.contains(weight) || (trial.weights && trial.weights->has(weight))) return false;
  const std::vector<WeightSummary>& summaries = trial.model().imported.weights;
  const auto summary = std::ranges::find(summaries, weight, &WeightSummary::name);
  return summary == summaries.end() || !(summary->looks_trained || summary->is_frozen);
}

// Whether one of the targets stands for this layer alone.
bool is_singled_out(const v1::LoraSpec& lora, const Outline& outline, const std::string& weight) {
  return std::ranges::any_of(lora.targets(), [&](const std::string& glob) {
    const auto is_other = [&](const std::string& layer) { return layer != weight && glob_covers(glob, layer); };
    return glob_covers(glob, weight) && std::ranges::none_of(outline.layers, is_other);
  });
}

// A graph with its own loss may end in any layer, so there a head is new only if it looks so.
bool has_new_head(const Recipe& trial, const Outline& outline, const Names& classes) {
  const Model& model = trial.model();
  const std::string weight = model.head + std::string(kWeightEnding);
  if (outline.table.find(weight) == nullptr) return false;
  if (trial.spec.model().has_onnx() && is_singled_out(trial.spec.model().lora(), outline, weight)) return false;
  return trial.task().has_own_loss() ? looks_new(trial, outline, weight) : !has_head_for(trial, classes);
}

// The new layers that lead up to a graph's last one and are named as a head's, such as DistilBERT's pre_classifier.
Names rest_of_head(const Recipe& trial, const Outline& outline) {
  static const std::regex name(R"((^|[._])(classifier|head)\.(.*\.)?weight$)");
  const auto& targets = trial.spec.model().lora().targets();
  Names modules;
  for (const std::string& weight : outline.layers | std::views::reverse | std::views::drop(1)) {
    const auto covers = [&](const std::string& glob) { return glob_covers(glob, weight); };
    if (!std::regex_search(weight, name) || is_attention_projection(weight) || !looks_new(trial, outline, weight) ||
        std::ranges::any_of(targets, covers)) {
      break;
    }
    modules.push_back(weight.substr(0, weight.size() - kWeightEnding.size()));
  }
  return modules;
}

// The modules that start from random values while the rest is trained.
Names new_modules(const Recipe& trial, const Outline& outline, const Names& classes) {
  const WeightsFile* file = trial.spec.model().has_name() ? trial.weights.get() : nullptr;
  const bool has_only_backbone = file != nullptr && are_backbone_weights(trial.spec.model(), *file);
  std::set<std::string> modules;
  if (has_new_head(trial, outline, classes)) {
    modules.insert(trial.model().head);
    if (trial.spec.model().has_onnx())
      std::ranges::copy(rest_of_head(trial, outline), std::inserter(modules, modules.end()));
  }
  for (const StateSpec& spec : outline.table.specs()) {
    if (file == nullptr || spec.role != StateRole::kParameter) continue;
    if (has_only_backbone) {
      modules.insert(spec.name.substr(0, spec.name.find('.')));
    } else if (spec.shape.rank() == 1 && spec.name.ends_with(kWeightEnding) && !file->has(spec.name)) {
      modules.insert(spec.name.substr(0, spec.name.rfind('.')));  // The norm of another pooling.
    }
  }
  modules.erase(kBackboneModule);
  return {modules.begin(), modules.end()};
}

void unfreeze(v1::LoraSpec& lora, const Names& modules) {
  for (const std::string& module : modules) {
    const auto covers = [&](const std::string& glob) { return glob_covers(glob, module); };
    if (std::ranges::none_of(lora.unfreeze(), covers)) lora.add_unfreeze(escaped(module));
  }
}

// Whether a batch's slices give the batch's own step.
bool can_slice(const Recipe& recipe, const TaskDef& task, const Outline& outline) {
  const Freezing freezing = freezing_of(recipe.spec.model());
  const auto is_tracked = [&](const StateSpec& spec) {
    return spec.role == StateRole::kStatistic && !freezing.batch_norms && !freezing.covers(spec.name);
  };
  return recipe.model().fixed.batch == 0 && !task.has_own_loss() &&
         std::ranges::none_of(outline.table.specs(), is_tracked);
}

// Nearly all of a step's memory is activations, and the gradients that slices must add up are tiny.
void choose_micro_batches(Recipe& recipe, const Recipe& trial) {
  v1::JobSpec& job = recipe.spec;
  for (int index = 0; index < std::ssize(trial.phases); ++index) {
    const bool is_phased = !job.phases().empty();
    if (is_phased ? job.phases(index).has_micro_batch() : job.has_micro_batch()) continue;
    const Phase& phase = trial.phases[index];
    const int64_t slices = phase.share() / ceil_div(kEnoughRows, Outline(phase.train_step).tokens);
    if (slices < 2) continue;
    const auto samples = static_cast<int32_t>(ceil_div(phase.share(), slices));
    is_phased ? job.mutable_phases(index)->set_micro_batch(samples) : job.set_micro_batch(samples);
    add_choice(recipe.choices, is_phased ? fmt::format("phases[{}].micro_batch", index) : "micro_batch",
               std::to_string(samples),
               "with LoRA, slices give the same step in less memory, and this many fill a CPU");
  }
}

}  // namespace

void resolve_lora(v1::JobSpec& spec, const Locations& locations) {
  if (!spec.model().has_lora()) return;
  v1::LoraSpec& lora = *spec.mutable_model()->mutable_lora();
  if (locations.is_submission && spec.has_resume_from()) {
    const v1::LoraSpec before =
        about("resume_from", [&] { return read_manifest(locations.folders.resume_from()); }).spec().model().lora();
    if (!lora.has_rank() && before.has_rank()) lora.set_rank(before.rank());
    if (!lora.has_alpha() && before.has_alpha()) lora.set_alpha(before.alpha());
    if (lora.targets().empty()) *lora.mutable_targets() = before.targets();
    for (const std::string& glob : before.unfreeze()) {
      if (std::ranges::count(lora.unfreeze(), glob) == 0) lora.add_unfreeze(glob);
    }
  }
  if (!lora.has_rank()) lora.set_rank(kUsualRank);
  if (!lora.has_alpha()) lora.set_alpha(lora.rank());
}

void fit_lora_to_model(Recipe& recipe, const Recipe& trial, const Names& classes, bool is_on_cpu) {
  v1::LoraSpec& lora = *recipe.spec.mutable_model()->mutable_lora();
  const Outline outline(trial.phases.front().train_step);
  check_unfrozen(lora, outline);
  if (!recipe.spec.has_resume_from()) unfreeze(lora, new_modules(trial, outline, classes));
  if (lora.targets().empty()) choose_targets(recipe, outline);
  check_targets(recipe, outline);
  if (is_on_cpu && can_slice(recipe, trial.task(), outline)) choose_micro_batches(recipe, trial);
  if (!fine_tunes(recipe.spec.model()) && !recipe.spec.has_resume_from()) {
    recipe.warnings.push_back(fmt::format(
        "model.lora freezes the model, and its weights are not pretrained ones; name those in model.weights{}",
        recipe.spec.model().has_onnx() ? ", or set model.pretrained if the graph's own are" : ""));
  }
}

}  // namespace traind
