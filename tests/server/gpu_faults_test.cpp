// What the daemon does with a worker's warnings, a device's faults and wishes for a restart.

#include "tests/server/daemon_fixture.h"

namespace traind {
namespace {

using testing::_;
using testing::Contains;

class GpuFaultsTest : public DaemonTest {
 protected:
  // A finished job whose queries play `script`.
  std::string job_with_queries(const std::string& script) {
    return watch(submit_request("spec { data { train: 'steps=1 checkpoint' validation: '" + script + "' } }").id())
        .id();
  }
};

// The scripted worker's plan gives every job its first warning.
TEST_F(GpuFaultsTest, AWarningIsKeptOnce) {
  const v1::Job job = watch(submit("warn=slow warn=slow crash | warn=slow warn=slower steps=1"));
  EXPECT_THAT(job.warnings(), ElementsAre(_, "slow", "slower"));
  const std::string text = log(job.id());
  EXPECT_THAT(text, HasSubstr("traind: slow\n"));
  EXPECT_EQ(text.find("traind: slow\n"), text.rfind("traind: slow\n"));
}

TEST_F(GpuFaultsTest, TheFirstAndTheLatestWarningsAreKept) {
  std::string script;
  for (int i = 1; i <= 100; ++i) script += fmt::format("warn=w{} ", i);
  const v1::Job job = watch(submit(script));
  ASSERT_EQ(job.warnings_size(), 64);
  EXPECT_EQ(job.warnings(1), "w1");
  EXPECT_EQ(job.warnings(63), "w100");
  EXPECT_THAT(log(job.id()), HasSubstr("traind: w50\n"));
}

TEST_F(GpuFaultsTest, AnyRankMayWarn) {
  options.scheduler.devices.push_back(options.scheduler.devices[0]);
  options.scheduler.devices[1].set_name("cpu:1");
  const std::string id = submit("second_rank_warns hang", "devices: 2");
  while (get(id).warnings_size() < 2) continue;
  EXPECT_THAT(cancel(id).warnings(), Contains("from the second rank"));
}

TEST_F(GpuFaultsTest, ADevicesFaultIsACrash) {
  const v1::Job mended = watch(submit("steps=2 flush steps=1 fault=Xid79 | steps=2"));
  EXPECT_EQ(mended.state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(mended.step(), 4);
  EXPECT_THAT(mended.warnings(), ElementsAre(_, "Xid79"));
  EXPECT_EQ(watch(submit("fault=Xid79")).reason(), "3 attempts made no new checkpoint; Xid79");
  EXPECT_THAT(metrics(), HasSubstr("traind_worker_crashes_total 4\n"));
}

TEST_F(GpuFaultsTest, ARestartIsNoCrash) {
  const v1::Job job = watch(submit("restart=a | restart=b | restart=a | restart=c | crash | crash | steps=1"));
  EXPECT_EQ(job.state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(job.warnings(), ElementsAre(_, "a", "b", "c"));
  EXPECT_THAT(metrics(), HasSubstr("traind_worker_crashes_total 2\n"));
}

TEST_F(GpuFaultsTest, RestartsDoNotLoop) {
  const v1::Job same = watch(submit("restart=a"));
  EXPECT_EQ(same.reason(), "3 attempts made no new checkpoint; a");
  EXPECT_EQ(same.attempt(), 2 + 3);
  std::string script;
  for (int i = 1; i <= 40; ++i) script += fmt::format("restart=r{} | ", i);
  EXPECT_EQ(watch(submit(script)).reason(), "3 attempts made no new checkpoint; r35");
}

TEST_F(GpuFaultsTest, AQueryStartsAgainAndAnswersOnce) {
  const std::string id = job_with_queries("restart=a | restart=a | restart=b | ");
  Context context;
  const auto stream = stub->Predict(&context);
  stream->Write(about<v1::PredictRequest>(id, "files { path: 'a' data: 'a' }"));
  stream->WritesDone();
  v1::PredictResponse whole;
  for (v1::PredictResponse part; stream->Read(&part);) whole.MergeFrom(part);
  check(stream->Finish());
  EXPECT_EQ(whole.predictions_size(), 1);

  const auto looping = about<v1::EvaluateJobRequest>(job_with_queries("restart=a | restart=a | restart=a | "));
  EXPECT_THAT(error_of([&] { call(&Stub::EvaluateJob, looping); }), refused(grpc::INTERNAL, "a"));
  EXPECT_EQ(device().reserved_bytes(), 0);
}

TEST_F(GpuFaultsTest, AJobGetsTheWarningsOfTheDaemonThatRunsIt) {
  options.trains = false;
  const std::string id = submit("steps=1");
  options.trains = true;
  options.scheduler.devices[0].add_warnings("cuDNN is missing");
  restart();
  EXPECT_THAT(watch(id).warnings(), ElementsAre(_, "cuDNN is missing"));
  EXPECT_THAT(log(id), HasSubstr("traind: cuDNN is missing\n"));
}

TEST_F(GpuFaultsTest, EachLibraryHasAMetric) {
  *options.scheduler.devices[0].mutable_gpu() =
      parse<v1::Gpu>("libraries { name: 'cuDNN' problem: 'absent' } libraries { name: 'NCCL' version: '2.27' }");
  restart();
  EXPECT_THAT(metrics(), AllOf(HasSubstr(R"(traind_device_library_up{device="cpu",library="cuDNN",version=""} 0)"),
                               HasSubstr(R"(traind_device_library_up{device="cpu",library="NCCL",version="2.27"} 1)")));
}

}  // namespace
}  // namespace traind
