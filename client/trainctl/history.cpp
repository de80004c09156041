// `trainctl history`, in each of its forms. They hold one page at a time.

#include <map>
#include <set>

#include "client/trainctl/commands.h"
#include "client/trainctl/csv.h"
#include "client/trainctl/results.h"
#include "proto/tensorboard.h"

namespace traind::trainctl {
namespace {

// The validations that are read to learn which scores a job has.
constexpr int kValidationsSampled = 200;

// What a page has on one step. A sampled history may lack either part, and so does a job that trains nothing.
struct Row {
  const v1::StepRecord* trained = nullptr;
  const v1::Validation* validated = nullptr;
};

std::map<int32_t, Row> rows_of(const v1::History& page) {
  std::map<int32_t, Row> rows;
  for (const v1::StepRecord& step : page.steps()) rows[step.step()].trained = &step;
  for (const v1::Validation& validation : page.validations()) rows[validation.step()].validated = &validation;
  return rows;
}

std::string csv_cells(const v1::StepRecord* step) {
  if (step == nullptr) return ",,,,,";
  return fmt::format("{},{},{},{},{},{}", step->loss(), step->lr(), step->elapsed_seconds(), step->phase(),
                     step->allocated_bytes(), step->cached_bytes());
}

std::string csv_cells(const v1::Validation* validation, const std::vector<std::string>& scores) {
  std::string cells = validation == nullptr ? "" : fmt::format("{}", validation->loss());
  for (const std::string& name : scores) {
    const bool applies = validation != nullptr && validation->scores().contains(name);
    cells += applies ? fmt::format(",{}", validation->scores().at(name)) : ",";
  }
  return cells;
}

// Every history has the first three columns, which scripts may find by position. The job's other scores follow by name.
std::vector<std::string> score_columns(Connection& connection, const std::string& id) {
  v1::GetHistoryRequest request;
  request.set_id(id);
  request.set_max_points(kValidationsSampled);
  const v1::History sample = connection.call([&](const Client& client) { return client.page(request); });
  std::set<std::string> others;
  for (const v1::Validation& validation : sample.validations()) {
    for (const auto& [name, value] : validation.scores()) others.insert(name);
  }
  std::vector<std::string> columns{"top1", "top5", "dice"};
  for (const std::string& name : columns) others.erase(name);
  others.erase("loss");  // It is validation_loss.
  columns.insert(columns.end(), others.begin(), others.end());
  return columns;
}

void print_csv(Connection& connection, const v1::GetHistoryRequest& request) {
  const std::vector<std::string> scores = score_columns(connection, request.id());
  std::string text = "step,loss,lr,elapsed_seconds,phase,allocated_bytes,cached_bytes,validation_loss";
  for (const std::string& name : scores) text += ',' + csv_cell(name);
  text += '\n';
  connection.for_each_page(request, [&](const v1::History& page) {
    for (const auto& [step, row] : rows_of(page)) {
      text += fmt::format("{},{},{}\n", step, csv_cells(row.trained), csv_cells(row.validated, scores));
    }
    print_result(std::exchange(text, ""));
  });
}

void print_table(Connection& connection, const v1::GetHistoryRequest& request) {
  const v1::Job job = connection.call([&](const Client& client) { return client.job(request.id()); });
  Table table;
  table.add({"STEP", "LOSS", "LR", "SECONDS", "VALIDATION"});
  connection.for_each_page(request, [&](const v1::History& page) {
    for (const auto& [step, row] : rows_of(page)) {
      const v1::StepRecord* trained = row.trained;
      table.add({std::to_string(step), trained ? format_loss(trained->loss()) : "",
                 trained ? format_rate(trained->lr()) : "",
                 trained ? fmt::format("{:.1f}", trained->elapsed_seconds()) : "",
                 row.validated ? describe_scores(*row.validated, job) : ""});
    }
    print_result(table.to_string());
  });
}

// The validations follow all the steps, and may be as many. So the pages that have any are read a second time.
void print_document(Connection& connection, v1::GetHistoryRequest request) {
  JsonStream json(v1::History(), print_result);
  std::vector<std::string> pages_to_read_again;
  v1::History last;
  std::string token;
  connection.for_each_page(request, [&](const v1::History& page) {
    for (const v1::StepRecord& step : page.steps()) json.add("steps", step);
    if (page.next_page_token().empty()) {
      *last.mutable_validations() = page.validations();
    } else if (!page.validations().empty()) {
      pages_to_read_again.push_back(token);
    }
    token = page.next_page_token();
  });
  const auto add_validations = [&](const v1::History& page) {
    for (const v1::Validation& validation : page.validations()) json.add("validations", validation);
  };
  for (const std::string& again : pages_to_read_again) {
    request.set_page_token(again);
    add_validations(connection.call([&](const Client& client) { return client.page(request); }));
  }
  add_validations(last);
  json.finish();
}

// Writes the history as TensorBoard events into the folder `arguments.path`.
void write_events(Connection& connection, const v1::GetHistoryRequest& request, const Arguments& arguments) {
  const v1::Job job = connection.call([&](const Client& client) { return client.job(arguments.id); });
  std::optional<EventFile> file;
  connection.for_each_page(request, [&](const v1::History& page) {
    if (!file) file.emplace(arguments.path, job, /*steps_kept=*/0);
    for (const auto& [step, row] : rows_of(page)) {
      if (row.trained) file->add(*row.trained);
      if (row.validated) file->add(*row.validated);
    }
  });
  const std::string path = file.value().path();
  arguments.json ? print_json({{"id", job.id()}, {"path", path}}) : print_result(printable(path) + '\n');
}

}  // namespace

ExitStatus history(const Arguments& arguments) {
  if (arguments.csv && arguments.json) refuse("give --csv or --json, not both");
  v1::GetHistoryRequest request;
  request.set_id(arguments.id);
  request.set_max_points(arguments.points);
  Connection connection(arguments.location, Purpose::kQuery);
  if (!arguments.path.empty()) {
    write_events(connection, request, arguments);
  } else if (arguments.json) {
    print_document(connection, request);
  } else {
    (arguments.csv ? print_csv : print_table)(connection, request);
  }
  return kDone;
}

}  // namespace traind::trainctl
