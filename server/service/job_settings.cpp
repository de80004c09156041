#include "server/service/job_settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "proto/scores.h"

namespace traind {
namespace {

using google::protobuf::Value;
using namespace std::string_view_literals;

constexpr size_t kMostValueBytes = 200;
constexpr std::array kBookkeeping{"name"sv, "priority"sv, "preemptible"sv, "notify"sv};
// The keys of `data` that decide which samples are validated on, and what their truth is.
constexpr std::array kValidationKeys{"validation"sv,      "validation_list"sv, "validation_fraction"sv,
                                     "folds"sv,           "split_seed"sv,      "split_by"sv,
                                     "samples"sv,         "labels"sv,          "target_columns"sv,
                                     "label_separator"sv, "ignore_label"sv,    "label_values"sv};
// These do so too, where the validation set is a part of the training set.
constexpr std::array kSplitKeys{"train"sv, "group_column"sv};
// Label smoothing is not among them, as validation leaves it out. A regression's loss is in units of `target_std`.
constexpr std::array kLossFields{"loss.name"sv, "loss.class_weights"sv, "loss.gamma"sv, "loss.delta"sv,
                                 "data.target_std"sv};

bool is_among(std::string_view name, const auto& names) { return std::ranges::count(names, name) > 0; }

// A long value ends in its hash, so that values which differ still do.
SpecFields short_fields_of(const v1::JobSpec& spec) {
  SpecFields fields = fields_of(spec);
  std::erase_if(fields, [](const auto& field) { return is_among(field.first, kBookkeeping); });
  for (auto& [path, value] : fields) {
    const std::string text = text_of(value);
    if (text.size() <= kMostValueBytes) continue;
    const auto hash = static_cast<uint32_t>(std::hash<std::string>()(text));
    value.set_string_value(fmt::format("{} #{:08x}", shortened(text, kMostValueBytes), hash));
  }
  return fields;
}

// "validation" for "data.validation" and for "phases.1.data.validation". Empty for a field outside `data`.
std::string_view data_key(std::string_view path) {
  constexpr std::string_view kData = "data.";
  if (path.starts_with("phases.")) path.remove_prefix(path.find('.', "phases."sv.size()) + 1);
  return path.starts_with(kData) ? path.substr(kData.size()) : "";
}

std::map<std::string, std::string> basis_of(const v1::JobSpec& spec, const SpecFields& resolved) {
  std::map<std::string, std::set<std::string>> values;
  for (const auto& [path, value] : resolved) {
    const std::string_view key = data_key(path);
    if (is_among(key, kValidationKeys) || (!spec.data().has_validation() && is_among(key, kSplitKeys))) {
      values[fmt::format("data.{}", key)].insert(text_of(value));
    } else if (path == "task" || path == "validation.mode" ||
               (spec.validation().metric() == "loss" && is_among(path, kLossFields))) {
      values[path].insert(text_of(value));
    }
  }
  std::map<std::string, std::string> basis;
  for (const auto& [name, texts] : values) basis[name] = fmt::format("{}", fmt::join(texts, "\n"));
  return basis;
}

v1::ComparedJob row_of(const v1::Job& job) {
  v1::ComparedJob row;
  row.set_id(job.id());
  row.set_name(job.spec().name());
  row.set_owner(job.owner());
  row.set_state(job.state());
  row.set_metric(job.spec().validation().metric());
  if (job.spec().data().has_folds()) row.set_fold(job.spec().data().fold());
  if (!job.has_best_validation()) return row;
  const v1::Validation& best = job.best_validation();
  row.set_step(best.step());
  const auto add = [&](const std::string& name) {
    const std::optional<double> value = metric_of(best, name);
    if (value && std::isfinite(*value)) (*row.mutable_scores())[name] = *value;
  };
  for (const auto& [name, value] : best.scores()) add(name);
  add("loss");
  add(row.metric());
  if (row.scores().contains(row.metric())) row.set_score(row.scores().at(row.metric()));
  return row;
}

}  // namespace

JobSettings::JobSettings(const v1::Job& job, const std::optional<v1::JobSpec>& submitted)
    : row(row_of(job)),
      all(short_fields_of(job.spec())),
      basis(basis_of(job.spec(), all)),
      samples(job.best_validation().samples()),
      folds(job.spec().data().folds()),
      validates(job.validation_samples() > 0 || job.has_validation()),
      mode(job.spec().validation().mode()),
      create_nanoseconds(job.create_time().seconds() * 1'000'000'000 + job.create_time().nanos()) {
  chosen = submitted ? short_fields_of(*submitted) : all;
  if (row.has_fold()) chosen["data.fold"].set_number_value(row.fold());
  for (auto& [path, value] : chosen) {
    // A path counts in its absolute form. A word that stands for numbers, as "balanced" does, counts as it was typed:
    // the numbers may differ from fold to fold.
    Value& resolved = all[path];
    if (value.has_string_value() && resolved.has_string_value()) value = resolved;
    resolved = value;
  }
}

}  // namespace traind
