#include "worker/config/catalog.h"

#include <fmt/format.h>

#include "engine/data/buckets/outage.h"
#include "engine/data/copies.h"
#include "engine/data/recognition.h"
#include "engine/data/remote_scan.h"
#include "worker/artifacts/lineage.h"
#include "worker/artifacts/manifest.h"
#include "worker/config/data_defaults.h"
#include "worker/config/label_fields.h"
#include "worker/config/mask_defaults.h"
#include "worker/config/named_inputs.h"
#include "worker/config/photo_defaults.h"
#include "worker/config/stand_in.h"
#include "worker/config/table_keys.h"
#include "worker/config/task_defaults.h"
#include "worker/config/validation_list.h"
#include "worker/config/volume_defaults.h"

namespace traind {
namespace {

// A set of boxes is opened without its test photos if it is trained on. They are another set, known by its path and
// this.
constexpr std::string_view kTestPhotos = " (its test photos)";

std::string field_naming(const v1::JobSpec& job, const std::string& path) {
  for (int index = -1; index < job.phases_size(); ++index) {
    const v1::DataSpec& data = index < 0 ? job.data() : job.phases(index).data();
    const std::string prefix = index < 0 ? "data." : fmt::format("phases[{}].data.", index);
    if (data.train() == path) return prefix + "train";
    if (data.validation() == path) return prefix + "validation";
  }
  return path;
}

bool is_trained_on(const v1::JobSpec& job, const std::string& path) {
  const auto trains = [&](const v1::PhaseSpec& phase) { return phase.data().train() == path; };
  return job.data().train() == path || std::ranges::any_of(job.phases(), trains);
}

// Where the files are of the set that is known by `path`.
std::string stored_at(const v1::JobSpec& job, const std::string& path) {
  if (!path.ends_with(kTestPhotos)) return path;
  const std::string whole = path.substr(0, path.size() - kTestPhotos.size());
  return is_trained_on(job, whole) ? whole : path;
}

// Checkpoints store it, so what it hashes must stay.
uint64_t split_key(const v1::DataSpec& data) {
  if (data.validation_list().empty()) {
    std::string text = fmt::format("{} {} {}", data.split_by(), data.validation_fraction(), data.split_seed());
    if (data.has_folds()) text += fmt::format(" fold {} of {}", data.fold(), data.folds());
    if (data.has_group_column()) text += " groups " + data.group_column();
    return hash_of(text);
  }
  uint64_t key = 0;
  for (const std::string& name : data.validation_list()) key = hash_of(name, key);
  return key;
}

// Photos are photos however they are listed, so a set other than the training set may list them in another way.
const FormatDef* format_for(const FormatDef* own, const Source& source, const std::string& path) {
  if (!own->decodes()) return own;
  const auto reads_it = [&](const FormatDef* other) {
    return other->preparation == own->preparation && is_recognised_by(*other, source, path);
  };
  const auto found = std::ranges::find_if(all_formats(), reads_it);
  return found == all_formats().end() ? own : *found;
}

// A split that the job gives cannot be changed to keep a group together.
void check_groups(const Subset& train, const Subset& validation) {
  const auto shared = find_shared_group(train, validation);
  if (!shared) return;
  refuse(
      "{:?} is trained on and {:?} is validated on, and data.group_column puts them in one group; move that group to "
      "one side, or remove data.group_column",
      train.dataset().name(shared->first), validation.dataset().name(shared->second));
}

}  // namespace

Catalog::Catalog(const v1::JobSpec& job, const Model& model, const Locations& locations, int cores,
                 std::vector<std::string> classes)
    : job_(job),
      model_(model),
      format_(format_of(job)),
      locations_(locations),
      cores_(cores),
      classes_(std::move(classes)),
      inventory_(Inventory::of(locations.own_checkpoint)) {
  if (!classes_.empty() || locations.own_checkpoint.empty() || !format_.decodes()) return;
  const internal::Manifest manifest = read_manifest(locations.own_checkpoint);
  classes_.assign(manifest.classes().begin(), manifest.classes().end());
}

std::shared_ptr<const Dataset> Catalog::open_anew(const v1::DataSpec& data, const std::string& path) {
  // Only the data knows the shapes of named inputs.
  if (locations_.stand_in_data && format_.reads_files() && !model_.signature) return make_stand_in(job_, model_);
  const std::string stored = format_.letterboxes() ? stored_at(job_, path) : path;
  const bool trains = !job_.has_max_steps() || job_.max_steps() > 0;
  ScanRequest request{.source = locations_.roots,
                      .path = stored,
                      .threads = cores_,
                      .target = requested_target(job_, model_),
                      .classes = classes_,
                      .spatial_axes = model_.spatial_axes,
                      .takes_rows = model_.takes_rows,
                      .channels = job_.model().has_in_channels() ? job_.model().in_channels() : model_.fixed.channels,
                      .outputs = given_outputs(job_, model_),
                      .inputs = wanted_inputs(model_, format_),
                      .needs_targets = !task_of(job_, model_).has_own_loss(),
                      .checks_integers = locations_.is_submission,
                      .has_checkpoint = !locations_.own_checkpoint.empty(),
                      .decoding = decoding_of(data),
                      .table = table_keys_of(data),
                      .is_only_scored = path != data.train() && !is_trained_on(job_, path),
                      .label_values = {data.label_values().begin(), data.label_values().end()},
                      .labels = label_map_of(data),
                      .labels_of_weights = labels_of_weights_,
                      .is_training_set = path == job_.data().train(),
                      .needs_foreground = locations_.is_submission && trains && path == data.train(),
                      .preprocessing = volume_preprocessing(data),
                      .cache = locations_.cache(),
                      .samples = data.samples(),
                      .seed = job_.seed(),
                      .first_label = data.has_first_label() ? std::optional(data.first_label()) : std::nullopt,
                      .own_indexes = locations_.folders.indexes()};
  if (inventory_) request.for_each_earlier_name = [&](const auto& take) { inventory_->for_each_name(path, take); };
  if (!data.validation_list().empty() && path == data.train()) {
    // A checkpoint knows what was listed, even if the list's file is gone.
    request.for_each_listed_name = [&](const auto& take) {
      if (!inventory_) about("data.validation_list", [&] { for_each_listed(data, locations_.roots, take); });
    };
  }
  const std::string& rooted = data.root() == job_.data().root() ? job_.data().train() : data.train();
  if (stored != rooted) request.root_belongs_to = rooted;
  const FormatDef& format = stored == data.train() ? format_ : *format_for(&format_, locations_.roots, stored);
  std::shared_ptr<const Dataset> set = format.scan(request);
  throw_if_store_away();  // The format may have taken that for a file that is not there.
  if (format_.resamples()) {
    volumes_.push_back(std::dynamic_pointer_cast<const VolumeSet>(set));
    if (locations_.is_submission) check_same_kind(*volumes_.back(), volumes_.front()->is_preprocessed());
  }
  return set;
}

UsedSet& Catalog::use(const v1::DataSpec& data, const std::string& path) {
  std::string key = fmt::format("{:?} {} {}", path, data.samples(), data.alpha() == "drop");
  if (format_.resamples()) {
    for (const auto* numbers : {&data.spacing(), &data.clip(), &data.mean(), &data.std()}) {
      key += fmt::format(" [{}]", fmt::join(*numbers, " "));
    }
    key += fmt::format(" [{}]", fmt::join(data.normalization(), " "));
  }
  if (const auto known = indices_.find(key); known != indices_.end()) return sets_[known->second];
  UsedSet& set = sets_.emplace_back(UsedSet{field_naming(job_, path), path, open_anew(data, path)});
  indices_.emplace(key, sets_.size() - 1);
  if (classes_.empty()) classes_ = set.dataset->info().classes;
  scan_bytes_ = std::max(scan_bytes_, set.dataset->fingerprints().size() * kComparingBytesPerSample);
  return set;
}

std::shared_ptr<const Dataset> Catalog::open(const v1::DataSpec& data, const std::string& path) {
  return use(data, path).dataset;
}

Subset Catalog::open_to_score(const v1::DataSpec& data, const std::string& path) {
  UsedSet& set = use(data, path);
  if (const Split* split = own_split(set)) return split->held_out;
  // It has a split and no validation photos, so its test photos were left out.
  if (set.dataset->info().follows_split) return Subset(open(data, path + std::string(kTestPhotos)));
  return Subset(set.dataset);
}

// That of a set of boxes, which holds even if another set is validated on. Null if it has none.
const Split* Catalog::own_split(UsedSet& set) {
  const uint64_t key = hash_of("set");
  if (const auto known = set.splits.find(key); known != set.splits.end()) return &known->second;
  if (!format_.letterboxes()) return nullptr;
  const auto recorded = inventory_ ? inventory_->held_out(set, key) : std::nullopt;
  const std::vector<bool>& marked = recorded ? *recorded : set.dataset->info().held_out;
  return marked.empty() ? nullptr : &set.splits.emplace(key, Split(set.dataset, marked)).first->second;
}

Catalog::Sets Catalog::open(const v1::DataSpec& data) {
  const auto train = about("data.train", [&] { return open(data, data.train()); });
  if (data.has_group_column() && !train->group_of(0) && !locations_.stand_in_data) {
    refuse("{} has no column {:?}, which data.group_column names", data.train(), data.group_column());
  }
  // A checkpoint knows a set by its path alone.
  if (data.root() != job_.data().root() && data.root() != train->info().table.root && !locations_.stand_in_data) {
    refuse("data.root differs from that with which {} is read already; give this phase a copy of it", data.train());
  }
  if (data.has_validation()) {
    const Split* split = own_split(use(data, data.train()));
    const Subset kept = split != nullptr ? split->kept : Subset(train);
    const Subset validation = about("data.validation", [&] { return open_to_score(data, data.validation()); });
    if (compared_.emplace(train.get(), &validation.dataset()).second) check_overlap(kept, validation);
    return {kept, validation};
  }
  if (!splits_train(data)) return {Subset(train), std::nullopt};
  UsedSet& set = use(data, data.train());
  const uint64_t key = split_key(data);
  if (!set.splits.contains(key)) {
    const Split& made = set.splits.emplace(key, Split(train, choose_held_out(set, data, key))).first->second;
    if (!data.validation_list().empty() || data.split_by() != "name") check_overlap(made.kept, made.held_out);
  }
  const Split& split = set.splits.at(key);
  return {split.kept, split.held_out.size() > 0 ? std::optional(split.held_out) : std::nullopt};
}

std::vector<bool> Catalog::choose_held_out(const UsedSet& set, const v1::DataSpec& data, uint64_t key) {
  if (auto recorded = inventory_ ? inventory_->held_out(set, key) : std::nullopt) return std::move(*recorded);
  if (!data.validation_list().empty()) {
    ListedSamples listed =
        about("data.validation_list", [&] { return find_listed(*set.dataset, data, locations_.roots); });
    scan_bytes_ = std::max(scan_bytes_, listed.bytes);
    return std::move(listed.is_held_out);
  }
  const std::vector<bool>& marked = set.dataset->info().held_out;
  if ((data.split_by() == "column" || data.split_by() == "set") && !data.has_folds() && !marked.empty()) return marked;
  if (data.split_by() != "position") return choose_by_name(set, data);
  if (!locations_.own_checkpoint.empty() && format_.reads_files()) check_same_names(locations_.own_checkpoint, set);
  return hold_out_by_position(set.dataset->info().samples, data.validation_fraction(), data.split_seed());
}

std::vector<bool> Catalog::choose_by_name(const UsedSet& set, const v1::DataSpec& data) {
  SplitOptions options{.fraction = data.validation_fraction(),
                       .seed = data.split_seed(),
                       .threads = set.is_remote() ? kRemoteReaders : cores_};
  const std::string& parent = job_.has_resume_from() ? locations_.folders.resume_from() : locations_.folders.weights();
  std::optional<Lineage> lineage;
  bool has_met_trained = false;
  if (!parent.empty() && locations_.own_checkpoint.empty() && format_.reads_files()) {
    lineage.emplace(parent, set);
    options.must_train = [&](int64_t index) {
      const bool was_trained_on = lineage->was_trained_on(index);
      has_met_trained = has_met_trained || was_trained_on;
      return was_trained_on;
    };
  }
  scan_bytes_ = std::max(scan_bytes_, splitting_bytes(*set.dataset, data.folds()) + (lineage ? lineage->bytes() : 0));
  std::vector<bool> is_held_out = about(set.field, [&] {
    return data.has_folds() ? hold_out_fold(*set.dataset, data.folds(), data.fold(), options)
                            : hold_out_by_name(*set.dataset, options);
  });
  if (locations_.is_submission && std::find(is_held_out.begin(), is_held_out.end(), true) == is_held_out.end()) {
    const char* why = data.has_group_column() ? "no group can be held out without most of a class"
                                              : "no class has two samples that differ";
    if (has_met_trained) why = "the weights were trained on all that could be held out";
    const std::string message = fmt::format("nothing is validated, as {}; give data.validation a set of its own", why);
    const bool needs_scores = job_.validation().has_target() || job_.validation().has_patience();
    if (needs_scores && std::ranges::none_of(job_.phases(), &v1::PhaseSpec::has_data)) {
      refuse("{}, or remove validation.{}", message, job_.validation().has_target() ? "target" : "patience");
    }
    warnings_.push_back(message);
  } else if (locations_.is_submission && data.has_folds() && has_met_trained) {
    warnings_.push_back(fmt::format(
        "the weights were trained on some of fold {}, so only the rest of it is validated on", data.fold()));
  }
  return is_held_out;
}

void Catalog::check_overlap(const Subset& train, const Subset& validation) {
  if (!locations_.is_submission || !format_.reads_files()) return;
  // Boxes are grouped by their photos' names, which different photos may share.
  if (!format_.letterboxes()) check_groups(train, validation);
  const int64_t count = count_in_both(train, validation, locations_.roots.bytes() > 0 ? kRemoteReaders : cores_);
  if (count == 0) return;
  warnings_.push_back(fmt::format(
      "{} of the {} validation samples are in the training set too, byte for byte, which flatters the scores", count,
      validation.size()));
}

int64_t Catalog::bytes() const {
  int64_t total = validation_list_bytes(job_) + locations_.roots.bytes();
  for (const UsedSet& set : sets_) {
    total += set.dataset->bytes() + set.dataset->fingerprints().bytes();
    for (const auto& [key, split] : set.splits) total += split.kept.index_bytes() + split.held_out.index_bytes();
  }
  return total;
}

}  // namespace traind
