#include "worker/config/named_inputs.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/utf8.h"
#include "engine/data/cells.h"
#include "engine/data/recognition.h"
#include "engine/training/forward.h"
#include "engine/training/own_outputs.h"
#include "worker/config/data_defaults.h"
#include "worker/config/extents.h"
#include "worker/config/recipe.h"
#include "worker/config/task_defaults.h"

namespace traind {
namespace {

// Every validation and checkpoint holds the scores, and Prometheus has a series for each.
constexpr size_t kMostScores = 64;
constexpr size_t kMostScoreNameBytes = 128;

bool has_arrays(const Source& source, const std::filesystem::path& folder) {
  bool found = false;
  source.visit(folder, [&](const Source::Entry& entry) { found = found || entry.name.ends_with(".npy"); });
  return found;
}

void choose_format(v1::JobSpec& job, const Signature& signature, const Locations& locations) {
  v1::DataSpec& data = *job.mutable_data();
  if (data.has_train() && !data.has_format()) {
    const std::string path = absolute_path(locations.base, data.train());
    const bool is_arrays = about("data.train", [&] {
      return !is_pattern(locations.roots, path) && locations.roots.is_folder(path) &&
             (signature.image() == nullptr || has_arrays(locations.roots, path));
    });
    if (is_arrays) data.set_format("npy");
  }
  if (resolve_format(job, locations).name == "table" && signature.image() == nullptr) data.set_format("numbers");
}

// For a JobSpec or a PhaseSpec.
template <typename Spec>
void refuse_unusable_keys(Spec& spec, const std::string& prefix, bool has_image, const TaskDef& task,
                          Warnings& warnings) {
  constexpr std::string_view kAsTheyAre = "the graph's inputs have the shapes of their data";
  for (const char* key : {"size", "shape"}) {
    if (!has_image) drop_field(spec, prefix, key, false, kAsTheyAre, warnings);
  }
  if (spec.data().augment().mixup() > 0 || spec.data().augment().cutmix() > 0) {
    refuse("{}data.augment: mixup and cutmix cannot mix a graph's named inputs; remove them", prefix);
  }
  if (spec.has_data() && task.has_own_loss()) {
    for (const char* key : {"target_columns", "label_separator"}) {
      drop_field(*spec.mutable_data(), prefix + "data.", key, false,
                 "the graph has its own loss, whose targets are inputs (see data.input_columns)", warnings);
    }
  }
}

void check_input_columns(const v1::DataSpec& data, const Signature& signature) {
  for (const auto& [name, columns] : data.input_columns().struct_value().fields()) {
    const auto input = std::ranges::find(signature.inputs, name, &ModelInput::name);
    if (input == signature.inputs.end()) refuse("data.input_columns names {:?}, which is no input of the graph", name);
    if (&*input == signature.image()) {
      refuse("data.input_columns names {:?}, which takes the photos; data.image_column chooses those", name);
    }
  }
}

}  // namespace

bool takes_image(const v1::JobSpec& job, const Model& model) { return !model.signature || format_of(job).decodes(); }

std::vector<Field> wanted_inputs(const Model& model, const FormatDef& format) {
  std::vector<Field> fields;
  if (!model.signature) return fields;
  for (const ModelInput& input : model.signature->inputs) {
    const bool is_photo = format.decodes() && &input == model.signature->image();
    const Shape sample(std::span(input.shape.begin() + 1, input.shape.end()));
    fields.push_back({input.name, {input.dtype, sample}, is_photo ? Role::kImage : Role::kPlain});
  }
  return fields;
}

void resolve_named_sources(v1::JobSpec& job, const Model& model, const Locations& locations, Warnings& warnings) {
  const Signature& signature = model.signature.value();
  if (signature.inputs.empty()) refuse("{} has no input", model.name);
  for (const ModelInput& input : signature.inputs) {
    if (input.shape.rank() > 0) continue;
    refuse("the input {:?} of {} has no axis for the samples; make it a constant, or give it one", input.name,
           model.name);
  }
  choose_format(job, signature, locations);
  const FormatDef& format = format_of(job);
  if (!format.feeds_by_name || (format.decodes() && signature.image() == nullptr)) {
    refuse("{} is fed by name, which {} data cannot do; give it a folder with {}.npy{}, or a table", model.name,
           format.name, signature.inputs.front().name, signature.inputs.size() > 1 ? " and so on" : "");
  }
  const TaskDef& task = task_of(job, model);
  const bool has_image = takes_image(job, model);
  refuse_unusable_keys(job, "", has_image, task, warnings);
  for (int index = 0; index < job.phases_size(); ++index) {
    refuse_unusable_keys(*job.mutable_phases(index), fmt::format("phases[{}].", index), has_image, task, warnings);
  }
  v1::ModelSpec& spec = *job.mutable_model();
  if (!has_image) drop_field(spec, "model.", "in_channels", false, "the graph's inputs are fed by name", warnings);
  if (task.has_own_loss()) drop_field(spec, "model.", "num_classes", false, "the graph has its own loss", warnings);
  check_input_columns(job.data(), signature);
}

Model with_classes(const v1::JobSpec& job, Model model, const TaskDef& task, const DatasetInfo& train) {
  if (!model.signature || model.fixed.classes > 0 || task.has_own_loss()) return model;
  Schema sample = train.schema;
  for (Field& field : sample.fields) {
    if (field.role != Role::kImage) continue;
    const Shape extents = has_extents(job)               ? extents_of(job, 2)
                          : !model.fixed.extents.empty() ? Shape(model.fixed.extents)
                                                         : Shape::filled(2, model.default_size);
    const int64_t channels = job.model().has_in_channels() ? job.model().in_channels() : 3;
    field.type = {DType::kF32, {extents[0], extents[1], model.fixed.channels > 0 ? model.fixed.channels : channels}};
  }
  const StepConfig config{.model = &model, .task = &task, .batch = batch_of(sample, 1)};
  check_inputs(config, job.data().train());
  model.fixed.classes = count_logits(config);
  return model;
}

void check_inputs(const StepConfig& config, const std::string& set) {
  if (!config.model->signature) return;
  for (const ModelInput& input : config.model->signature->inputs) {
    if (field_for(input, config) != nullptr) continue;
    refuse("{} has nothing for the input {:?}; list the photos in a table that has a column for it", set, input.name);
  }
  check_extents(config, set);
}

void check_extents(const StepConfig& config, std::string_view set) {
  std::map<std::string_view, std::pair<std::string_view, int64_t>> named_extents;
  for (const ModelInput& input : config.model->signature.value().inputs) {
    const Field* field = config.batch.find(input_field(input.name));
    for (int axis = 1; field != nullptr && axis < std::ssize(input.axis_names); ++axis) {
      if (input.axis_names[axis].empty()) continue;
      const int64_t own = field->type.shape[axis];
      const auto& [other, extent] = named_extents.try_emplace(input.axis_names[axis], input.name, own).first->second;
      if (extent == own) continue;
      refuse("{}: the input {:?} has {} along the axis {:?}, and the input {:?} has {}", set, input.name, own,
             input.axis_names[axis], other, extent);
    }
  }
}

void warn_of_divided_batch(const Phase& phase, Warnings& warnings) {
  const StepConfig& step = phase.train_step;
  if (!step.task->has_own_loss() || phase.micro_batch() == phase.batch() || !compares_samples(step)) return;
  warnings.push_back(
      fmt::format("{} compares the samples of a batch with each other, and sees only {} of the {} at a time, so its "
                  "loss differs from "
                  "that of the whole batch; memory.budget saves memory without that",
                  step.model->name, phase.micro_batch(), phase.batch()));
}

std::vector<std::string> own_score_names(const StepConfig& config) {
  std::vector<std::string> names = scalar_outputs(config);
  if (names.size() > kMostScores) {
    refuse("{} has {} scalar outputs, and the limit for scores is {}", config.model->name, names.size(), kMostScores);
  }
  for (const std::string& name : names) {
    if (name.size() <= kMostScoreNameBytes && valid_utf8(name) == name) continue;
    refuse("the output {:?} is a score, whose name must be UTF-8 of at most {} bytes",
           valid_utf8(name.substr(0, kMostScoreNameBytes)), kMostScoreNameBytes);
  }
  return names;
}

void resolve_own_mode(v1::ValidationSpec& validation) {
  if (validation.has_mode()) return;
  const std::vector<std::string> words = words_in(validation.metric());
  const auto has = [&](std::string_view list) {
    return std::ranges::any_of(words, [&](const std::string& word) { return is_among(word, list); });
  };
  const bool is_error = has("loss error err mse mae rmse nll perplexity ppl");
  const bool is_merit = has("accuracy acc auc auroc iou miou dice psnr ssim precision recall") ||
                        is_among(folded(validation.metric()), "top1 top5 f1 macro_f1 r2 map");
  if (is_error == is_merit || has("neg negative inverse minus not gap drop")) {
    refuse(R"(validation.metric is {:?}, which the graph computes; set validation.mode to "max" if more is better, )"
           R"(or else to "min")",
           validation.metric());
  }
  validation.set_mode(is_error ? "min" : "max");
}

}  // namespace traind
