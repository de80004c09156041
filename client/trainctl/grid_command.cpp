#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "client/trainctl/commands.h"
#include "client/trainctl/job_source.h"
#include "client/trainctl/job_uploads.h"
#include "client/trainctl/results.h"
#include "proto/grid.h"
#include "proto/job_file.h"
#include "proto/spec_fields.h"

namespace traind::trainctl {
namespace {

std::string new_request_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

bool are_equal(const google::protobuf::Value& one, const google::protobuf::Value& other) {
  return text_of(one) == text_of(other);
}

// Uploads what the grid's jobs read, and puts URIs in the place of the paths in the request's spec and axes.
void upload_paths(JobUploader& uploader, v1::SubmitGridRequest& request) {
  std::vector<GridPoint> points = expand_grid(request, "");
  for (GridPoint& point : points) uploader.rewrite(point.spec);

  const SpecFields first = fields_of(points.front().spec);
  for (const auto& [field, value] : fields_of(request.spec())) {
    if (!is_path_field(field) || !first.contains(field) || are_equal(value, first.at(field))) continue;
    override_field(*request.mutable_spec(), field + "=" + to_json(first.at(field)));
  }
  size_t stride = points.size();  // From a point to the one with the axis's next value.
  for (std::string& text : *request.mutable_grid()) {
    GridAxis axis = parse_grid_axis(text);
    stride /= axis.values.size();
    if (!is_path_field(axis.field)) continue;
    for (size_t i = 0; i < axis.values.size(); ++i) {
      const SpecFields fields = fields_of(points[i * stride].spec);
      if (fields.contains(axis.field)) axis.values[i] = to_json(fields.at(axis.field));
    }
    text = fmt::format("{}={}", axis.field, fmt::join(axis.values, ","));
  }

  const std::vector<GridPoint> sent = expand_grid(request, "");
  for (size_t i = 0; i < points.size(); ++i) {
    SpecFields fields = fields_of(sent[i].spec);
    for (const auto& [field, value] : fields_of(points[i].spec)) {
      if (!is_path_field(field) || are_equal(value, fields[field])) continue;
      refuse(
          "--upload cannot send {} for each job of this grid, as it is inside another value or shares its upload with "
          "one; run `trainctl upload` first, and give the grid its upload://NAME",
          field);
    }
  }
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
  if (arguments.upload) {
    JobUploader uploader(connection, arguments, source.file);
    upload_paths(uploader, request);
  }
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
