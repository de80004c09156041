#include "server/scheduler/queue.h"

#include <map>
#include <random>

#include "server/launcher/process.h"
#include "server/scheduler/devices.h"
#include "tests/server/queue_support.h"

namespace traind {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(Queue, RunsByPriorityThenAge) {
  Queue queue(devices_of(1, 100), 3);
  queue.push({"young", 0, 4, 1});
  queue.push({"low", std::numeric_limits<int32_t>::min(), 1, 1});
  queue.push({"old", 0, 2, 1});
  queue.push({"high", 5, 3, 1});
  EXPECT_THAT(place_all(queue), ElementsAre("high@cpu:0", "old@cpu:0", "young@cpu:0"));
  EXPECT_THAT(queue.reason("low"), HasSubstr("running high, old, young (--jobs-per-device is 3)"));
}

TEST(Queue, AJobGetsAllItsDevicesOrNoneAndKeepsThoseThatComeFree) {
  Queue queue(devices_of(3, 100), 1);
  queue.push({"a", 0, 1, 10});
  queue.push({"b", 0, 2, 10});
  queue.push({.id = "pair", .sequence = 3, .bytes = 60, .devices = 2});
  queue.push({"small", 0, 4, 10});
  EXPECT_THAT(place_all(queue), ElementsAre("a@cpu:0", "b@cpu:1"));
  EXPECT_EQ(queue.devices()[2].reserved_bytes(), 0);
  EXPECT_THAT(queue.reason("pair"), HasSubstr("waiting for cpu:0, which is running a"));
  queue.remove("b");
  EXPECT_THAT(place_all(queue), ElementsAre("pair@cpu:1@cpu:2"));
  EXPECT_EQ(queue.devices()[2].reserved_bytes(), 60);
  queue.remove("pair");
  EXPECT_THAT(place_all(queue), ElementsAre("small@cpu:1"));
  EXPECT_EQ(queue.devices()[2].reserved_bytes(), 0);
}

TEST(Queue, AJobWithTooManyRanksSaysSoAndBlocksNoOther) {
  Queue queue(devices_of(2, 100), 1, 50);
  queue.push({.id = "wide", .sequence = 1, .bytes = 1, .devices = 3});
  queue.push({.id = "far", .sequence = 2, .bytes = 1, .nodes = 2});
  queue.push({.id = "hungry", .sequence = 3, .bytes = 1, .host_bytes = 30, .devices = 2});
  queue.push({"small", 0, 4, 1});
  EXPECT_THAT(place_all(queue), ElementsAre("small@cpu:0"));
  EXPECT_THAT(queue.reason("wide"), HasSubstr("3 devices of one model, and this daemon has 2"));
  EXPECT_THAT(queue.reason("far"), HasSubstr("--launcher slurm"));
  EXPECT_THAT(queue.reason("hungry"), HasSubstr("60 B of host memory for its 2 ranks"));
}

TEST(Queue, JobsForAClusterReserveNothingHere) {
  Queue queue(devices_of(1, 100), 1, 0, /*uses_cluster=*/true);
  queue.push({.id = "a", .bytes = 90, .host_bytes = 1, .devices = 2, .nodes = 2});
  EXPECT_THAT(place_all(queue), ElementsAre("a@cpu:0@cpu:1@cpu:0@cpu:1"));
  for (size_t job = 1; job <= Queue::kMostClusterJobs; ++job) queue.push({.id = std::to_string(job), .bytes = 90});
  EXPECT_EQ(place_all(queue).size(), Queue::kMostClusterJobs - 1);
  EXPECT_EQ(queue.devices()[0].reserved_bytes(), 0);
  EXPECT_THAT(queue.reason("64"), HasSubstr("Slurm"));
  queue.remove("a");
  EXPECT_THAT(place_all(queue), ElementsAre("64@cpu:0"));
}

TEST(Queue, TheHeadKeepsFreedBytesFromSmallerJobs) {
  Queue queue(devices_of(1, 100), 4);
  queue.push({"a", 0, 1, 40});
  queue.push({"b", 0, 2, 40});
  queue.push({"large", 0, 3, 90});
  queue.push({"small", 0, 4, 10});
  EXPECT_THAT(place_all(queue), ElementsAre("a@cpu:0", "b@cpu:0"));
  queue.remove("a");
  EXPECT_THAT(place_all(queue), IsEmpty());
  EXPECT_EQ(queue.reason("large"), "waiting for memory on cpu:0: it needs 90 B, and 60 B of 100 B is free");
  EXPECT_EQ(queue.reason("small"), "waiting behind 1 queued job");
  queue.remove("b");
  EXPECT_THAT(place_all(queue), ElementsAre("large@cpu:0", "small@cpu:0"));
}

TEST(Queue, JobsWaitForReservationsAndReservationsForJobs) {
  Queue queue(devices_of(1, 100), 1);
  const Queue::Reservation reservation{"cpu:0", 50};
  EXPECT_FALSE(queue.try_reserve(reservation));
  queue.push({"a", 0, 1, 60});
  EXPECT_THAT(place_all(queue), IsEmpty());
  queue.release(reservation);
  EXPECT_THAT(place_all(queue), ElementsAre("a@cpu:0"));
  EXPECT_EQ(queue.try_reserve(reservation), "it needs 50 B, and 40 B of 100 B is free on cpu:0, which is running a");
}

TEST(Queue, AJobMakesDoWithASmallerDeviceIfItCan) {
  Queue queue(devices_of(1, 100), 1);
  queue.push({.id = "rigid", .sequence = 1, .bytes = 200, .min_bytes = 101});
  queue.push({.id = "supple", .sequence = 2, .bytes = 200, .min_bytes = 70});
  EXPECT_EQ(queue.position("rigid"), 0);
  EXPECT_EQ(queue.position("supple"), 1);
  EXPECT_EQ(queue.place_next()->bytes, 100);
}

TEST(Queue, TheHeadClaimsOnlyOneDevice) {
  Queue queue(devices_of(2, 100), 4);
  queue.push({"a", 0, 1, 30});
  queue.push({"b", 0, 2, 60});
  queue.push({"large", 0, 3, 90});
  queue.push({"small", 0, 4, 10});
  EXPECT_THAT(place_all(queue), ElementsAre("a@cpu:0", "b@cpu:1", "small@cpu:1"));
}

TEST(Queue, AJobThatNoDeviceCanHoldBlocksNothing) {
  Queue queue(devices_of(1, 100), 1);
  queue.push({"huge", 0, 1, 101});
  queue.push({"small", 0, 2, 1});
  EXPECT_THAT(place_all(queue), ElementsAre("small@cpu:0"));
  EXPECT_THAT(queue.reason("huge"), HasSubstr("it needs 101 B, and the largest device has 100 B"));
}

TEST(Queue, AJobRunsOnlyOnTheModelThatItWasPlannedFor) {
  Queue queue({parse<v1::Device>("name: 'cuda:0' capacity_bytes: 100 gpu { model: 'H100' }"),
               parse<v1::Device>("name: 'cuda:1' capacity_bytes: 50 gpu { model: 'T4' }")},
              4);
  queue.push({"cpu", 0, 1, 1});
  queue.push({"gone", 0, 2, 1, 0, "A100"});
  queue.push({"t4", 0, 3, 1, 0, "T4"});
  EXPECT_THAT(place_all(queue), ElementsAre("t4@cuda:1"));
  EXPECT_THAT(queue.reason("cpu"), HasSubstr("planned for, the CPU"));
  EXPECT_THAT(queue.reason("gone"), HasSubstr("planned for, A100"));
}

TEST(Queue, HostMemoryIsSharedByAllDevices) {
  Queue queue(devices_of(2, 100), 4, 10);
  queue.push({"huge", 0, 1, 1, 11});
  queue.push({"a", 0, 2, 1, 6});
  queue.push({"b", 0, 3, 1, 6});
  queue.push({"small", 0, 4, 1, 1});
  EXPECT_THAT(place_all(queue), ElementsAre("a@cpu:0"));
  EXPECT_THAT(queue.reason("huge"), HasSubstr("more host memory"));
  EXPECT_EQ(queue.reason("b"), "waiting for host memory: it needs 6 B, and 4 B of 10 B is free");
  queue.remove("a");
  EXPECT_THAT(place_all(queue), ElementsAre("b@cpu:0", "small@cpu:1"));
}

TEST(Queue, TheLedgerNeverOverdrawsAndEveryJobRuns) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  Queue queue(devices_of(3, 100), 3);
  std::map<std::string, int64_t> sizes;
  for (int i = 0; i < 300; ++i) {
    const std::string id = std::to_string(i);
    sizes[id] = 1 + random() % 100;
    queue.push({id, static_cast<int32_t>(random() % 3), i, sizes[id]});
  }
  std::vector<std::string> running;
  for (size_t ended = 0; ended < sizes.size(); ++ended) {
    while (const auto placement = queue.place_next()) running.push_back(placement->id);
    for (const v1::Device& device : queue.devices()) {
      int64_t held = 0;
      for (const std::string& id : device.job_ids()) held += sizes[id];
      ASSERT_EQ(device.reserved_bytes(), held);
      ASSERT_LE(held, 100);
      ASSERT_LE(device.job_ids_size(), 3);
    }
    ASSERT_FALSE(running.empty());
    std::ranges::shuffle(running, random);
    queue.remove(running.back());
    running.pop_back();
  }
  EXPECT_EQ(queue.waiting(), 0);
}

}  // namespace
}  // namespace traind
