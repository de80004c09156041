// Whom the queue preempts, and whose turn it is. preemption_test.cpp has the same through a daemon.

#include "server/scheduler/victims.h"

#include <numeric>
#include <random>
#include <set>

#include "tests/server/queue_support.h"

namespace traind {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::IsEmpty;

struct Dice {
  int below(int limit) { return static_cast<int>(random() % limit); }
  std::vector<size_t> some_of(int devices, int count) {
    std::vector<size_t> all(devices);
    std::iota(all.begin(), all.end(), 0);
    std::ranges::shuffle(all, random);
    all.resize(count);
    return all;
  }

  std::mt19937 random{22};  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
};

struct Shortage {
  Shortage(Dice& dice, int devices, int count) {
    for (int i = 0; i < devices; ++i) room.devices.push_back({dice.below(2), dice.below(30)});
    room.host_bytes = dice.below(20);
    for (int i = 0; i < count; ++i) {
      const int ranks = dice.below(3) == 0 ? 1 + dice.below(devices) : 1;
      jobs.push_back({dice.below(3) - 1, i, {dice.some_of(devices, ranks), dice.below(40), dice.below(10)}});
    }
    const int usable = 1 + dice.below(devices);
    demand = {dice.some_of(devices, usable), 1 + dice.below(usable), dice.below(80), dice.below(30)};
  }

  // Shares no arithmetic with the search.
  bool is_met_without(const std::vector<size_t>& stopped) const {
    int64_t host_bytes = room.host_bytes;
    for (const size_t job : stopped) host_bytes += jobs[job].holding.host_bytes;
    const auto is_ready = [&](size_t device) {
      auto [slots, bytes] = room.devices[device];
      for (const size_t job : stopped) {
        if (std::ranges::count(jobs[job].holding.devices, device) == 0) continue;
        ++slots;
        bytes += jobs[job].holding.bytes;
      }
      return slots > 0 && bytes >= demand.bytes;
    };
    return host_bytes >= demand.host_bytes && std::ranges::count_if(demand.usable, is_ready) >= demand.count;
  }

  // The victims of each priority from the highest down, and then whether each job is one, the most senior first.
  std::vector<int> cost(const std::vector<size_t>& stopped) const {
    std::vector<int> cost(3 + 3 * jobs.size());
    for (const size_t job : stopped) {
      const size_t level = 1 - jobs[job].priority;
      ++cost[level];
      cost[3 + level * jobs.size() + jobs[job].turn] = 1;
    }
    return cost;
  }

  std::optional<std::vector<size_t>> best_of_all_subsets() const {
    std::optional<std::vector<size_t>> best;
    for (unsigned mask = 0; mask < 1U << jobs.size(); ++mask) {
      std::vector<size_t> stopped;
      for (size_t job = 0; job < jobs.size(); ++job) {
        if ((mask >> job & 1) != 0) stopped.push_back(job);
      }
      if (is_met_without(stopped) && (!best || cost(stopped) < cost(*best))) best = stopped;
    }
    return best;
  }

  FreeRoom room;
  std::vector<PossibleVictim> jobs;
  RoomDemand demand;
};

TEST(Victims, AreTheBestOfAllSubsets) {
  Dice dice;
  int with_several = 0;
  for (int round = 0; round < 500; ++round) {
    const int devices = 1 + dice.below(4);
    const Shortage shortage(dice, devices, round == 0 ? 14 : dice.below(9));
    const auto chosen = choose_victims(shortage.demand, shortage.room, shortage.jobs);
    ASSERT_EQ(chosen, shortage.best_of_all_subsets()) << "round " << round;
    with_several += chosen && chosen->size() > 1 ? 1 : 0;
  }
  EXPECT_GT(with_several, 50);
}

TEST(Victims, AmongHundredsNoneCouldBeSparedAndNoneIsHigherThanNeeded) {
  Dice dice;
  for (int round = 0; round < 10; ++round) {
    Shortage shortage(dice, 16, 300);
    shortage.demand.bytes += 300;
    const std::vector<size_t> chosen = choose_victims(shortage.demand, shortage.room, shortage.jobs).value();
    ASSERT_TRUE(shortage.is_met_without(chosen));
    int64_t highest = -1;
    for (const size_t spared : chosen) {
      std::vector<size_t> others = chosen;
      std::erase(others, spared);
      ASSERT_FALSE(shortage.is_met_without(others));
      highest = std::max(highest, shortage.jobs[spared].priority);
    }
    std::vector<size_t> lower;
    for (size_t job = 0; job < shortage.jobs.size(); ++job) {
      if (shortage.jobs[job].priority < highest) lower.push_back(job);
    }
    ASSERT_FALSE(shortage.is_met_without(lower));
  }
}

// "VICTIM>ID" for each.
std::vector<std::string> preempted(Queue& queue) {
  std::vector<std::string> found;
  for (const auto& [victim, id, priority] : queue.take_preemptions()) found.push_back(fmt::format("{}>{}", victim, id));
  return found;
}

TEST(Preemption, TheRoomGoesToTheJobThatItWasMadeFor) {
  Queue queue(devices_of(1, 100), 4);
  queue.push({"a", 0, 1, 40});
  queue.push({"b", 0, 2, 40});
  place_all(queue);
  queue.push({.id = "urgent", .priority = 5, .sequence = 3, .bytes = 90, .owner = "ann"});
  EXPECT_THAT(place_all(queue), IsEmpty());
  EXPECT_THAT(preempted(queue), ElementsAre("a>urgent", "b>urgent"));
  EXPECT_EQ(queue.reason("urgent"), "waiting for a, b to stop and make room");

  queue.remove("a");
  queue.push({.id = "a", .sequence = 1, .bytes = 40, .turn = 1});
  queue.push({.id = "rival", .priority = 5, .sequence = 0, .bytes = 50, .owner = "bob"});
  EXPECT_THAT(place_all(queue), IsEmpty());
  EXPECT_TRUE(queue.try_reserve({"cpu:0", 20}));
  EXPECT_FALSE(queue.reserve_for_planning("cpu:0", 20));
  queue.remove("b");
  EXPECT_THAT(place_all(queue), ElementsAre("urgent@cpu:0"));
  EXPECT_THAT(preempted(queue), IsEmpty());
}

TEST(Preemption, NoneIsStoppedUnlessThatMakesRoom) {
  Queue queue(devices_of(1, 100), 4);
  queue.push({.id = "firm", .sequence = 1, .bytes = 30, .is_preemptible = false});
  queue.push({"equal", 5, 2, 10});
  queue.push({"low", 0, 3, 30});
  place_all(queue);
  const Queue::Reservation query{"cpu:0", 20};
  ASSERT_FALSE(queue.try_reserve(query));
  queue.push({"urgent", 5, 4, 60});
  queue.push({"small", 0, 5, 1});
  EXPECT_THAT(place_all(queue), IsEmpty());
  EXPECT_THAT(preempted(queue), IsEmpty());
  EXPECT_THAT(queue.reason("urgent"), EndsWith("is free; firm is not preemptible"));
  queue.release(query);
  EXPECT_THAT(place_all(queue), IsEmpty());
  EXPECT_THAT(preempted(queue), ElementsAre("low>urgent"));
}

TEST(Preemption, HostMemoryIsFreedOnAnyDevice) {
  Queue queue(devices_of(3, 100), 1, 10);
  queue.push({"hungry", 0, 1, 1, 8});
  queue.push({"modest", 0, 2, 1, 1});
  place_all(queue);
  queue.push({"urgent", 1, 3, 1, 5});
  place_all(queue);
  EXPECT_THAT(preempted(queue), ElementsAre("hungry>urgent"));
}

TEST(Preemption, SeveralUrgentJobsMakeRoomAtOnceAndEachKeepsItsOwn) {
  Queue queue(devices_of(1, 100), 2);
  queue.push({"a", 0, 1, 50});
  queue.push({"b", 0, 2, 50});
  place_all(queue);
  queue.push({"first", 1, 3, 50});
  queue.push({"second", 1, 4, 50});
  place_all(queue);
  EXPECT_THAT(preempted(queue), ElementsAre("b>first", "a>second"));

  queue.push({"highest", 2, 5, 50});
  queue.remove("a");
  EXPECT_THAT(place_all(queue), ElementsAre("highest@cpu:0"));
  queue.remove("b");
  EXPECT_THAT(place_all(queue), ElementsAre("first@cpu:0"));
  EXPECT_THAT(preempted(queue), IsEmpty());
}

TEST(Preemption, AJobThatIsLeavingAnywaySparesTheOthers) {
  for (const bool pauses : {true, false}) {
    Queue queue(devices_of(2, 100), 1);
    queue.push({"leaving", 3, 1, 1});
    queue.push({"low", 0, 2, 1});
    place_all(queue);
    pauses ? queue.set_pausing("leaving", true) : queue.set_cancelled("leaving");
    queue.push({"urgent", 5, 3, 1});
    place_all(queue);
    EXPECT_EQ(preempted(queue), std::vector<std::string>(pauses ? 1 : 0, "leaving>urgent"));
  }
}

TEST(Preemption, NoJobStartsWhereAVictimOnItsWayBackWouldStopIt) {
  Queue queue(devices_of(2, 100), 1);
  queue.push({"short", 9, 1, 1});
  queue.push({"victim", 3, 2, 1});
  queue.push({"low", 0, 3, 1});
  place_all(queue);
  queue.push({"urgent", 5, 4, 1});
  place_all(queue);
  queue.remove("urgent");
  queue.remove("short");
  EXPECT_THAT(place_all(queue), IsEmpty());
  EXPECT_EQ(queue.reason("low"), "waiting behind victim, which is being preempted");
}

TEST(Preemption, AVictimGoesBackToItsOwnCoresWhereTheyAreSplitUnevenly) {
  for (const int odd_cores : {0, 1}) {
    std::vector<v1::Device> devices = devices_of(2, 100);
    devices[0].mutable_cores()->Resize(odd_cores, 0);
    Queue queue(devices, 1);
    queue.push({.id = "victim", .bytes = 1, .home = {"cpu:1"}});
    EXPECT_THAT(place_all(queue), ElementsAre(odd_cores > 0 ? "victim@cpu:1" : "victim@cpu:0"));
  }
}

TEST(Preemption, IsLeftToSlurm) {
  Queue queue(devices_of(1, 100), 1, 0, /*uses_cluster=*/true);
  for (size_t job = 0; job <= Queue::kMostClusterJobs; ++job) queue.push({.id = std::to_string(job)});
  place_all(queue);
  queue.push({.id = "urgent", .priority = 1});
  EXPECT_THAT(place_all(queue), IsEmpty());
  EXPECT_THAT(preempted(queue), IsEmpty());
  queue.remove("0");
  EXPECT_THAT(place_all(queue), ElementsAre("urgent@cpu:0"));
}

// Jobs come, end and stop in any order. Whatever starts is left alone until the next job comes or ends.
TEST(Preemption, TheLedgerHoldsAndNothingThrashesUnderRandomTraffic) {
  Dice dice;
  Queue queue(devices_of(3, 100), 3, 60);
  std::map<std::string, Queue::Entry> jobs;
  std::set<std::string> running;
  std::set<std::string> stopping;
  int preemptions = 0;
  const auto any_of = [&](const std::set<std::string>& ids) {
    return *std::next(ids.begin(), dice.below(static_cast<int>(ids.size())));
  };
  const auto dispatch = [&] {
    std::set<std::string> started;
    while (const auto placement = queue.place_next()) {
      jobs[placement->id].turn = placement->turn;
      started.insert(placement->id);
    }
    for (const auto& [victim, id, priority] : queue.take_preemptions()) {
      ASSERT_EQ(running.erase(victim), 1) << victim << " had only just started";
      ASSERT_TRUE(jobs[victim].is_preemptible && jobs[victim].priority < priority);
      stopping.insert(victim);
      ++preemptions;
    }
    running.merge(started);
    int64_t host_bytes = 0;
    for (const v1::Device& device : queue.devices()) {
      ASSERT_LE(device.reserved_bytes(), 100);
      ASSERT_LE(device.job_ids_size(), 3);
      for (const std::string& id : device.job_ids()) host_bytes += jobs[id].host_bytes;
    }
    ASSERT_LE(host_bytes, 60);
  };
  for (int count = 0; count < 1000 || !running.empty() || !stopping.empty();) {
    if (!stopping.empty() && dice.below(2) == 0) {
      const std::string id = stopping.extract(any_of(stopping)).value();
      queue.remove(id);
      queue.push(jobs[id]);
    } else if (count < 1000 && queue.waiting() < 6 && dice.below(2) == 0) {
      const std::string id = std::to_string(++count);
      queue.push(jobs[id] = {.id = id,
                             .priority = dice.below(4),
                             .sequence = count,
                             .bytes = 1 + dice.below(70),
                             .host_bytes = dice.below(20),
                             .devices = dice.below(4) == 0 ? 2 : 1,
                             .owner = std::to_string(dice.below(3)),
                             .is_preemptible = dice.below(8) > 0});
    } else if (!running.empty()) {
      queue.remove(running.extract(any_of(running)).value());
    }
    ASSERT_NO_FATAL_FAILURE(dispatch());
    ASSERT_TRUE(queue.waiting() == 0 || !running.empty() || !stopping.empty());
  }
  EXPECT_GT(preemptions, 100);
}

// An id's first letter is its owner.
Queue::Entry owned(const std::string& id, int64_t sequence, int64_t bytes = 1) {
  return {.id = id, .sequence = sequence, .bytes = bytes, .owner = id.substr(0, 1)};
}

TEST(OwnersTurns, JobsStartInTheOrderOfTheirPositions) {
  Queue queue(devices_of(1, 100), 1);
  int64_t sequence = 0;
  for (const char* id : {"a1", "a2", "a3", "a4"}) queue.push(owned(id, ++sequence));
  std::string last = queue.place_next()->id;
  for (const char* id : {"b1", "b2", "c1"}) queue.push(owned(id, ++sequence));
  const std::vector<std::string> order{"b1", "c1", "a2", "b2", "a3", "a4"};
  for (size_t next = 0; next < order.size(); ++next) {
    for (size_t later = next; later < order.size(); ++later) EXPECT_EQ(queue.position(order[later]), later - next + 1);
    queue.remove(last);
    last = queue.place_next()->id;
    EXPECT_EQ(last, order[next]);
  }
}

TEST(OwnersTurns, SubmittingOneJobAtATimeGainsNothing) {
  Queue queue(devices_of(1, 100), 1);
  queue.push(owned("b1", 1));
  queue.push(owned("a1", 2));
  EXPECT_THAT(place_all(queue), ElementsAre("b1@cpu:0"));
  queue.remove("b1");
  queue.push(owned("b2", 0));
  EXPECT_THAT(place_all(queue), ElementsAre("a1@cpu:0"));
}

// The small jobs pass the large one on the other device, and each comes back once, as a job does that times its steps.
TEST(OwnersTurns, SmallJobsOfAnyOwnerDoNotStarveALargeOne) {
  Queue queue(devices_of(2, 100), 4);
  std::map<std::string, int64_t> turns;
  std::vector<std::string> running;
  int64_t sequence = 0;
  const auto dispatch = [&] {
    while (const auto placement = queue.place_next()) {
      running.push_back(placement->id);
      turns[placement->id] = placement->turn;
    }
  };
  for (; sequence < 6; ++sequence) queue.push(owned(fmt::format("b{}", sequence), sequence, 30));
  dispatch();
  queue.push(owned("a-large", ++sequence, 95));
  for (std::set<std::string> timed; queue.is_waiting("a-large"); dispatch()) {
    ASSERT_LT(sequence, 60);
    for (const char* owner : {"a", "b"}) {
      ++sequence;
      queue.push(owned(fmt::format("{}{}", owner, sequence), sequence, 30));
    }
    Queue::Entry oldest = owned(running.front(), 0, 30);
    running.erase(running.begin());
    queue.remove(oldest.id);
    oldest.turn = turns[oldest.id];
    if (timed.insert(oldest.id).second) queue.push(oldest);
  }
}

}  // namespace
}  // namespace traind
