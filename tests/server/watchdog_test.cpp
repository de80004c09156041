#include "server/launcher/watchdog.h"

#include <gmock/gmock.h>

namespace traind {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::Optional;

class WatchdogTest : public testing::Test {
 protected:
  // A heartbeat each second, from a worker that uses this share of a core and finishes nothing.
  std::optional<std::string> beat(std::chrono::seconds time, double busy) {
    for (; time > 0s; time -= 1s) {
      if (auto hang = watchdog.pass(1s)) return hang;
      heartbeat.mutable_heartbeat()->set_cpu_seconds(heartbeat.heartbeat().cpu_seconds() + busy);
      watchdog.hear(heartbeat);
    }
    return std::nullopt;
  }

  void finish_batch() { heartbeat.mutable_heartbeat()->set_batches(heartbeat.heartbeat().batches() + 1); }

  Watchdog watchdog{60s};
  internal::WorkerMessage heartbeat;
};

TEST_F(WatchdogTest, WaitingForAStoreIsNoHang) {
  heartbeat.mutable_heartbeat()->set_awaits_store(true);
  EXPECT_EQ(beat(10h, 0), std::nullopt);
  heartbeat.mutable_heartbeat()->set_awaits_store(false);
  EXPECT_THAT(beat(1h, 0), Optional(HasSubstr("finished no batch")));
}

TEST_F(WatchdogTest, SilenceIsAHang) {
  EXPECT_FALSE(watchdog.pass(60s));
  EXPECT_THAT(watchdog.pass(1s), Optional(HasSubstr("sent nothing for 60 s")));
}

TEST_F(WatchdogTest, PreparationMayTakeHoursButNotIdleOnes) {
  EXPECT_FALSE(beat(10h, 1));
  EXPECT_THAT(beat(61min, 0.01), Optional(HasSubstr("finished no batch")));
}

TEST_F(WatchdogTest, SpinningAfterQuickBatchesIsAHang) {
  finish_batch();
  EXPECT_FALSE(beat(30min, 1));
  EXPECT_THAT(beat(1min, 1), Optional(HasSubstr("finished no batch in 1801 s")));
}

TEST_F(WatchdogTest, StepsThatTakeHoursAreNoHang) {
  for (const auto step : {2h, 3h, 2h, 24h}) {
    EXPECT_FALSE(beat(step, 1));
    finish_batch();
  }
}

TEST_F(WatchdogTest, WaitingForTheDeviceIsNoHang) {
  internal::WorkerMessage waiting;
  waiting.mutable_progress()->set_waiting_reason("another program holds the memory");
  for (int minute = 0; minute < 600; ++minute) {
    watchdog.hear(waiting);
    ASSERT_FALSE(beat(1min, 0));
  }
}

}  // namespace
}  // namespace traind
