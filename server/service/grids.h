#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "proto/grid.h"
#include "server/service/references.h"

namespace traind {

// The request id under which a grid's job is stored. Empty if the grid has none.
std::string grid_request_id(const std::string& request_id, size_t index);

// The jobs that are left of the grid that `owner` submitted with this request id.
std::vector<std::string> find_grid(const Store& store, const std::string& owner, const std::string& request_id);

// Calls `step` with each index. An Error that it throws is thrown again with the point's title.
void for_each_point(const std::vector<GridPoint>& points, const std::function<void(size_t)>& step);

// The checkpoints that a grid's points start from. Points that name the same one get the same step, even if its job is
// still running.
class GridReferences {
 public:
  // Rewrites each point's references to name their steps.
  GridReferences(std::vector<GridPoint>& points, const Components& components, Scheduler& scheduler);

  const References& operator[](size_t index) const { return *references_[index]; }

 private:
  std::vector<std::unique_ptr<References>> references_;
};

v1::Grid describe_grid(const Scheduler& scheduler, const std::vector<std::string>& ids);

}  // namespace traind
