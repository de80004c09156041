#include <algorithm>
#include <cctype>
#include <functional>

#include "client/trainctl/commands.h"
#include "client/trainctl/comparison_view.h"
#include "client/trainctl/results.h"
#include "proto/job_state.h"

namespace traind::trainctl {
namespace {

v1::JobState parse_state(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  v1::JobState state = v1::JOB_STATE_UNSPECIFIED;
  v1::JobState_Parse("JOB_STATE_" + name, &state);
  return state;
}

v1::ListJobsRequest filter_of(const Arguments& arguments) {
  v1::ListJobsRequest request;
  for (const std::string& label : arguments.labels) {
    const size_t equals = label.find('=');
    if (equals == std::string::npos) refuse("--label {}: expected KEY=VALUE, as in team=vision", label);
    const std::string key = label.substr(0, equals);
    if (!request.mutable_labels()->insert({key, label.substr(equals + 1)}).second) {
      refuse("--label {} is given twice, and a job has one value for each key", key);
    }
  }
  request.set_owner(arguments.owner);
  if (printable_lines(arguments.search) != arguments.search) refuse("--search has a control code, or is not UTF-8");
  request.set_search(arguments.search);
  request.set_state(parse_state(arguments.state));
  if (!arguments.state.empty() && request.state() == v1::JOB_STATE_UNSPECIFIED) {
    refuse("--state {}: give queued, running, paused, succeeded, failed or cancelled", arguments.state);
  }
  return request;
}

struct Action {
  // Whether the action applies to a job that the filter found.
  std::function<bool(const v1::Job&)> applies;
  std::function<void(const Client&, const std::string& id)> act;
  Purpose purpose = Purpose::kQuery;
};

// Waiting jobs come first, or each would start in turn as the one before it stopped. Jobs to resume keep their order.
std::vector<std::string> chosen_ids(Connection& connection, const v1::ListJobsRequest& filter, const Action& action) {
  struct Chosen {
    std::string id;
    int32_t priority;
    bool is_running;
  };
  std::vector<Chosen> jobs;
  connection.for_each_page(filter, [&](const v1::ListJobsResponse& page) {
    for (const v1::Job& job : page.jobs()) {
      if (action.applies(job)) jobs.push_back({job.id(), job.spec().priority(), job.state() == v1::JOB_STATE_RUNNING});
    }
  });
  if (action.purpose == Purpose::kResume) {
    std::ranges::reverse(jobs);
    std::ranges::stable_sort(jobs, std::greater(), &Chosen::priority);
  }
  std::ranges::stable_partition(jobs, std::logical_not(), &Chosen::is_running);
  std::vector<std::string> ids(jobs.size());
  std::ranges::transform(jobs, ids.begin(), &Chosen::id);
  if (ids.empty()) print_note("no job matches");
  return ids;
}

// One job's refusal does not stop the rest.
ExitStatus act_on_each(const Arguments& arguments, const Action& action) {
  v1::ListJobsRequest filter = filter_of(arguments);
  const bool has_filter = !arguments.labels.empty() || !arguments.state.empty() || !arguments.owner.empty();
  if (has_filter == !arguments.ids.empty())
    refuse("give jobs' ids, or else choose them with --label, --state or --owner");
  Connection connection(arguments.location, action.purpose);
  if (has_filter && filter.owner().empty()) {
    // Others may use the same labels, and a member can change only their own jobs.
    const v1::Identity identity = connection.call([](const Client& client) { return client.identity(); });
    if (identity.role() == "member") filter.set_owner(identity.name());
  }
  ExitStatus worst = kDone;
  for (const std::string& id : has_filter ? chosen_ids(connection, filter, action) : arguments.ids) {
    try {
      connection.call([&](const Client& client) { action.act(client, id); });
    } catch (const Error& error) {
      worst = std::max(worst, report(error));
      if (worst == kNoDaemon) break;
    }
  }
  return worst;
}

auto changing_state(const Arguments& arguments, v1::Job (Client::*change)(const std::string&) const) {
  return [&arguments, change](const Client& client, const std::string& id) {
    const v1::Job job = (client.*change)(id);
    if (arguments.json) return print_json(job);
    const bool explains = job.state() == v1::JOB_STATE_RUNNING && !job.reason().empty();
    print_result(fmt::format("{} {}{}\n", printable(job.id()), state_name(job.state()),
                             explains ? ": " + printable(job.reason()) : ""));
  };
}

}  // namespace

ExitStatus list(const Arguments& arguments) {
  const v1::ListJobsRequest filter = filter_of(arguments);
  Connection connection(arguments.location, Purpose::kQuery);
  if (!arguments.json) {
    Table table = job_table();
    connection.for_each_page(filter, [&](const v1::ListJobsResponse& page) { print_result(describe(page, table)); });
    return kDone;
  }
  JsonStream json(v1::ListJobsResponse(), print_result);
  connection.for_each_page(filter, [&](const v1::ListJobsResponse& page) {
    for (const v1::Job& job : page.jobs()) json.add("jobs", job);
  });
  json.finish();
  return kDone;
}

ExitStatus compare(const Arguments& arguments) {
  if (arguments.csv && arguments.json) refuse("give --csv or --json, not both");
  const v1::ListJobsRequest filter = filter_of(arguments);
  v1::CompareJobsRequest request;
  request.mutable_ids()->Assign(arguments.ids.begin(), arguments.ids.end());
  *request.mutable_labels() = filter.labels();
  request.set_state(filter.state());
  request.set_search(filter.search());
  request.set_owner(filter.owner());
  Connection connection(arguments.location, Purpose::kQuery);
  const v1::Comparison comparison = connection.call([&](const Client& client) { return client.compare(request); });
  if (comparison.jobs().empty()) fail(ErrorCode::kNotFound, "no job matches");
  if (arguments.json) {
    print_json(comparison);
  } else {
    print_result(arguments.csv ? comparison_csv(comparison) : describe_comparison(comparison));
  }
  for (const std::string& warning : comparison.warnings()) print_warning(warning);
  return kDone;
}

ExitStatus wait(const Arguments& arguments) {
  const v1::ListJobsRequest filter = filter_of(arguments);
  const bool has_filter = filter.ByteSizeLong() > 0;
  if (has_filter == !arguments.ids.empty())
    refuse("give jobs' ids, or else choose them with --label, --state or --owner");
  Connection connection(arguments.location, Purpose::kWait);
  std::vector<std::string> ids = arguments.ids;
  // A wrong id is refused before any waiting.
  for (const std::string& id : ids) connection.call([&](const Client& client) { return client.job(id); });
  if (has_filter) {
    connection.for_each_page(filter, [&](const v1::ListJobsResponse& page) {
      for (const v1::Job& job : page.jobs()) ids.push_back(job.id());
    });
    if (ids.empty()) fail(ErrorCode::kNotFound, "no job matches");
    std::ranges::reverse(ids);
  }
  return wait_for(connection, arguments, ids);
}

ExitStatus pause(const Arguments& arguments) {
  return act_on_each(arguments, {std::not_fn(has_ended), changing_state(arguments, &Client::pause)});
}

ExitStatus resume(const Arguments& arguments) {
  const auto applies = [&](const v1::Job& job) {
    return job.state() == v1::JOB_STATE_PAUSED || !arguments.state.empty();
  };
  return act_on_each(arguments, {applies, changing_state(arguments, &Client::resume), Purpose::kResume});
}

ExitStatus cancel(const Arguments& arguments) {
  return act_on_each(arguments, {std::not_fn(has_ended), changing_state(arguments, &Client::cancel)});
}

ExitStatus delete_jobs(const Arguments& arguments) {
  const auto applies = [&](const v1::Job& job) { return has_ended(job) || !arguments.state.empty(); };
  const auto act = [&](const Client& client, const std::string& id) {
    client.remove(id);
    arguments.json ? print_json({{"id", id}}) : print_result(printable(id) + " deleted\n");
  };
  return act_on_each(arguments, {applies, act});
}

}  // namespace traind::trainctl
