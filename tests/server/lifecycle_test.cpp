// Pausing, resuming and deleting, and what uses a job's checkpoints: other jobs, evaluations and predictions.

#include <future>

#include "base/cache_ledger.h"
#include "proto/uploads.h"
#include "tests/server/daemon_fixture.h"
#include "tests/server/stand_in_checkpoint.h"

namespace traind {
namespace {

class LifecycleTest : public DaemonTest {
 protected:
  v1::Validation evaluate(const std::string& id) { return call(&Stub::EvaluateJob, about<v1::EvaluateJobRequest>(id)); }

  v1::PredictResponse predict(const std::vector<v1::PredictRequest>& requests) {
    Context context;
    const auto stream = stub->Predict(&context);
    for (const v1::PredictRequest& request : requests) stream->Write(request);
    stream->WritesDone();
    v1::PredictResponse whole;
    for (v1::PredictResponse part; stream->Read(&part);) whole.MergeFrom(part);
    check(stream->Finish());
    return whole;
  }

  // As a daemon that was killed would have left it.
  void leave_running(int step) {
    Store(folder.database())
        .insert(
            {.job = parse<v1::Job>(fmt::format("id: 'left' state: JOB_STATE_RUNNING attempt: 1 step: {} "
                                               "spec {{ data {{ train: 'steps=1' }} checkpoint {{ keep_last: 9 }} }}",
                                               step))});
    folder.create_job("left");
  }
};

TEST_F(LifecycleTest, APausedJobHoldsNothingAndKeepsItsTurn) {
  const std::string first = submit("steps=2 until_suspended | steps=1", "batch: 60");
  const std::string second = submit("steps=1 hang", "batch: 60");
  const std::string third = submit("steps=1");
  watch(first, 2);
  EXPECT_EQ(pause(third).state(), v1::JOB_STATE_PAUSED);
  EXPECT_EQ(pause(first).state(), v1::JOB_STATE_PAUSED);
  EXPECT_THAT(checkpoint_steps(first), ElementsAre(3));
  EXPECT_THAT(device().job_ids(), ElementsAre(second));
  EXPECT_EQ(pause(first).step(), 3);

  EXPECT_EQ(resume(third).queue_position(), 1);
  EXPECT_EQ(resume(first).queue_position(), 1);
  EXPECT_EQ(resume(third).queue_position(), 2);
  cancel(second);
  EXPECT_EQ(watch(first).step(), 4);
  EXPECT_THAT(error_of([&] { pause(first); }), refused(grpc::FAILED_PRECONDITION, "has already succeeded"));
  EXPECT_THAT(error_of([&] { resume(second); }), refused(grpc::FAILED_PRECONDITION, "is cancelled"));
}

TEST_F(LifecycleTest, APauseCanBeTakenBackAndOutlastsTheDaemon) {
  options.scheduler.suspend_timeout = 10ms;
  const std::string id = submit("steps=1 flush steps=1 hang");
  watch(id, 2);
  const auto ask_to_pause = [&] {
    Context context;
    v1::Job reply;
    const auto call =
        std::async(std::launch::async, [&] { stub->PauseJob(&context, about<v1::PauseJobRequest>(id), &reply); });
    while (get(id).reason().empty()) continue;
    context.TryCancel();
    call.wait();
  };
  ask_to_pause();
  EXPECT_TRUE(Store(folder.database()).find(id)->pausing);
  EXPECT_EQ(resume(id).reason(), "");
  EXPECT_FALSE(Store(folder.database()).find(id)->pausing);
  ask_to_pause();
  restart();
  EXPECT_EQ(get(id).state(), v1::JOB_STATE_PAUSED);
  EXPECT_THAT(steps_of(history(id).steps()), ElementsAre(1));
}

TEST_F(LifecycleTest, AResumedJobHasThreeAttemptsAgain) {
  const std::string id = submit("crash | crash | steps=5 crash | crash | crash | steps=1");
  EXPECT_EQ(watch(id).state(), v1::JOB_STATE_FAILED);
  EXPECT_FALSE(resume(id).has_end_time());
  EXPECT_EQ(watch(id).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(steps_of(history(id).steps()), ElementsAre(1));
}

TEST_F(LifecycleTest, AHungWorkerCountsAsACrash) {
  Store(folder.database())
      .insert({.job = parse<v1::Job>("id: 'hung' state: JOB_STATE_QUEUED spec { data { train: 'hang' } }")});
  options.hang_timeout = 100ms;
  restart();
  EXPECT_EQ(watch("hung").reason(), "3 attempts made no new checkpoint; the worker hung (it sent nothing for 0.1 s)");
}

TEST_F(LifecycleTest, AFullDiskPausesTheJobAtItsCheckpoint) {
  const std::string id = submit("steps=1 flush steps=1 disk_full");
  await_state(id, v1::JOB_STATE_PAUSED);
  EXPECT_THAT(get(id).reason(), StartsWith("the disk is full (no space); the job goes on by itself once"));
  EXPECT_EQ(get(id).step(), 1);
  const int64_t plenty = std::numeric_limits<int64_t>::max();
  EXPECT_THAT(Store(folder.database()).ids_with_room(plenty), ElementsAre(id));
  pause(id);
  EXPECT_THAT(Store(folder.database()).ids_with_room(plenty), IsEmpty());
}

TEST_F(LifecycleTest, ACheckpointThatTheWorkerCannotReadIsSetAside) {
  const std::string id = submit("steps=1 flush steps=1 flush crash | damaged | steps=2", "checkpoint { keep_last: 2 }");
  EXPECT_THAT(watch(id).warnings(), testing::Contains(AllOf(HasSubstr("step 2"), EndsWith("unreadable"))));
  EXPECT_THAT(steps_of(history(id).steps()), ElementsAre(1, 2, 3));
  EXPECT_THAT(checkpoint_steps(id), ElementsAre(1));
}

TEST_F(LifecycleTest, AJobWhoseOnlyCheckpointIsUnreadableDoesNotStartOver) {
  const std::string id = submit("steps=1 flush crash | damaged | steps=2");
  EXPECT_THAT(watch(id).reason(), HasSubstr("is damaged, and no other can stand in for it: unreadable"));
  EXPECT_THAT(checkpoint_steps(id), ElementsAre(1));
  resume(id);
  EXPECT_EQ(watch(id).step(), 3);
}

TEST_F(LifecycleTest, ACheckpointWaitsForItsFolder) {
  const std::string id = submit("steps=1 flush steps=1 until_suspended");
  watch(id, 2);
  fs::rename(folder.checkpoints(id), scratch.path / "away");
  auto pausing = std::async(std::launch::async, [&] { return pause(id); });
  while (!get(id).reason().starts_with("waiting to publish a checkpoint")) continue;
  fs::rename(scratch.path / "away", folder.checkpoints(id));
  EXPECT_EQ(pausing.get().state(), v1::JOB_STATE_PAUSED);
  EXPECT_THAT(checkpoint_steps(id), ElementsAre(3));
}

TEST_F(LifecycleTest, AFolderThatStaysAwayIsMadeAnew) {
  options.scheduler.folder_timeout = 300ms;
  const std::string id = submit("steps=1 flush steps=1 until_suspended | steps=1");
  watch(id, 2);
  fs::remove_all(folder.checkpoints(id));
  EXPECT_THAT(pause(id).warnings(), testing::Contains(HasSubstr("a new one has those from step 3 on")));
  resume(id);
  EXPECT_EQ(watch(id).step(), 4);
}

TEST_F(LifecycleTest, CheckpointsThatTheDatabaseLacksAreTakenUpBeforeAJobStarts) {
  Store(folder.database())
      .insert({.job = parse<v1::Job>("id: 'old' state: JOB_STATE_QUEUED spec { data { train: 'steps=1 checkpoint' } "
                                     "checkpoint { keep_last: 9 } }")});
  write_stand_in_checkpoint(folder.checkpoints("old") / "step-00000007", 7, "newer than the database");
  restart();
  EXPECT_EQ(watch("old").step(), 8);
  EXPECT_THAT(checkpoint_steps("old"), ElementsAre(7, 8));
}

TEST_F(LifecycleTest, OnlyWholeCheckpointsWithAHistoryAreAdopted) {
  leave_running(/*step=*/7);
  write_stand_in_checkpoint(folder.checkpoints("left") / "step-00000002", 2, "renamed");
  write_stand_in_checkpoint(folder.staging("left", 1) / "a", 4, "staged");
  write_stand_in_checkpoint(folder.staging("left", 1) / "b", 6, "torn");
  fs::resize_file(folder.staging("left", 1) / "b" / kWeightsFile, 1);
  write_stand_in_checkpoint(folder.staging("left", 1) / "c", 8, "ahead of the history");
  write_stand_in_checkpoint(folder.staging("left", 0) / "d", 7, "from an earlier attempt's worker");
  restart();
  EXPECT_EQ(watch("left").step(), 5);
  EXPECT_THAT(checkpoint_steps("left"), ElementsAre(2, 4));
  EXPECT_TRUE(fs::is_empty(folder.staging()));
}

TEST_F(LifecycleTest, ADeletionIsFinishedByTheNextDaemon) {
  leave_running(/*step=*/1);
  Store(folder.database()).mark_deleted("left");
  restart();
  EXPECT_FALSE(fs::exists(folder.jobs() / "left"));
  EXPECT_THAT(Store(folder.database()).all_ids(), IsEmpty());
}

TEST_F(LifecycleTest, AJobsSourceOutlivesRetentionAndCannotBeDeleted) {
  const std::string source = submit("steps=1 flush steps=1 until_suspended");
  watch(source, 2);
  const v1::Job user = get(submit("weights", fmt::format("model {{ weights: 'job://{}' }}", source)));
  EXPECT_EQ(user.spec().model().weights(), fmt::format("job://{}@1", source));
  EXPECT_THAT(user.warnings(), testing::Contains(HasSubstr("has not finished")));
  EXPECT_THAT(error_of([&] { remove(source); }), refused(grpc::FAILED_PRECONDITION, "is running"));
  pause(user.id());
  pause(source);
  EXPECT_THAT(checkpoint_steps(source), ElementsAre(3));
  EXPECT_THAT(error_of([&] { remove(source); }), refused(grpc::FAILED_PRECONDITION, user.id() + " starts from"));

  restart();
  resume(user.id());
  EXPECT_THAT(log(user.id()), HasSubstr(R"("cursor":{"step":1,)"));
  EXPECT_TRUE(fs::is_empty(folder.sources()));
  remove(source);
  EXPECT_FALSE(fs::exists(folder.jobs() / source));
  EXPECT_THAT(error_of([&] { submit("", fmt::format("resume_from: 'job://{}'", source)); }),
              refused(grpc::NOT_FOUND, "resume_from: there is no job"));
  EXPECT_THAT(error_of([&] { submit("", "resume_from: '/tmp'"); }), refused(grpc::INVALID_ARGUMENT, "job://ID"));
}

TEST_F(LifecycleTest, AQueryNeedsBytesButNoSlot) {
  options.scheduler.reservation_timeout = 10ms;
  const std::string small = submit("steps=1 checkpoint", "micro_batch: 40");
  const std::string large = submit("steps=1 checkpoint", "micro_batch: 41");
  const std::string huge = submit("steps=1 checkpoint", "micro_batch: 101");
  const std::string running = submit("steps=1 hang", "batch: 60");
  watch(running, 1);
  EXPECT_EQ(evaluate(small).samples(), 40 << 20);
  EXPECT_EQ(device().reserved_bytes(), 60 << 20);
  EXPECT_THAT(error_of([&] { evaluate(large); }),
              refused(grpc::RESOURCE_EXHAUSTED,
                      "41.0 MiB, and 40.0 MiB of 100.0 MiB is free on cpu, which is running " + running));
  EXPECT_THAT(error_of([&] { evaluate(huge); }),
              refused(grpc::FAILED_PRECONDITION, "101.0 MiB, and cpu has 100.0 MiB"));
  cancel(running);
  EXPECT_EQ(evaluate(large).step(), 1);
  EXPECT_TRUE(fs::is_empty(folder.staging()));
}

TEST_F(LifecycleTest, PlanningIsInTheLedger) {
  options.scheduler.devices[0].set_capacity_bytes(400 << 20);
  options.scheduler.host_bytes = 400 << 20;
  options.scheduler.reservation_timeout = 10ms;
  options.scheduler.suspend_timeout = 10ms;
  restart();
  const auto taking = [](int mebibytes) {
    return fmt::format("spec {{ data {{ format: 'take={} hang' }} }}", mebibytes);
  };
  {
    Context context;
    v1::Job reply;
    const auto call = std::async(std::launch::async,
                                 [&] { stub->SubmitJob(&context, parse<v1::SubmitJobRequest>(taking(100)), &reply); });
    while (device().reserved_bytes() < 100 << 20) continue;
    context.TryCancel();
    call.wait();
  }
  while (device().reserved_bytes() > 0) continue;
  EXPECT_THAT(error_of([&] { submit_request(taking(420)); }),
              refused(grpc::FAILED_PRECONDITION, "planning takes more than the 400.0 MiB"));
  watch(submit("steps=1 hang", "batch: 350"), 1);
  EXPECT_THAT(error_of([&] { submit_request(taking(60)); }), refused(grpc::RESOURCE_EXHAUSTED, "no room to plan"));
  EXPECT_EQ(device().reserved_bytes(), 350 << 20);
}

TEST_F(LifecycleTest, APlannerIsNotStoppedWhileItMayHaveTheLockOfTheCache) {
  options.scheduler.devices[0].set_capacity_bytes(400 << 20);
  options.scheduler.host_bytes = 400 << 20;
  options.scheduler.reservation_timeout = 10ms;
  restart();
  watch(submit("steps=1 hang", "batch: 350"), 1);
  std::optional<CacheLedger> lock(folder.data_cache());
  auto call = std::async(std::launch::async,
                         [&] { return error_of([&] { submit_request("spec { data { format: 'take=60 hang' } }"); }); });
  // The wait for room, which would be over by now, begins only once the worker is stopped.
  EXPECT_EQ(call.wait_for(500ms), std::future_status::timeout);
  lock.reset();
  EXPECT_THAT(call.get(), refused(grpc::RESOURCE_EXHAUSTED, "no room to plan"));
}

TEST_F(LifecycleTest, UploadsComeInPartsAndTheirNamesAreOnlyText) {
  const std::string id = submit("steps=1 checkpoint");
  watch(id);
  const auto parts = [&](const std::string& text) { return about<v1::PredictRequest>(id, text); };
  const std::string filler(3 << 20, 'x');
  const v1::PredictResponse answer =
      predict({parts("files { path: '../../token' data: 'a' } files { path: 'b.nii' data: 'b' }"),
               parts("files { path: 'b.nii' offset: 1 data: '" + filler + "' }")});
  ASSERT_EQ(answer.predictions_size(), 2);
  EXPECT_EQ(fs::path(answer.predictions(0).label()).parent_path().parent_path(), folder.staging());
  EXPECT_EQ(answer.predictions(1).mask(), "b.nii");
  std::map<std::string, std::string> masks;
  for (const v1::FilePart& part : answer.masks()) masks[part.path()] += part.data();
  EXPECT_EQ(masks["../../token"], "a");
  EXPECT_TRUE(masks["b.nii"] == "b" + filler);

  const auto refusal = [&](const std::string& text) { return error_of([&] { predict({parts(text)}); }); };
  EXPECT_THAT(refusal(""), HasSubstr("has no files"));
  EXPECT_THAT(refusal("files { path: 'a' data: 'a' } files { path: 'a' offset: 2 }"), HasSubstr("does not follow on"));
  EXPECT_THAT(refusal(fmt::format("files {{ offset: {} data: 'a' }}", kMaxUploadBytes)),
              HasSubstr("8.0 GiB, which is the limit"));
  std::string many;
  for (int i = 0; i <= kMaxUploads; ++i) many += "files {} ";
  EXPECT_THAT(refusal(many), HasSubstr("at most 1000 files"));
  EXPECT_TRUE(fs::is_empty(folder.staging()));
}

}  // namespace
}  // namespace traind
