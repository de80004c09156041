// Preemption, owners' turns and webhooks' messages in a whole daemon. tests/e2e has them with real workers and
// receivers.

#include <fstream>
#include <future>

#include "server/store/deliveries.h"
#include "tests/server/daemon_fixture.h"

namespace traind {
namespace {

class PreemptionTest : public DaemonTest {
 protected:
  // The victim has been asked to stop, and plays `then` once release() is called.
  void begin_preemption(const std::string& then) {
    victim = submit(fmt::format("steps=1 flush steps=1 await_file={} {} | steps=1", gate.string(), then));
    watch(victim, 2);
    urgent = submit("steps=1 hang", "priority: 5");
  }
  void release() const { const std::ofstream file(gate); }

  const fs::path gate = scratch.path / "gate";
  std::string victim;
  std::string urgent;
};

TEST_F(PreemptionTest, AVictimKeepsItsStepsAndItsPlaceAndSaysWhy) {
  options.scheduler.suspend_timeout = 10ms;
  begin_preemption("until_suspended");
  const std::string cause = fmt::format("preempted by job {}, of priority 5; ", urgent);
  EXPECT_EQ(get(victim).reason(), cause + "stopping after this step");
  EXPECT_EQ(get(urgent).reason(), fmt::format("waiting for {} to stop and make room", victim));
  release();
  watch(urgent, 1);
  EXPECT_THAT(get(victim).reason(), StartsWith(cause + "waiting for cpu"));
  EXPECT_THAT(metrics(), HasSubstr("traind_preemptions_total 1"));

  daemon.reset();
  Store(folder.database()).insert({.job = parse<v1::Job>("id: 'other' owner: 'bob' state: JOB_STATE_QUEUED")});
  restart();
  EXPECT_EQ(get(victim).queue_position(), 1);
  cancel(urgent);
  const v1::Job ended = watch(victim);
  EXPECT_EQ(ended.preemptions(), 1);
  EXPECT_EQ(ended.reason(), "");
  EXPECT_THAT(steps_of(history(victim).steps()), ElementsAre(1, 2, 3, 4));
}

TEST_F(PreemptionTest, DyingOnTheWayOutIsNoCrash) {
  victim = submit("steps=1 await_suspend crash");
  for (int round = 1; round <= 4; ++round) {
    watch(victim, 1);
    urgent = submit("steps=1 hang", "priority: 1");
    watch(urgent, 1);
    EXPECT_EQ(get(victim).preemptions(), round);
    cancel(urgent);
  }
  EXPECT_THAT(metrics(), HasSubstr("traind_worker_crashes_total 0"));
  cancel(victim);
}

TEST_F(PreemptionTest, AVictimThatIsPausedMeanwhileStaysPaused) {
  begin_preemption("until_suspended");
  auto pausing = std::async(std::launch::async, [&] { return pause(victim); });
  while (!get(victim).reason().starts_with("pausing")) continue;
  release();
  const v1::Job paused = pausing.get();
  EXPECT_EQ(paused.state(), v1::JOB_STATE_PAUSED);
  EXPECT_EQ(paused.preemptions(), 0);
  EXPECT_EQ(watch(urgent, 1).step(), 1);
  cancel(urgent);
}

TEST_F(PreemptionTest, AVictimThatIsCancelledMeanwhileLeavesItsRoom) {
  begin_preemption("until_suspended");
  EXPECT_EQ(cancel(victim).preemptions(), 0);
  EXPECT_EQ(watch(urgent, 1).step(), 1);
  cancel(urgent);
}

TEST_F(PreemptionTest, AVictimGoesOnIfTheUrgentJobIsCancelled) {
  begin_preemption("until_suspended");
  cancel(urgent);
  release();
  EXPECT_EQ(watch(victim).step(), 4);
}

TEST_F(PreemptionTest, AVictimThatFinishesMeanwhileHasSucceeded) {
  begin_preemption("");
  release();
  EXPECT_EQ(watch(victim).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(get(victim).preemptions(), 0);
  cancel(urgent);
}

TEST_F(PreemptionTest, AVictimWhoseCheckpointMeetsAFullDiskPausesAtItsLastOne) {
  begin_preemption("disk_full");
  release();
  watch(urgent, 1);
  EXPECT_THAT(get(victim).reason(), StartsWith("the disk is full"));
  EXPECT_EQ(get(victim).step(), 1);
  cancel(urgent);
}

TEST_F(PreemptionTest, AVictimWhoseCheckpointIsLostFailsAndCanBeResumed) {
  begin_preemption("lost_checkpoint hang");
  release();
  EXPECT_THAT(watch(victim).reason(), HasSubstr("could not be published"));
  watch(urgent, 1);
  cancel(urgent);
  resume(victim);
  EXPECT_EQ(watch(victim).step(), 2);
}

TEST_F(PreemptionTest, AfterARestartInTheMiddleTheUrgentJobGoesFirst) {
  options.scheduler.suspend_timeout = 10ms;
  begin_preemption("until_suspended");
  restart();
  watch(urgent, 1);
  EXPECT_EQ(get(victim).attempt(), 1);
  cancel(urgent);
  EXPECT_EQ(watch(victim).step(), 2);
}

TEST_F(PreemptionTest, OwnersTurnsOutlastTheDaemon) {
  options.scheduler.suspend_timeout = 10ms;
  for (const std::string id : {"a1", "a2", "a3", "b1", "b2"}) {
    Store(folder.database())
        .insert({.job = parse<v1::Job>(fmt::format(
                     "id: '{}' owner: '{}' state: JOB_STATE_QUEUED spec {{ data {{ train: 'steps=1 hang' }} }}", id,
                     id[0]))});
  }
  const auto positions = [&] {
    return std::vector{get("a2").queue_position(), get("a3").queue_position(), get("b1").queue_position(),
                       get("b2").queue_position()};
  };
  for (int daemons = 0; daemons < 2; ++daemons) {
    restart();
    EXPECT_EQ(get("a1").state(), v1::JOB_STATE_RUNNING);
    EXPECT_THAT(positions(), ElementsAre(2, 4, 1, 3));
  }
}

class DeliveryTest : public DaemonTest {
 protected:
  // libcurl rejects this URL, so every try fails and none leaves the process.
  DeliveryTest() { options.webhooks = {.urls = {{"team", "http://[secret"}}, .first_wait = 1ms}; }

  int64_t pending() {
    Store store(folder.database());
    return DeliveryStore(store).count("team");
  }
};

TEST_F(DeliveryTest, EachEndQueuesOneMessageWhichOutlastsItsJob) {
  const std::string notify = "notify: ['team', 'team']";
  const std::string running = submit("steps=1 hang", notify);
  watch(running, 1);
  cancel(submit("steps=1", notify));
  EXPECT_EQ(pending(), 1);
  cancel(running);
  watch(running);
  EXPECT_EQ(pending(), 2);
  const std::string twice = submit("crash | fail=no | steps=1", notify);
  watch(twice);
  resume(twice);
  watch(twice);
  remove(twice);
  options.webhooks.urls.clear();
  restart();
  EXPECT_EQ(pending(), 4);

  options.webhooks.lifetime = -1h;
  restart();
  EXPECT_EQ(pending(), 0);
  EXPECT_THAT(get(running).warnings(), testing::Contains(EndsWith("the daemon has no such webhook any more")));
}

TEST_F(DeliveryTest, AMessageIsAbandonedWithAWarningOnceItsTimeIsUp) {
  options.webhooks.lifetime = -1h;
  options.webhooks.least_failing = 5ms;
  const std::string id = submit("steps=1", "notify: 'team'");
  while (get(id).warnings_size() < 2) continue;
  EXPECT_THAT(get(id).warnings(1),
              AllOf(StartsWith("gave up telling the webhook team"), testing::Not(HasSubstr("secret"))));
  EXPECT_THAT(metrics(), HasSubstr(R"(traind_webhook_deliveries_total{result="abandoned",webhook="team"} 1)"));
  EXPECT_EQ(pending(), 0);
}

}  // namespace
}  // namespace traind
