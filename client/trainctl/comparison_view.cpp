#include "client/trainctl/comparison_view.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <vector>

#include "client/trainctl/csv.h"
#include "client/trainctl/terminal.h"
#include "proto/evaluation.h"
#include "proto/job_state.h"
#include "proto/spec_fields.h"

namespace traind::trainctl {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kMostValueColumns = 40;
constexpr size_t kMostIds = 10;

void add_once(Names& names, const std::string& name) {
  if (!name.empty() && std::ranges::count(names, name) == 0) names.push_back(name);
}

// The metric of the ranks, the other metrics that jobs go by, and the loss.
Names main_scores(const v1::Comparison& comparison) {
  Names names;
  add_once(names, comparison.metric());
  for (const v1::ComparedJob& job : comparison.jobs()) {
    if (job.has_score()) add_once(names, job.metric());
  }
  if (!names.empty()) add_once(names, "loss");
  return names;
}

Names all_scores(const v1::Comparison& comparison) {
  std::set<std::string> others;
  for (const v1::ComparedJob& job : comparison.jobs()) {
    for (const auto& [name, value] : job.scores()) others.insert(name);
  }
  Names names = main_scores(comparison);
  for (const std::string& name : others) add_once(names, name);
  return names;
}

// The fields that tell settings apart. One that varies only among a setting's folds is not among them.
Names setting_fields(const v1::Comparison& comparison) {
  Names fields(comparison.fields().begin(), comparison.fields().end());
  std::erase_if(fields, [&](const std::string& field) {
    return std::ranges::none_of(comparison.settings(), [&](const auto& one) { return one.fields().contains(field); });
  });
  return fields;
}

std::string field_text(const auto& row, const std::string& field) {
  return row.fields().contains(field) ? text_of(row.fields().at(field)) : "";
}

// Paths mostly differ at their ends.
std::string value_cell(const std::string& text) {
  const size_t slash = text.find('/', text.size() - std::min(text.size(), kMostValueColumns - 3));
  const bool keeps_end = text.size() > kMostValueColumns && text.starts_with('/') && slash != std::string::npos;
  return text.empty() ? "-" : fit(printable(keeps_end ? "..." + text.substr(slash) : text), kMostValueColumns);
}

std::string spread_text(const v1::ComparedSetting& setting, const std::string& name) {
  if (!setting.scores().contains(name)) return "-";
  const v1::Spread& spread = setting.scores().at(name);
  return format_score(spread.mean()) + (spread.has_std() ? " ± " + format_score(spread.std()) : "");
}

std::string ids_text(const v1::ComparedSetting& setting) {
  const auto& ids = setting.job_ids();
  const auto shown = std::min<ptrdiff_t>(ids.size(), kMostIds);
  return fmt::format("{}{}", fmt::join(ids.begin(), ids.begin() + shown, ","), shown < ids.size() ? ",..." : "");
}

std::string title_of(const v1::ComparedSetting& setting, const Names& fields) {
  Names parts;
  for (const std::string& field : fields) {
    if (setting.fields().contains(field)) parts.push_back(field + "=" + value_cell(field_text(setting, field)));
  }
  if (setting.job_ids_size() == 1 || parts.empty()) parts.insert(parts.begin(), ids_text(setting));
  return fmt::format("{}", fmt::join(parts, " "));
}

std::string describe_winner(const v1::Comparison& comparison, const Names& fields) {
  Names winners;
  for (const v1::ComparedSetting& setting : comparison.settings()) {
    if (setting.rank() == 1) winners.push_back(title_of(setting, fields));
  }
  if (winners.empty()) return "no winner: no setting has a final score\n";
  const v1::ComparedSetting& best = comparison.settings(0);
  const bool are_all_ranked = comparison.settings().rbegin()->rank() > 0;
  const std::string score = format_score(best.scores().at(comparison.metric()).mean());
  return printable(fmt::format("{}{}: {}, with the {} {}{} of {}{}", winners.size() > 1 ? "tied" : "winner",
                               are_all_ranked ? "" : " among the ranked", fmt::join(winners, " and "),
                               comparison.mode() == "min" ? "lowest" : "highest",
                               best.job_ids_size() > 1 ? "mean " : "", comparison.metric(), score,
                               best.job_ids_size() > 1 ? fmt::format(" over {} folds", best.job_ids_size()) : "")) +
         '\n';
}

std::string number_cell(bool is_set, double value) { return is_set ? fmt::format("{}", value) : ""; }

}  // namespace

std::string describe_comparison(const v1::Comparison& comparison) {
  const Names fields = setting_fields(comparison), scores = main_scores(comparison);
  Names names(comparison.settings_size());  // A setting with folds has several.
  for (const v1::ComparedJob& job : comparison.jobs()) {
    if (comparison.settings(job.setting()).job_ids_size() == 1) names[job.setting()] = job.name();
  }
  const bool has_names = !std::ranges::all_of(names, &std::string::empty);
  const bool has_notes = comparison.settings().rbegin()->rank() == 0;

  Table table;
  Names heading{"RANK", "JOBS"};
  if (has_names) heading.emplace_back("NAME");
  heading.insert(heading.end(), fields.begin(), fields.end());
  heading.insert(heading.end(), scores.begin(), scores.end());
  if (has_notes) heading.emplace_back("NOT RANKED");
  table.add(std::move(heading));
  for (int i = 0; i < comparison.settings_size(); ++i) {
    const v1::ComparedSetting& setting = comparison.settings(i);
    Names row{setting.rank() > 0 ? std::to_string(setting.rank()) : "-", ids_text(setting)};
    if (has_names) row.push_back(fit(printable(names[i]), kMostValueColumns));
    for (const std::string& field : fields) row.push_back(value_cell(field_text(setting, field)));
    for (const std::string& score : scores) row.push_back(spread_text(setting, score));
    if (has_notes) row.push_back(setting.note());
    table.add(std::move(row));
  }
  return table.to_string() + '\n' + describe_winner(comparison, fields);
}

std::string comparison_csv(const v1::Comparison& comparison) {
  const Names scores = all_scores(comparison);
  Names cells{"rank", "id", "name", "owner", "state"};
  for (const std::string& field : comparison.fields()) cells.push_back(field);
  cells.insert(cells.end(), {"metric", "score", "mean", "std", "step"});
  for (const std::string& score : scores) cells.push_back(csv_cell("scores." + score));
  std::string text = fmt::format("{},note\n", fmt::join(cells, ","));
  for (const v1::ComparedJob& job : comparison.jobs()) {
    cells = {number_cell(job.rank() > 0, job.rank()), csv_cell(job.id()), csv_cell(job.name()), csv_cell(job.owner()),
             state_name(job.state())};
    for (const std::string& field : comparison.fields()) {
      const bool is_number = job.fields().contains(field) && job.fields().at(field).has_number_value();
      cells.push_back(is_number ? field_text(job, field) : csv_cell(field_text(job, field)));
    }
    cells.insert(cells.end(), {csv_cell(job.metric()), number_cell(job.has_score(), job.score()),
                               number_cell(job.has_mean(), job.mean()), number_cell(job.has_std(), job.std()),
                               number_cell(!job.scores().empty(), job.step())});
    for (const std::string& score : scores) {
      cells.push_back(job.scores().contains(score) ? number_cell(true, job.scores().at(score)) : "");
    }
    text += fmt::format("{},{}\n", fmt::join(cells, ","), csv_cell(comparison.settings(job.setting()).note()));
  }
  return text;
}

}  // namespace traind::trainctl
