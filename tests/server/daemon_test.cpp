#include <SQLiteCpp/Database.h>

#include <future>
#include <list>

#include "tests/server/daemon_fixture.h"

namespace traind {
namespace {

TEST_F(DaemonTest, RunsAJobToItsEnd) {
  ::setenv("TRAIND_TOKEN", "secret", 1);
  const std::string id =
      submit("describe steps=2 validate=0.9 checkpoint steps=1 checkpoint steps=1 validate=0.8 checkpoint",
             "batch: 10 validation { metric: 'top1' } checkpoint { keep_last: 1 keep_best: 1 }");
  EXPECT_THAT(id, testing::MatchesRegex("[a-z][a-z2-9]{7}"));
  EXPECT_THAT(log(id), AllOf(HasSubstr("cores 1; token absent; roots 1;"), EndsWith("traind: succeeded at step 4\n")));
  const v1::Job job = get(id);
  EXPECT_EQ(job.state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job.loss(), 0.25);
  EXPECT_EQ(job.validation().top1(), 0.8);
  EXPECT_EQ(job.best_validation().top1(), 0.9);
  EXPECT_EQ(job.best_validation().step(), 2);
  EXPECT_EQ(job.planned_bytes(), 10 << 20);
  EXPECT_THAT(steps_of(history(id).steps()), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(steps_of(history(id).validations()), ElementsAre(2, 4));
  EXPECT_THAT(checkpoint_steps(id), ElementsAre(2, 4));
  EXPECT_TRUE(download(&Stub::ExportWeights, about<v1::ExportWeightsRequest>(id)) == std::string(3 << 20, 'w') + "2");
  EXPECT_EQ(device().reserved_bytes(), 0);
  EXPECT_TRUE(fs::is_empty(folder.staging()));
  EXPECT_THAT(error_of([&] { cancel(id); }), refused(grpc::FAILED_PRECONDITION, "has already succeeded"));
}

TEST_F(DaemonTest, NeedsTheToken) {
  restart();
  for (const char* authorization : {"", "Bearer ", "Bearer secre", "Bearer secrets", "secret", "Basic secret"}) {
    Context context(authorization);
    v1::ListJobsResponse reply;
    EXPECT_EQ(stub->ListJobs(&context, {}, &reply).error_code(), grpc::UNAUTHENTICATED) << authorization;
  }
  Context context("Bearer wrong");
  EXPECT_EQ(stub->StreamLogs(&context, {})->Finish().error_code(), grpc::UNAUTHENTICATED);
  EXPECT_THAT(metrics(), HasSubstr("traind_rpc_requests_total{code=\"UNAUTHENTICATED\",method=\"ListJobs\"} 6"));
}

TEST_F(DaemonTest, APortInUseIsAnError) {
  restart();
  options.grpc = daemon->grpc_address();
  StateFolder other(scratch.path / "other");
  EXPECT_THAT(error_of([&] { Daemon(other, options); }), HasSubstr("Address already in use; give another --grpc"));
}

TEST_F(DaemonTest, RefusesBadJobsAndStoresNone) {
  const auto refusal = [&](const std::string& spec) {
    return error_of([&] { submit_request("spec {" + spec + "}"); });
  };
  EXPECT_THAT(refusal("data { format: 'fail=no-such-data' }"), refused(grpc::NOT_FOUND, "no-such-data"));
  EXPECT_THAT(refusal("data { format: 'say=oops crash' }"),
              refused(grpc::INTERNAL, "killed by SIGSEGV (Segmentation fault); its last words: oops"));
  EXPECT_THAT(refusal("batch: 101"),
              refused(grpc::FAILED_PRECONDITION, "phase 2 (size 288, batch 101) needs 101.0 MiB"));
  EXPECT_THAT(refusal(fmt::format("name: '{:x<129}'", "")), refused(grpc::INVALID_ARGUMENT, "name has 129 bytes"));
  EXPECT_THAT(refusal("labels { key: '' value: 'x' }"), refused(grpc::INVALID_ARGUMENT, "key in labels is empty"));
  EXPECT_THAT(refusal("precision: '" + std::string(1 << 20, 'x') + "'"),
              refused(grpc::INVALID_ARGUMENT, "the limit is 1.0 MiB"));

  v1::SubmitJobRequest newer;
  v1::PhaseSpec& phase = *newer.mutable_spec()->add_phases();
  v1::PhaseSpec::GetReflection()->MutableUnknownFields(&phase)->AddVarint(99, 1);
  EXPECT_THAT(error_of([&] { call(&Stub::SubmitJob, newer); }), HasSubstr("spec.phases[0] has field number 99"));

  EXPECT_THAT(call(&Stub::PlanJob, parse<v1::PlanJobRequest>("spec { batch: 101 }")).warnings(),
              testing::Contains(StartsWith("this job would be refused: phase 2")));
  EXPECT_THAT(call(&Stub::ListJobs, v1::ListJobsRequest()).jobs(), IsEmpty());
  EXPECT_THAT(error_of([&] { log("../token"); }), refused(grpc::NOT_FOUND, "there is no job"));
}

TEST_F(DaemonTest, PlanningHasADeadline) {
  options.plan_timeout = 100ms;
  EXPECT_THAT(error_of([&] { submit_request("spec { data { format: 'hang' } }"); }), HasSubstr("more than 0.1 s"));
}

TEST_F(DaemonTest, AWorkerThatNeverAttachesIsReported) {
  options.worker_program = "/bin/false";
  EXPECT_THAT(error_of([&] { submit(""); }), HasSubstr("exited with status 1"));
  options.worker_program = scratch.path / "absent";
  restart();
  EXPECT_THAT(error_of([&] { submit(""); }), HasSubstr("absent: No such file"));
}

TEST_F(DaemonTest, RelativePathsStartAtAJobFileOnlyUnderADataRoot) {
  const auto base_for = [&](const std::string& file) {
    v1::PlanJobRequest request;
    request.set_job_file(scratch.path / file);
    return fs::path(call(&Stub::PlanJob, request).warnings(0)).lexically_relative(scratch.path);
  };
  write_file(scratch.path / "data/pets/job.json", "");
  write_file(scratch.path / "data-too/job.json", "");
  fs::create_directory_symlink(scratch.path / "data-too", scratch.path / "data/link");
  EXPECT_EQ(base_for("data/pets/job.json"), "data/pets");
  EXPECT_EQ(base_for("data/pets/absent.json"), "data");
  EXPECT_EQ(base_for("data-too/job.json"), "data");
  EXPECT_EQ(base_for("data/link/job.json"), "data");
}

TEST_F(DaemonTest, ARequestIdMakesRetriesSafeUpToAFullQueue) {
  options.trains = false;
  options.scheduler.max_queued_jobs = 1;
  restart();
  const auto attempt = [&] { return submit_request("request_id: 'once'").id(); };
  std::future<std::string> racing = std::async(std::launch::async, attempt);
  const std::string id = attempt();
  EXPECT_EQ(racing.get(), id);
  restart();
  EXPECT_EQ(attempt(), id);
  EXPECT_THAT(get(id).reason(), HasSubstr("waiting for a daemon"));
  EXPECT_THAT(error_of([&] { submit(""); }), refused(grpc::RESOURCE_EXHAUSTED, "which is the limit"));
}

TEST_F(DaemonTest, MembersHaveAShareOfTheQueueAndLeaveRoomForTheAdmin) {
  options.trains = false;
  options.scheduler.max_queued_jobs = 10;
  std::vector<int> accepted;
  for (int member = 0; member < 6; ++member) {
    const v1::Token token = call(&Stub::CreateToken, parse<v1::CreateTokenRequest>(fmt::format("name: 'm{}'", member)));
    grpc::Status status;
    for (accepted.push_back(-1); status.ok(); ++accepted.back()) {
      Context context("Bearer " + token.token());
      v1::Job job;
      status = stub->SubmitJob(&context, {}, &job);
    }
    EXPECT_EQ(status.error_code(), grpc::RESOURCE_EXHAUSTED);
  }
  EXPECT_THAT(accepted, ElementsAre(2, 2, 2, 2, 1, 0));
  EXPECT_EQ(get(submit("")).owner(), "admin");
}

TEST_F(DaemonTest, ListsNewestFirstByLabelAndPage) {
  const std::string label = R"(labels { key: "it's" value: '%' })";
  const std::string oldest = submit("", label);
  submit("", R"(labels { key: "it's" value: 'other' })");
  const std::string newest = submit("", label);
  auto request = parse<v1::ListJobsRequest>(label + " page_size: 1");
  std::vector<std::string> pages;
  do {
    const v1::ListJobsResponse page = call(&Stub::ListJobs, request);
    ASSERT_EQ(page.jobs_size(), 1);
    pages.push_back(page.jobs(0).id());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  EXPECT_THAT(pages, ElementsAre(newest, oldest));
  request.set_page_token("x");
  EXPECT_THAT(error_of([&] { call(&Stub::ListJobs, request); }), refused(grpc::INVALID_ARGUMENT, "page_token"));
}

TEST_F(DaemonTest, ACrashedJobGoesOnFromItsCheckpoint) {
  const std::string id = submit("steps=2 flush steps=2 validate=0.5 crash | steps=1 flush hang_up hang | steps=2");
  const v1::Job job = watch(id);
  EXPECT_EQ(job.state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job.attempt(), 3);
  EXPECT_FALSE(job.has_validation());
  const v1::History found = history(id);
  ASSERT_THAT(steps_of(found.steps()), ElementsAre(1, 2, 3, 4, 5));
  EXPECT_NE(found.steps(2).elapsed_seconds(), found.steps(1).elapsed_seconds());
  EXPECT_THAT(found.validations(), IsEmpty());
  EXPECT_THAT(log(id), AllOf(HasSubstr("killed by SIGSEGV"), HasSubstr("from the checkpoint of step 3")));
}

TEST_F(DaemonTest, ThreeAttemptsWithoutANewCheckpointFailTheJob) {
  const v1::Job job = watch(submit("crash | crash | steps=1 flush crash | steps=1 say=farewell crash"));
  EXPECT_EQ(job.state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(job.attempt(), 6);
  EXPECT_THAT(job.reason(), AllOf(HasSubstr("SIGSEGV"), EndsWith("its last words: farewell")));
  EXPECT_THAT(metrics(), HasSubstr("traind_worker_crashes_total 6"));
  EXPECT_EQ(watch(submit("steps=1")).state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(DaemonTest, AFailureIsNotRetried) {
  const v1::Job job = watch(submit("steps=3 fail=diverged"));
  EXPECT_EQ(job.state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(job.reason(), "diverged");
  EXPECT_EQ(job.attempt(), 1);
  EXPECT_EQ(history(job.id()).steps_size(), 3);
}

TEST_F(DaemonTest, ACheckpointThatCannotBePublishedLeavesTheOldOne) {
  const v1::Job job = watch(submit("steps=1 checkpoint steps=1 lost_checkpoint hang"));
  EXPECT_THAT(job.reason(), StartsWith("the checkpoint of step 2 could not be published"));
  EXPECT_THAT(checkpoint_steps(job.id()), ElementsAre(1));
  EXPECT_THAT(metrics(), HasSubstr("traind_checkpoint_failures_total 1"));
}

TEST_F(DaemonTest, CancellingFreesTheDeviceForTheQueue) {
  options.scheduler.jobs_per_device = 2;
  const std::string running = submit("steps=3 hang", "batch: 60");
  const std::string large = submit("hang", "batch: 50");
  const std::string small = submit("steps=1", "batch: 1");
  watch(running, 3);
  EXPECT_THAT(get(large).reason(), HasSubstr("it needs 50.0 MiB, and 40.0 MiB of 100.0 MiB is free"));
  EXPECT_EQ(get(small).state(), v1::JOB_STATE_QUEUED);
  const std::string labels = fmt::format(R"({{device="cpu",job_id="{}"}} )", running);
  EXPECT_THAT(metrics(), AllOf(HasSubstr("traind_memory_allocated_bytes" + labels + "1000\n"),
                               HasSubstr("traind_jobs{state=\"queued\"} 2\n")));

  EXPECT_EQ(cancel(large).state(), v1::JOB_STATE_CANCELLED);
  EXPECT_EQ(watch(small).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(cancel(running).state(), v1::JOB_STATE_CANCELLED);
  EXPECT_EQ(device().reserved_bytes(), 0);
  EXPECT_THAT(metrics(), AllOf(testing::Not(HasSubstr("traind_memory_allocated_bytes")),
                               HasSubstr("traind_memory_max_allocated_bytes" + labels + "2000\n")));
  restart();
  EXPECT_EQ(cancel(running).step(), 3);
  EXPECT_EQ(history(running).steps_size(), 3);
}

TEST_F(DaemonTest, ShutdownSuspendsJobsAndEndsStreams) {
  options.scheduler.jobs_keep_data_roots = true;
  const std::string id = submit("steps=2 until_suspended | describe steps=1");
  watch(id, 2);
  Context context;
  const auto following = stub->StreamLogs(&context, about<v1::StreamLogsRequest>(id, "follow: true"));
  v1::Chunk chunk;
  ASSERT_TRUE(following->Read(&chunk));

  fs::create_directory(options.scheduler.data_roots.front());
  options.scheduler.data_roots = {scratch.path / "elsewhere"};
  restart();
  while (following->Read(&chunk)) continue;
  EXPECT_THAT(error_of([&] { check(following->Finish()); }), refused(grpc::UNAVAILABLE, "shutting down"));
  EXPECT_THAT(log(id), AllOf(HasSubstr("from the checkpoint of step 3"), HasSubstr("roots 2;")));
  EXPECT_THAT(steps_of(history(id).steps()), ElementsAre(1, 2, 3, 4));
}

TEST_F(DaemonTest, AWorkerThatIgnoresTheShutdownIsKilledAndNotBlamed) {
  options.scheduler.suspend_timeout = 10ms;
  const std::string id = submit("steps=1 hang");
  for (int attempt = 1; attempt <= 4; ++attempt) {
    EXPECT_EQ(watch(id, 1).attempt(), attempt);
    restart();
  }
  EXPECT_EQ(get(id).state(), v1::JOB_STATE_RUNNING);
}

TEST_F(DaemonTest, AJobLeftRunningIsQueuedAgain) {
  Store(folder.database())
      .insert({.job = parse<v1::Job>(
                   "id: 'left' state: JOB_STATE_RUNNING attempt: 1 step: 9 spec { data { train: 'steps=2' } }")});
  write_file(folder.staging() / "left-1/9/step", "9");
  write_file(folder.checkpoints("left") / "step-00000008/step", "8");
  restart();
  EXPECT_EQ(watch("left").step(), 2);
  EXPECT_TRUE(fs::is_empty(folder.staging()));
  EXPECT_TRUE(fs::is_empty(folder.checkpoints("left")));
}

TEST_F(DaemonTest, AJobWhoseEndCannotBeWrittenSaysSoAndIsNotLost) {
  restart();
  SQLite::Database database(folder.database().string(), SQLite::OPEN_READWRITE);
  database.exec("CREATE TRIGGER broken BEFORE UPDATE ON attempts BEGIN SELECT RAISE(FAIL, 'no room'); END");
  const v1::Job job = watch(submit("steps=1 checkpoint"));
  EXPECT_EQ(job.state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(job.reason(), HasSubstr("no room; the next daemon will queue it again"));
  database.exec("DROP TRIGGER broken");
  restart();
  EXPECT_EQ(watch(job.id()).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(steps_of(history(job.id()).steps()), ElementsAre(1, 2));
}

TEST_F(DaemonTest, StreamsAreLimitedAndEndWhenTheirCallersLeave) {
  options.trains = false;
  const std::string id = submit("");
  std::list<Context> contexts(JobService::kMaxLongCalls);
  std::vector<std::unique_ptr<grpc::ClientReader<v1::Job>>> streams;
  for (Context& context : contexts) {
    streams.emplace_back(stub->WatchJob(&context, about<v1::WatchJobRequest>(id)))->WaitForInitialMetadata();
  }
  EXPECT_THAT(error_of([&] { watch(id, 0); }), refused(grpc::RESOURCE_EXHAUSTED, "256 streams"));
  EXPECT_EQ(get(id).state(), v1::JOB_STATE_QUEUED);

  for (Context& context : contexts) context.TryCancel();
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (metrics().find("{code=\"CANCELLED\",method=\"WatchJob\"} 256") == std::string::npos) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline);
  }
  EXPECT_EQ(watch(id, 0).id(), id);
}

TEST_F(DaemonTest, AStreamThatNobodyReadsHoldsNothingUp) {
  const std::string id = submit("steps=1 flush steps=1 until_suspended | steps=1");
  watch(id, 2);
  Context exporting;
  Context watching;
  const auto weights = stub->ExportWeights(&exporting, about<v1::ExportWeightsRequest>(id));
  const auto states = stub->WatchJob(&watching, about<v1::WatchJobRequest>(id));
  weights->WaitForInitialMetadata();
  states->WaitForInitialMetadata();
  restart();
  EXPECT_EQ(watch(id).step(), 4);
}

}  // namespace
}  // namespace traind
