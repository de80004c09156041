#include <random>

#include "client/trainctl/commands.h"
#include "client/trainctl/job_source.h"
#include "client/trainctl/results.h"
#include "proto/grid.h"

namespace traind::trainctl {
namespace {

std::string new_request_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

}  // namespace

ExitStatus submit_grid(const Arguments& arguments) {
  const JobSource source = read_job(arguments.job_file, arguments.assignments);
  v1::SubmitGridRequest request;
  *request.mutable_spec() = source.spec;
  request.set_job_file(source.file);
  request.set_request_id(new_request_id());
  if (arguments.folds) request.set_folds(*arguments.folds);
  for (const std::string& axis : arguments.grid) {
    if (printable_lines(axis) != axis) refuse("--grid {}: it has a control code, or is not valid UTF-8", axis);
    request.add_grid(axis);
  }
  const size_t count = expand_grid(request, "").size();  // A slip of the keyboard is found before anything is sent.

  Connection connection(arguments.location, Purpose::kSubmit);
  connection.client().devices();  // Only a daemon that has answered is waited for, should it go away.
  if (status_columns()) print_status(fmt::format("planning {} jobs", count));
  const v1::Grid grid = connection.follow([&](const Client& client) { return client.submit(request); });
  print_note("queued {} job{} with the label {}={}", grid.ids_size(), grid.ids_size() == 1 ? "" : "s", kSweepLabel,
             printable(grid.sweep()));
  if (arguments.wait) return wait_for(connection, arguments, {grid.ids().begin(), grid.ids().end()});
  for (const std::string& warning : grid.warnings()) print_warning(warning);
  for (const std::string& id : grid.ids()) {
    arguments.json ? print_json(connection.call([&](const Client& client) { return client.job(id); }))
                   : print_result(printable(id) + '\n');
  }
  return kDone;
}

}  // namespace traind::trainctl
