#pragma once

#include <optional>
#include <span>

#include "server/scheduler/room.h"

namespace traind {

// A job that may be stopped.
struct PossibleVictim {
  int64_t priority = 0;
  // Greater for a job that got its turn later.
  int64_t turn = 0;
  Holding holding;
};

// Chooses the jobs to stop so that `room` meets `demand`, and returns their indexes in ascending order. Returns
// nothing if stopping all of them would not do.
//
// The choice has the fewest jobs of the highest priority, then the fewest of the next, and so on down. Of equal choices
// it is the one that spares the jobs with the earliest turns. That is a knapsack problem, so the search ends after a
// fixed amount of work, which is enough for any 14 jobs. Past that, the choice still has no job that could be spared,
// and none of a higher priority than is needed.
std::optional<std::vector<size_t>> choose_victims(const RoomDemand& demand, const FreeRoom& room,
                                                  std::span<const PossibleVictim> jobs);

}  // namespace traind
