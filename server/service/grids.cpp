#include "server/service/grids.h"

#include <algorithm>
#include <map>

#include "base/error.h"

namespace traind {
namespace {

constexpr int kMaxWarnings = 100;

}  // namespace

std::string grid_request_id(const std::string& request_id, size_t index) {
  return request_id.empty() ? "" : fmt::format("{}\n{}", request_id, index);
}

std::vector<std::string> find_grid(const Store& store, const std::string& owner, const std::string& request_id) {
  std::vector<std::string> ids;
  for (size_t index = 0; index < kMaxGridJobs && !request_id.empty(); ++index) {
    if (const auto id = store.find_request(owner, grid_request_id(request_id, index))) ids.push_back(*id);
  }
  return ids;
}

void for_each_point(const std::vector<GridPoint>& points, const std::function<void(size_t)>& step) {
  for (size_t index = 0; index < points.size(); ++index) {
    try {
      step(index);
    } catch (const Error& error) {
      if (points[index].title.empty()) throw;
      fail(error.code(), "no job of the grid is queued. With {}: {}", points[index].title, error.what());
    }
  }
}

GridReferences::GridReferences(std::vector<GridPoint>& points, const Components& components, Scheduler& scheduler) {
  std::map<std::string, std::string> pinned_weights, pinned_states;
  for_each_point(points, [&](size_t index) {
    v1::JobSpec& spec = points[index].spec;
    const std::string weights = spec.model().weights(), state = spec.resume_from();
    if (pinned_weights.contains(weights)) spec.mutable_model()->set_weights(pinned_weights[weights]);
    if (pinned_states.contains(state)) spec.set_resume_from(pinned_states[state]);
    references_.push_back(std::make_unique<References>(spec, components, scheduler));
    if (!weights.empty()) pinned_weights[weights] = spec.model().weights();
    if (!state.empty()) pinned_states[state] = spec.resume_from();
  });
}

v1::Grid describe_grid(const Scheduler& scheduler, const std::vector<std::string>& ids) {
  v1::Grid grid;
  for (const std::string& id : ids) {
    const v1::Job job = scheduler.snapshot(id).job;
    if (job.spec().labels().contains(kSweepLabel)) grid.set_sweep(job.spec().labels().at(kSweepLabel));
    grid.add_ids(id);
    for (const std::string& warning : job.warnings()) {
      if (grid.warnings_size() < kMaxWarnings && std::ranges::count(grid.warnings(), warning) == 0) {
        grid.add_warnings(warning);
      }
    }
  }
  return grid;
}

}  // namespace traind
