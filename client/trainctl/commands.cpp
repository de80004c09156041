#include "client/trainctl/commands.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "client/trainctl/interrupt.h"
#include "client/trainctl/job_source.h"
#include "client/trainctl/job_uploads.h"
#include "client/trainctl/output_file.h"
#include "client/trainctl/progress.h"
#include "client/trainctl/results.h"
#include "proto/job_state.h"
#include "proto/schema.h"
#include "proto/warnings.h"

namespace traind::trainctl {
namespace {

template <typename Ask>
ExitStatus query(const Arguments& arguments, const Ask& ask, Purpose purpose = Purpose::kQuery) {
  Connection connection(arguments.location, purpose);
  print_reply(arguments, connection.call(ask));
  return kDone;
}

template <typename Request>
Request request_for(const JobSource& source) {
  Request request;
  *request.mutable_spec() = source.spec;
  request.set_job_file(source.file);
  return request;
}

void upload_if_asked(Connection& connection, const Arguments& arguments, JobSource& source) {
  if (arguments.upload) JobUploader(connection, arguments, source.file).rewrite(source.spec);
}

void announce(const v1::Job& job) {
  print_note("job {}: {}, {}, {} planned", job.id(), printable(model_name(job.spec())),
             job.spec().has_max_seconds() && job.total_steps() == 0 ? fmt::format("{} s", job.spec().max_seconds())
                                                                    : fmt::format("{} steps", job.total_steps()),
             format_bytes(job.planned_bytes()));
}

v1::Job watch(Connection& connection, const v1::Job& job, const std::stop_token& stop) {
  announce(job);
  Progress progress;
  const auto show = [&](const v1::Job& update) { progress.update(update); };
  return connection.follow([&](const Client& client) { return client.watch(job.id(), show, stop); }, stop);
}

v1::Job watch_or_detach(Connection& connection, const v1::Job& job) {
  try {
    const Interrupt interrupt;
    return watch(connection, job, interrupt.token());
  } catch (const Stopped&) {
    print_note("detached: job {} goes on{}. Follow it with `trainctl wait`, or end it with `trainctl cancel`", job.id(),
               connection.owns_daemon() ? " once a daemon runs again" : "");
    throw;
  }
}

// Ctrl-C during the submission takes effect once there is a job to cancel.
v1::Job submit_and_watch_or_cancel(Connection& connection, const JobSource& source) {
  const Interrupt interrupt;
  const v1::Job job = connection.client().submit(request_for<v1::SubmitJobRequest>(source));
  try {
    return watch(connection, job, interrupt.token());
  } catch (const Stopped&) {
    print_note("cancelling job {}; its checkpoints stay", job.id());
    connection.client().cancel(job.id());
    return connection.client().watch(job.id(), [](const v1::Job&) {});
  }
}

ExitStatus conclude(const Arguments& arguments, const v1::Job& job) {
  print_reply(arguments, job);
  if (job.state() == v1::JOB_STATE_SUCCEEDED) return kDone;
  print_note("trainctl: job {} {}{}", job.id(), state_name(job.state()),
             job.reason().empty() ? "" : ": " + job.reason());
  return kFailed;
}

// A chunk of a log may end inside a character, and a line may have any length. This is how much of `text` to print now.
size_t whole_lines_in(std::string_view text) {
  constexpr size_t kLongestLine = 1 << 20;
  if (const size_t end = text.rfind('\n') + 1; end > 0 || text.size() < kLongestLine) return end;
  size_t last_character = text.size() - 1;
  while (last_character > text.size() - 4 && (text[last_character] & 0xC0) == 0x80) --last_character;
  return last_character;
}

// As a JSON string, with its quotes.
std::string json_text(std::string_view text) {
  google::protobuf::Value value;
  value.set_string_value(printable_lines(text));
  return to_json(value);
}

}  // namespace

ExitStatus submit(const Arguments& arguments) {
  if (!arguments.grid.empty() || arguments.folds) return submit_grid(arguments);
  JobSource source = read_job(arguments.job_file, arguments.assignments);
  Connection connection(arguments.location, Purpose::kSubmit);
  upload_if_asked(connection, arguments, source);
  const v1::Job job = connection.client().submit(request_for<v1::SubmitJobRequest>(source));
  if (arguments.wait) return conclude(arguments, watch_or_detach(connection, job));
  for (const std::string& warning : job.warnings()) print_warning(warning);
  arguments.json ? print_json(job) : print_result(printable(job.id()) + '\n');
  return kDone;
}

ExitStatus run(const Arguments& arguments) {
  JobSource source = read_job(arguments.job_file, arguments.assignments);
  const bool exports = !arguments.output.empty();
  if (exports) {
    const OutputFile trial(arguments.output);  // A bad path is found now, not after the training.
    export_format(arguments.output);           // So is a bad ending.
  }
  Connection connection(arguments.location, Purpose::kRun, data_roots_for(source));
  upload_if_asked(connection, arguments, source);
  const v1::Job job = submit_and_watch_or_cancel(connection, source);
  const ExitStatus outcome = conclude(arguments, job);
  if (exports && outcome == kDone)
    print_note_text(describe_file(arguments.output, download_weights(connection, job.id(), arguments)));
  return outcome;
}

ExitStatus plan(const Arguments& arguments) {
  JobSource source = read_job(arguments.job_file, arguments.assignments);
  std::optional<OutputFile> picture;
  if (!arguments.output.empty()) {
    if (!arguments.output.ends_with(".svg")) refuse("the picture is SVG, so {:?} must end in .svg", arguments.output);
    picture.emplace(arguments.output);
  }
  const bool needs_other_jobs = source.spec.has_resume_from() || source.spec.model().weights().starts_with("job://");
  Connection connection(arguments.location, needs_other_jobs ? Purpose::kCompute : Purpose::kPlan,
                        data_roots_for(source));
  upload_if_asked(connection, arguments, source);
  auto request = request_for<v1::PlanJobRequest>(source);
  request.set_for_device(arguments.for_device);
  request.set_picture(picture.has_value());
  request.set_picture_phase(arguments.phase);
  v1::Plan reply = connection.call([&](const Client& client) { return client.plan(request); });
  if (picture) {
    picture->write(std::exchange(*reply.mutable_picture(), ""));
    picture->commit();
  }
  print_reply(arguments, reply);
  check_accepted(reply);
  return kDone;
}

void check_accepted(const v1::Plan& plan) {
  for (const std::string& warning : plan.warnings()) {
    if (warning.starts_with(kRefusalWarning)) refuse("{}", warning.substr(kRefusalWarning.size()));
  }
}

ExitStatus status(const Arguments& arguments) {
  return query(arguments, [&](const Client& client) { return client.job(arguments.id); });
}

ExitStatus wait_for(Connection& connection, const Arguments& arguments, const std::vector<std::string>& ids) {
  size_t succeeded = 0;
  for (const std::string& id : ids) {
    if (!arguments.json && &id != ids.data()) print_result("\n");
    try {
      const v1::Job job = connection.follow([&](const Client& client) { return client.job(id); });
      if (conclude(arguments, watch_or_detach(connection, job)) == kDone) ++succeeded;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound || ids.size() == 1) throw;
      report(error);  // It has been deleted meanwhile.
    }
  }
  if (ids.size() > 1) print_note("{} of {} jobs succeeded", succeeded, ids.size());
  return succeeded == ids.size() ? kDone : kFailed;
}

ExitStatus logs(const Arguments& arguments) {
  Connection connection(arguments.location, Purpose::kQuery);
  // Without -f, --json makes one document of the whole log. This is what is left to print before its text.
  const bool is_one_document = arguments.json && !arguments.follow;
  std::string opening = fmt::format(R"({{"id":{},"text":")", json_text(arguments.id));
  const auto print = [&](const std::string& text) {
    if (!arguments.json) return print_result(printable_lines(text));
    if (!is_one_document) return print_json({{"id", arguments.id}, {"text", text}});
    const std::string quoted = json_text(text);
    print_result(std::exchange(opening, "") + quoted.substr(1, quoted.size() - 2));
  };
  v1::StreamLogsRequest request;
  request.set_id(arguments.id);
  std::string pending;
  const auto read = [&](const Client& client) {
    // Nothing can be added to the log while this command's own idle daemon holds the state directory.
    request.set_follow(arguments.follow && !connection.owns_daemon());
    client.logs(request, [&](const v1::Chunk& chunk) {
      request.set_offset(chunk.next_offset());  // For a retry.
      pending += chunk.data();
      if (const size_t end = whole_lines_in(pending); end > 0) {
        print(pending.substr(0, end));
        pending.erase(0, end);
      }
    });
  };
  if (arguments.follow) connection.call([&](const Client& client) { return client.job(arguments.id); });
  arguments.follow ? connection.follow(read) : connection.call(read);
  if (!pending.empty() || is_one_document) print(pending);
  if (is_one_document) print_result("\"}\n");
  return kDone;
}

ExitStatus checkpoints(const Arguments& arguments) {
  Connection connection(arguments.location, Purpose::kQuery);
  const auto list = connection.call([&](const Client& client) { return client.checkpoints(arguments.id); });
  const v1::Job job = connection.call([&](const Client& client) { return client.job(arguments.id); });
  arguments.json ? print_json(list) : print_result(describe_checkpoints(list, job));
  return kDone;
}

ExitStatus devices(const Arguments& arguments) {
  return query(arguments, [](const Client& client) { return client.devices(); }, Purpose::kCompute);
}

ExitStatus schema(const Arguments& /*arguments*/) {
  print_result(job_file_schema());
  return kDone;
}

ExitStatus report(const std::exception& error) {
  print_note("trainctl: {}", error.what());
  const auto* known = dynamic_cast<const Error*>(&error);
  switch (known ? known->code() : ErrorCode::kInternal) {
    case ErrorCode::kUnavailable: return kNoDaemon;
    case ErrorCode::kDataLoss:
    case ErrorCode::kInternal: return kFailed;
    default: return kRefused;
  }
}

}  // namespace traind::trainctl
