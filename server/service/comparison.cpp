#include "server/service/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <tuple>

#include "proto/job_state.h"

namespace traind {
namespace {

constexpr const char* kFoldField = "data.fold";

// The jobs of one setting.
struct Group {
  std::vector<const JobSettings*> jobs;
  // One job for each fold, in the folds' order.
  std::vector<const JobSettings*> counted;
  v1::ComparedSetting setting;

  const JobSettings& first() const { return *counted.front(); }
  bool has_mean() const { return setting.scores().contains(setting.metric()); }
  const v1::Spread& spread() const { return setting.scores().at(setting.metric()); }
  // Higher is better.
  double merit_of(double value) const { return first().mode == "min" ? -value : value; }
  double merit() const { return has_mean() ? merit_of(spread().mean()) : -INFINITY; }
};

bool has_succeeded(const JobSettings& job) { return job.row.state() == v1::JOB_STATE_SUCCEEDED; }

std::optional<std::string> text_at(const JobSettings& job, const std::string& field) {
  const auto found = job.all.find(field);
  return found == job.all.end() ? std::nullopt : std::optional(text_of(found->second));
}

bool agree_on(const std::string& field, const std::vector<const JobSettings*>& jobs) {
  const std::optional<std::string> first = text_at(*jobs.front(), field);
  return std::ranges::all_of(jobs, [&](const JobSettings* job) { return text_at(*job, field) == first; });
}

std::vector<std::string> differing_fields(std::span<const JobSettings> jobs) {
  std::set<std::string> chosen;
  std::vector<const JobSettings*> all;
  for (const JobSettings& job : jobs) {
    all.push_back(&job);
    for (const auto& [field, value] : job.chosen) chosen.insert(field);
  }
  std::erase_if(chosen, [&](const std::string& field) { return agree_on(field, all); });
  std::vector<std::string> fields(chosen.begin(), chosen.end());
  std::ranges::stable_partition(fields, [](const std::string& field) { return field != kFoldField; });
  return fields;
}

// Sorted first, so that the same values give the same mean in any order of the folds.
v1::Spread spread_of(std::vector<double> values) {
  std::ranges::sort(values);
  const auto count = static_cast<double>(values.size());
  v1::Spread spread;
  spread.set_count(static_cast<int32_t>(values.size()));
  spread.set_mean(std::accumulate(values.begin(), values.end(), 0.0) / count);
  double squares = 0;
  for (const double value : values) squares += (value - spread.mean()) * (value - spread.mean());
  if (values.size() > 1) spread.set_std(std::sqrt(squares / (count - 1)));
  return spread;
}

// Why the group has no final score. Empty if it has one.
std::string shortfall_of(const Group& group) {
  if (!group.first().validates) return "has no validation set";
  std::map<std::string, std::vector<int>> folds_by_trouble;
  for (const JobSettings* job : group.counted) {
    if (!has_succeeded(*job)) {
      folds_by_trouble[state_name(job->row.state())].push_back(job->row.fold());
    } else if (!job->row.has_score()) {
      folds_by_trouble["ended without a score"].push_back(job->row.fold());
    }
  }
  std::vector<std::string> parts;
  for (const auto& [trouble, folds] : folds_by_trouble) {
    const std::string subject = fmt::format("fold{} {} ", folds.size() > 1 ? "s" : "", fmt::join(folds, ", "));
    parts.push_back((group.first().folds > 0 ? subject : "") + trouble);
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

void summarize(Group& group) {
  std::map<int, const JobSettings*> by_fold;
  const auto standing = [](const JobSettings* job) { return std::pair(has_succeeded(*job), job->create_nanoseconds); };
  for (const JobSettings* job : group.jobs) {
    const JobSettings*& counted = by_fold[job->row.fold()];
    if (counted == nullptr || standing(job) > standing(counted)) counted = job;
  }
  std::map<std::string, std::vector<double>> scores;
  for (const auto& [fold, job] : by_fold) {
    group.counted.push_back(job);
    group.setting.add_job_ids(job->row.id());
    for (const auto& [name, value] : job->row.scores()) scores[name].push_back(value);
  }
  for (const auto& [name, values] : scores) (*group.setting.mutable_scores())[name] = spread_of(values);
  group.setting.set_folds(group.first().folds);
  group.setting.set_metric(group.first().row.metric());
  group.setting.set_note(shortfall_of(group));
}

std::vector<Group> groups_of(std::span<const JobSettings> jobs) {
  std::vector<Group> groups;
  std::map<std::string, size_t> places;
  for (const JobSettings& job : jobs) {
    std::string key = job.folds > 0 ? "" : job.row.id();
    for (const auto& [field, value] : job.chosen) {
      if (field != kFoldField) key += fmt::format("\n{}={:?}", field, text_of(value));
    }
    const auto [place, is_new] = places.try_emplace(key, groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].jobs.push_back(&job);
  }
  std::ranges::for_each(groups, summarize);
  return groups;
}

std::vector<int> folds_of(const Group& group) {
  std::vector<int> folds(group.counted.size());
  std::ranges::transform(group.counted, folds.begin(), [](const JobSettings* job) { return job->row.fold(); });
  return folds;
}

// Equal for two groups just when difference() finds none.
std::string kind_of(const Group& group) {
  std::string kind = fmt::format("{:?} {}", group.setting.metric(), group.first().folds);
  for (const JobSettings* job : group.counted) {
    kind += fmt::format("\n{} {}", job->row.fold(), job->samples);
    for (const auto& [field, text] : job->basis) kind += fmt::format(" {}={:?}", field, text);
  }
  return kind;
}

std::optional<std::string> differing_basis(const JobSettings& one, const JobSettings& other) {
  const auto [left, right] = std::ranges::mismatch(one.basis, other.basis);
  if (left == one.basis.end()) return right == other.basis.end() ? std::nullopt : std::optional(right->first);
  return right == other.basis.end() ? left->first : std::min(left->first, right->first);
}

// Why a group's scores cannot be ranked with those of `ranked`. Empty if they can.
std::string difference(const Group& group, const Group& ranked) {
  if (group.setting.metric() != ranked.setting.metric()) {
    return fmt::format("goes by {}, not {}", group.setting.metric(), ranked.setting.metric());
  }
  if (group.first().folds != ranked.first().folds) return "other validation data: data.folds differs";
  if (folds_of(group) != folds_of(ranked)) {
    return fmt::format("has fold{} {}, not {}", group.counted.size() > 1 ? "s" : "", fmt::join(folds_of(group), ", "),
                       fmt::join(folds_of(ranked), ", "));
  }
  for (size_t i = 0; i < group.counted.size(); ++i) {
    const JobSettings &job = *group.counted[i], &other = *ranked.counted[i];
    if (const std::optional<std::string> field = differing_basis(job, other)) {
      const bool is_of_data = field->starts_with("data.") && *field != "data.target_std";
      return fmt::format("{}: {} differs", is_of_data ? "other validation data" : "scored another way", *field);
    }
    if (job.samples != other.samples) {
      return fmt::format("other validation data: {} samples, not {}", job.samples, other.samples);
    }
  }
  return "";
}

// A group of the kind that is ranked. Without any finished group it is one that validates, which names the metric.
const Group* model_of(const std::vector<Group>& groups) {
  std::vector<std::string> kinds(groups.size());
  std::map<std::string, size_t> jobs_of_kind;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (!groups[i].setting.note().empty()) continue;
    kinds[i] = kind_of(groups[i]);
    jobs_of_kind[kinds[i]] += groups[i].counted.size();
  }
  const auto weight = [&](const Group& group) { return jobs_of_kind[kinds[&group - groups.data()]]; };
  const Group* model = nullptr;
  for (const Group& group : groups) {
    if (group.first().validates && (model == nullptr || weight(group) > weight(*model))) model = &group;
  }
  return model;
}

void rank(std::vector<Group>& groups, v1::Comparison& comparison) {
  if (const Group* model = model_of(groups)) {
    comparison.set_metric(model->setting.metric());
    comparison.set_mode(model->first().mode);
    for (Group& group : groups) {
      if (group.setting.note().empty()) group.setting.set_note(difference(group, *model));
    }
  }
  std::ranges::stable_sort(groups, {}, [&](const Group& group) {
    const std::string& metric = group.setting.metric();
    return std::tuple(!group.setting.note().empty(), !group.has_mean(), metric != comparison.metric(), metric,
                      -group.merit());
  });
  for (size_t i = 0; i < groups.size() && groups[i].setting.note().empty(); ++i) {
    const bool ties = i > 0 && groups[i].merit() == groups[i - 1].merit();
    groups[i].setting.set_rank(ties ? groups[i - 1].setting.rank() : static_cast<int32_t>(i) + 1);
  }
}

void add_warnings(const std::vector<Group>& groups, v1::Comparison& comparison) {
  const auto unranked = std::ranges::count(groups, 0, [](const Group& group) { return group.setting.rank(); });
  if (unranked > 0) {
    comparison.add_warnings(
        fmt::format("{} of {} settings {} no rank", unranked, groups.size(), unranked == 1 ? "has" : "have"));
  }
  for (const Group& group : groups) {
    for (const JobSettings* job : group.jobs) {
      if (!has_succeeded(*job) || std::ranges::count(group.counted, job) > 0) continue;
      comparison.add_warnings(fmt::format("job {} is left out of its mean, as a later job repeats its fold {}",
                                          job->row.id(), job->row.fold()));
    }
  }
  if (unranked == std::ssize(groups)) return;
  const Group& best = groups.front();
  if (std::ssize(best.counted) < best.first().folds) {
    comparison.add_warnings(fmt::format("the ranks go by {} of {} folds", best.counted.size(), best.first().folds));
  }
  if (groups.size() > 1 && groups[1].setting.rank() == 2 && best.merit() - groups[1].merit() < best.spread().std()) {
    comparison.add_warnings("the winner leads by less than its standard deviation over the folds");
  }
}

void add_group(Group& group, v1::Comparison& comparison) {
  const auto add_fields = [&](const JobSettings& job, auto& fields, const auto& is_wanted) {
    for (const std::string& field : comparison.fields()) {
      if (job.all.contains(field) && is_wanted(field)) fields[field] = job.all.at(field);
    }
  };
  std::ranges::stable_sort(group.jobs, {}, [&](const JobSettings* job) {
    const bool is_counted = std::ranges::count(group.counted, job) > 0;
    return std::tuple(!is_counted, !job->row.has_score(), -group.merit_of(job->row.score()), job->row.fold());
  });
  for (const JobSettings* job : group.jobs) {
    v1::ComparedJob& row = *comparison.add_jobs() = job->row;
    add_fields(*job, *row.mutable_fields(), [](const std::string&) { return true; });
    row.set_setting(comparison.settings_size());
    row.set_rank(group.setting.rank());
    if (group.has_mean()) row.set_mean(group.spread().mean());
    if (group.has_mean() && group.spread().has_std()) row.set_std(group.spread().std());
  }
  add_fields(group.first(), *group.setting.mutable_fields(),
             [&](const std::string& field) { return agree_on(field, group.counted); });
  *comparison.add_settings() = group.setting;
}

}  // namespace

v1::Comparison compare_jobs(std::span<const JobSettings> jobs) {
  v1::Comparison comparison;
  for (const std::string& field : differing_fields(jobs)) comparison.add_fields(field);
  std::vector<Group> groups = groups_of(jobs);
  rank(groups, comparison);
  add_warnings(groups, comparison);
  for (Group& group : groups) add_group(group, comparison);
  return comparison;
}

}  // namespace traind
