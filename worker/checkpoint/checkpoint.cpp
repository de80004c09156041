#include "worker/checkpoint/checkpoint.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "engine/nn/lora.h"
#include "engine/optim/loss_scale.h"
#include "proto/json.h"
#include "proto/timestamp.h"
#include "worker/checkpoint/initial_weights.h"
#include "worker/config/data_defaults.h"
#include "worker/config/lost_samples.h"
#include "worker/config/step_config.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Type = SafetensorsWriter::Type;

// What a tensor that has a moving average is called in the optimiser's file.
std::string raw_name(const std::string& name) { return name + ".raw"; }

// What the optimiser's file calls a tensor of the model file as it was before the targets' scale was folded in.
std::string unfolded_name(const std::string& name) { return name + ".unfolded"; }

// What the optimiser's file calls a frozen weight, which the model file has with LoRA's factors merged in.
std::string unmerged_name(const std::string& name) { return name + ".unmerged"; }

bool has_factors(const StateTable& table, const std::string& name) {
  return table.find(left_factor_name(name)) != nullptr;
}

// The tensor's moving average if it has one, or else itself.
std::string used_name(const StateTable& table, const std::string& name) {
  return table.find(average_name(name)) != nullptr ? average_name(name) : name;
}

// What is folded into the model file's tensors: a scale into the head, if the job standardises its targets, and any
// LoRA factors into their weights.
struct Folding {
  TargetScale scale;
  std::string weight;
  std::string bias;
  std::optional<Lora> lora;

  bool covers(const std::string& name) const { return scale && (name == weight || name == bias); }
};

// The tensors of one file: the state's name for each name there.
using Contents = std::map<std::string, std::string>;

std::pair<Contents, Contents> model_and_optimizer(const StateTable& table, const ImportedTraits& imported,
                                                  const Folding& folding) {
  Contents model;
  Contents optimizer;
  for (const StateSpec& spec : table.specs()) {
    if (spec.role == StateRole::kOptimizer) optimizer[spec.name] = spec.name;
    const std::string used = used_name(table, spec.name);
    if (spec.role == StateRole::kAdapter) optimizer.insert({{spec.name, spec.name}, {used, used}});
    if (!is_in_model(spec)) continue;
    model[spec.name] = used;
    if (used != spec.name) optimizer[raw_name(spec.name)] = spec.name;
    if (has_factors(table, spec.name)) optimizer[unmerged_name(spec.name)] = spec.name;
    if (folding.covers(spec.name)) optimizer[unfolded_name(spec.name)] = model[spec.name];
  }
  for (const auto& [alias, name] : imported.tied) model[alias] = model.at(name);
  return {model, optimizer};
}

// By name.
using Carried = std::map<std::string, CarriedTensor>;

Carried carried_by(const Recipe& recipe) {
  Carried carried;
  for (const CarriedTensor& tensor : recipe.model().imported.carried) {
    carried.emplace(tensor.name, current_version(tensor, recipe));
  }
  return carried;
}

// Calls visit(spec, file, name) with the place in the checkpoint of each tensor that is to be read from it. The table
// need not be the one that wrote it: with resume_from, the averages and the loss scale may come and go.
template <typename Visit>
void for_each_stored(const fs::path& folder, const StateTable& table, Visit visit) {
  const SafetensorsReader model(File::open(folder / kModelFile, O_RDONLY));
  const SafetensorsReader optimizer(File::open(folder / kOptimizerFile, O_RDONLY));
  for (const StateSpec& spec : table.specs()) {
    if (spec.role == StateRole::kAdapter) {
      visit(spec, optimizer, spec.name);
      if (const StateSpec* average = table.find(average_name(spec.name))) {
        visit(*average, optimizer, optimizer.tensors().contains(average->name) ? average->name : spec.name);
      }
    } else if (has_factors(table, spec.name)) {
      visit(spec, optimizer, unmerged_name(spec.name));
    } else if (is_in_model(spec)) {
      const bool was_averaged = optimizer.tensors().contains(raw_name(spec.name));
      const bool was_folded = optimizer.tensors().contains(unfolded_name(spec.name));
      const auto visit_used = [&](const StateSpec& target) {
        was_folded ? visit(target, optimizer, unfolded_name(spec.name)) : visit(target, model, spec.name);
      };
      was_averaged ? visit(spec, optimizer, raw_name(spec.name)) : visit_used(spec);
      if (const StateSpec* average = table.find(average_name(spec.name))) visit_used(*average);
    } else if (spec.role == StateRole::kOptimizer) {
      if (optimizer.tensors().contains(spec.name) || !spec.name.starts_with(kLossScale))
        visit(spec, optimizer, spec.name);
    }
  }
}

// Leaves the file to be finished.
SafetensorsWriter write_tensors(const fs::path& path, const Contents& contents, const Carried& carried,
                                const Folding& folding, const Metadata& metadata, const State& state, int32_t step) {
  std::vector<SafetensorsWriter::Tensor> tensors;
  for (const auto& [name, source] : contents) {
    const StateSpec& spec = *state.table().find(source);
    tensors.push_back({name, spec.role == StateRole::kCounter ? Type::kI64 : Type::kF32, spec.stored_shape()});
  }
  for (const auto& [name, tensor] : carried) {
    tensors.push_back({name, SafetensorsWriter::type_named(tensor.dtype), tensor.shape});
  }
  std::ranges::sort(tensors, {}, [](const auto& tensor) { return std::tie(tensor.type, tensor.name); });
  SafetensorsWriter writer(path, tensors, metadata);
  for (const SafetensorsWriter::Tensor& tensor : tensors) {
    if (const auto found = carried.find(tensor.name); found != carried.end()) {
      const std::string bytes = found->second.bytes();
      writer.write(tensor.type, std::as_bytes(std::span(bytes)));
      continue;
    }
    const std::string& source = contents.at(tensor.name);
    std::vector<float> values = state.read(source);
    if (folding.lora && has_factors(state.table(), source)) {
      merge_factors(values, state.read(used_name(state.table(), left_factor_name(source))),
                    state.read(used_name(state.table(), right_factor_name(source))), *folding.lora);
    }
    if (folding.covers(tensor.name)) fold_scale(values, tensor.name == folding.bias, folding.scale);
    if (!all_finite(values)) {
      fail(ErrorCode::kFailedPrecondition, "training diverged: {} is not finite after step {}; lower optimizer.lr",
           tensor.name, step);
    }
    if (tensor.type == Type::kI64) {
      writer.write(std::vector<int64_t>(values.begin(), values.end()));
    } else {
      writer.write(values);
    }
  }
  return writer;
}

// Noise, or a job of no steps, leaves that as its weights have it.
bool is_trained_on_arrays(const Recipe& recipe, const Phase& phase) {
  if (!phase.preprocessing.interpolation().empty()) return false;
  if (format_of(recipe.spec).reads_files() && recipe.total_steps > 0) return true;
  return recipe.weights && recipe.weights->trained_on_arrays;
}

std::string describe_lora(const v1::ModelSpec& model) {
  if (!model.has_lora()) return "not set";
  const v1::LoraSpec& lora = model.lora();
  return fmt::format("rank {} and alpha {} on {}", lora.rank(), lora.alpha(), fmt::join(lora.targets(), ", "));
}

}  // namespace

CheckpointDraft::NewFolder::NewFolder(fs::path folder) : path(std::move(folder)) {
  if (std::error_code error; !fs::create_directory(path, error)) {
    const bool is_full = error.value() == ENOSPC || error.value() == EDQUOT;
    fail(is_full ? ErrorCode::kResourceExhausted : ErrorCode::kInternal, "cannot create {}: {}", path.string(),
         error.message());
  }
}

CheckpointDraft::NewFolder::~NewFolder() {
  std::error_code ignored;
  if (!stays) fs::remove_all(path, ignored);
}

CheckpointDraft::CheckpointDraft(const fs::path& folder, internal::Manifest manifest, const Recipe& recipe,
                                 const State& state)
    : folder_(folder), manifest_(std::move(manifest)) {
  const Phase& phase = *std::ranges::lower_bound(recipe.phases, step(), {}, &Phase::end_step);
  manifest_.set_format_version(kCheckpointFormat);
  *manifest_.mutable_spec() = recipe.spec;
  manifest_.mutable_classes()->Assign(recipe.classes.begin(), recipe.classes.end());
  *manifest_.mutable_preprocessing() = phase.preprocessing;
  manifest_.mutable_cursor()->set_epochs(recipe.epochs_in(step()));
  *manifest_.mutable_create_time() = timestamp_now();

  const Folding folding{target_scale_of(recipe.spec), recipe.model().head + ".weight", recipe.model().head + ".bias",
                        phase.train_step.freezing.lora};
  const auto [model, optimizer] = model_and_optimizer(state.table(), recipe.model().imported, folding);
  Metadata about_model = model_metadata(recipe.spec, recipe.output_names, phase.preprocessing);
  about_model["step"] = std::to_string(step());
  if (is_trained_on_arrays(recipe, phase)) about_model["trained_on"] = "arrays";
  if (manifest_.has_validation()) {
    about_model["metric"] = recipe.spec.validation().metric();
    v1::Validation overall = manifest_.validation();
    overall.clear_classes();
    overall.clear_omitted_classes();
    about_model["validation"] = to_json(overall);
  }
  unfinished_.emplace(
      kModelFile, write_tensors(folder / kModelFile, model, carried_by(recipe), folding, about_model, state, step()));
  unfinished_.emplace(kOptimizerFile,
                      write_tensors(folder / kOptimizerFile, optimizer, {}, {}, {{"format", "pt"}}, state, step()));
  if (recipe.sets.empty()) return;
  std::vector<Subset> trained;
  trained.reserve(recipe.phases.size());
  for (const Phase& each : recipe.phases) trained.push_back(each.train.samples);
  inventory_ = File::open(folder / kInventoryFile, O_WRONLY | O_CREAT | O_EXCL);
  *manifest_.add_files() = write_inventory(*inventory_, recipe.sets, trained);
}

internal::StagedCheckpoint CheckpointDraft::seal() {
  for (auto& [name, writer] : unfinished_) {
    const SafetensorsWriter::Written written = writer.finish();
    internal::StoredFile& stored = *manifest_.add_files();
    stored.set_name(name);
    stored.set_bytes(written.bytes);
    stored.set_xxh3(fmt::format("{:016x}", written.xxh3));
  }
  if (inventory_) inventory_->sync();
  inventory_.reset();
  unfinished_.clear();  // An open file would keep its blocks after the daemon has deleted it.
  const std::string text = to_json(manifest_, JsonLayout::kIndented) + "\n";
  File file = File::open(folder_.path / kManifestFile, O_WRONLY | O_CREAT | O_EXCL);
  file.write(std::as_bytes(std::span(text)));
  file.sync();
  sync_folder(folder_.path);
  folder_.stays = true;

  internal::StagedCheckpoint staged;
  staged.set_folder(folder_.path);
  staged.set_step(step());
  staged.set_bytes(std::ssize(text));
  for (const internal::StoredFile& stored : manifest_.files()) staged.set_bytes(staged.bytes() + stored.bytes());
  if (manifest_.has_validation()) *staged.mutable_validation() = manifest_.validation();
  return staged;
}

void check_classes(const internal::Manifest& manifest, const Recipe& recipe) {
  const auto [saved, found] = std::ranges::mismatch(manifest.classes(), recipe.classes);
  if (saved == manifest.classes().end() && found == recipe.classes.end()) return;
  refuse("the data's classes have changed since the checkpoint: {:?} is now {:?}",
         saved == manifest.classes().end() ? "" : *saved, found == recipe.classes.end() ? "" : *found);
}

void check_samples(const fs::path& folder, const Recipe& recipe) {
  const std::optional<Inventory> inventory = Inventory::of(folder);
  const internal::Cursor cursor = read_manifest(folder).cursor();
  const std::set<std::string> skipped(cursor.skipped_files().begin(), cursor.skipped_files().end());
  for (const UsedSet& set : recipe.sets) inventory ? inventory->restore(set, skipped) : check_same_names(folder, set);
  check_lost_samples(recipe, ErrorCode::kFailedPrecondition);
}

internal::Cursor resume_from_cursor(const fs::path& folder, const Recipe& recipe, const StateTable& table,
                                    Warnings& warnings) {
  return about("resume_from", [&] {
    const internal::Manifest manifest = read_manifest(folder);
    const v1::JobSpec& before = manifest.spec();
    constexpr std::string_view kRemedy = "to start from its weights alone, name it in model.weights instead";
    const auto require_same = [&](std::string_view field, const std::string& was, const std::string& is) {
      if (was != is) refuse("its {} is {}, and this job's is {}; {}", field, was, is, kRemedy);
    };
    require_same("model.name", before.model().name(), recipe.spec.model().name());
    require_same("optimizer.name", before.optimizer().name(), recipe.spec.optimizer().name());
    require_same("model.filters", fmt::to_string(fmt::join(before.model().filters(), "/")),
                 fmt::to_string(fmt::join(recipe.spec.model().filters(), "/")));
    require_same("model.lora", describe_lora(before.model()), describe_lora(recipe.spec.model()));
    check_classes(manifest, recipe);
    if (before.has_task()) require_same("task", before.task(), recipe.spec.task());
    // An older checkpoint tells its task only by its loss.
    if (recipe.task().find_loss(before.loss().name()) == nullptr) {
      require_same("loss.name", before.loss().name(), recipe.spec.loss().name());
    }
    for_each_stored(folder, table, [&](const StateSpec& spec, const SafetensorsReader& file, const std::string& name) {
      const auto found = file.tensors().find(name);
      if (found == file.tensors().end()) refuse("it lacks {}, as it trained less or otherwise; {}", name, kRemedy);
      require_same(name, to_string(found->second.shape), to_string(spec.stored_shape()));
    });

    const double epochs = manifest.cursor().epochs();
    internal::Cursor cursor;
    cursor.set_step(recipe.steps_in(epochs));
    if (cursor.step() >= recipe.total_steps) {
      refuse(
          "it is at step {}, after {:g} epochs, which leaves this job nothing to do; raise {}, which counts from the "
          "first job's start",
          manifest.cursor().step(), epochs,
          recipe.total_steps < recipe.phases.back().end_step() ? "max_steps"
                                                               : (recipe.spec.has_steps() ? "steps" : "epochs"));
    }
    if (cursor.step() != manifest.cursor().step()) {
      warnings.push_back(
          fmt::format("an epoch has another number of steps than in {}, so its step {} is this job's step {}",
                      recipe.spec.resume_from(), manifest.cursor().step(), cursor.step()));
    }
    return cursor;
  });
}

void read_state(const fs::path& folder, State& state) {
  for_each_stored(folder, state.table(),
                  [&](const StateSpec& spec, const SafetensorsReader& file, const std::string& name) {
                    state.write(spec.name, file.read(name, spec.stored_shape()));
                  });
}

}  // namespace traind
