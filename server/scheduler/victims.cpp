#include "server/scheduler/victims.h"

#include <algorithm>
#include <numeric>

namespace traind {
namespace {

constexpr int kMostVisits = 1 << 15;

struct VictimSet {
  std::vector<size_t> jobs;
  // Theirs, highest first. So the vector that compares less is the better choice.
  std::vector<int64_t> priorities;
};

// Branch and bound. It begins with every job stopped, and tries to spare each in turn before it tries to stop it. So a
// set is always met before the sets that contain it, and the first one is that of a greedy search.
class VictimSearch {
 public:
  // `room` is what would be free without any of the jobs, and meets the demand. `order` is by falling priority.
  VictimSearch(const RoomDemand& demand, FreeRoom room, std::span<const PossibleVictim> jobs,
               std::span<const size_t> order)
      : demand_(demand), room_(std::move(room)), jobs_(jobs), order_(order) {}

  VictimSet run() {
    visit(0);
    return std::move(*best_);
  }

 private:
  void visit(size_t depth) {
    if (best_ && (++visits_ > kMostVisits || stopped_.priorities >= best_->priorities)) return;
    if (depth == order_.size()) {
      best_ = stopped_;
      return;
    }
    const PossibleVictim& job = jobs_[order_[depth]];
    room_.take(job.holding);
    if (room_.meets(demand_)) visit(depth + 1);
    room_.give_back(job.holding);

    stopped_.jobs.push_back(order_[depth]);
    stopped_.priorities.push_back(job.priority);
    visit(depth + 1);
    stopped_.jobs.pop_back();
    stopped_.priorities.pop_back();
  }

  const RoomDemand& demand_;
  FreeRoom room_;
  const std::span<const PossibleVictim> jobs_;
  const std::span<const size_t> order_;
  VictimSet stopped_;
  std::optional<VictimSet> best_;
  int visits_ = 0;
};

}  // namespace

std::optional<std::vector<size_t>> choose_victims(const RoomDemand& demand, const FreeRoom& room,
                                                  std::span<const PossibleVictim> jobs) {
  FreeRoom emptied = room;
  for (const PossibleVictim& job : jobs) emptied.give_back(job.holding);
  if (!emptied.meets(demand)) return std::nullopt;

  const auto search = [&](const auto& spared_first) {
    std::vector<size_t> order(jobs.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {},
                             [&](size_t index) { return std::pair(-jobs[index].priority, spared_first(jobs[index])); });
    return VictimSearch(demand, emptied, jobs, order).run();
  };
  VictimSet chosen = search([](const PossibleVictim& job) { return job.turn; });
  // Where the work runs out, a search that spares the small jobs first has come closer to the fewest.
  VictimSet large =
      search([](const PossibleVictim& job) { return job.holding.bytes * std::ssize(job.holding.devices); });
  if (large.priorities < chosen.priorities) chosen = std::move(large);
  std::ranges::sort(chosen.jobs);
  return std::move(chosen.jobs);
}

}  // namespace traind
