#include "client/client.h"

#include <gmock/gmock.h>
#include <grpcpp/server_builder.h>

#include "base/error.h"
#include "traind/v1/job_service.grpc.pb.h"

namespace traind {
namespace {

using testing::Property;
using testing::Throws;

auto throws(ErrorCode code) { return Throws<Error>(Property(&Error::code, code)); }

// Has three pages of everything, and a job that never ends.
class PagedService final : public v1::JobService::Service {
 public:
  grpc::Status ListJobs(grpc::ServerContext*, const v1::ListJobsRequest* request, v1::ListJobsResponse* page) override {
    page->add_jobs()->set_id(request->labels().at("team") + request->page_token());
    page->set_next_page_token(next(request->page_token()));
    return grpc::Status::OK;
  }

  grpc::Status GetHistory(grpc::ServerContext*, const v1::GetHistoryRequest* request, v1::History* page) override {
    page->add_steps()->set_step(request->page_token().size() + 1);
    page->add_validations();
    page->set_next_page_token(next(request->page_token()));
    return grpc::Status::OK;
  }

  grpc::Status WatchJob(grpc::ServerContext*, const v1::WatchJobRequest*,
                        grpc::ServerWriter<v1::Job>* writer) override {
    v1::Job job;
    job.set_state(v1::JOB_STATE_RUNNING);
    writer->Write(job);
    return grpc::Status::OK;
  }

 private:
  static std::string next(const std::string& token) { return token.size() < 2 ? token + "+" : ""; }
};

class ClientTest : public testing::Test {
 protected:
  ClientTest() {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    server_ = builder.RegisterService(&service_).BuildAndStart();
  }

  Client client() const { return Client({.address = fmt::format("127.0.0.1:{}", port_), .token = "secret"}); }

 private:
  PagedService service_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

TEST_F(ClientTest, JoinsPagesInOrder) {
  v1::ListJobsRequest request;
  (*request.mutable_labels())["team"] = "a";
  const v1::ListJobsResponse list = client().jobs(request);
  ASSERT_EQ(list.jobs_size(), 3);
  EXPECT_EQ(list.jobs(2).id(), "a++");
  EXPECT_EQ(list.next_page_token(), "");

  const v1::History history = client().history("id");
  ASSERT_EQ(history.steps_size(), 3);
  EXPECT_EQ(history.steps(2).step(), 3);
  EXPECT_EQ(history.validations_size(), 3);
}

TEST_F(ClientTest, AWatchThatClosesEarlyIsALostDaemon) {
  EXPECT_THAT([&] { client().watch("id", [](const v1::Job&) {}); }, throws(ErrorCode::kUnavailable));
}

TEST_F(ClientTest, AStoppedWatchThrowsStopped) {
  std::stop_source stop;
  stop.request_stop();
  EXPECT_THROW(client().watch("id", [](const v1::Job&) {}, stop.get_token()), Stopped);
}

TEST_F(ClientTest, KeepsTheDaemonsErrorCode) {
  EXPECT_TRUE(client().is_reachable());
  EXPECT_THAT([&] { client().devices(); }, throws(ErrorCode::kUnimplemented));
}

TEST(Endpoint, MalformedOnesAreRefused) {
  for (const char* address : {"localhost", "7070", ":7070", "localhost:", "localhost:70700", "http://localhost:7070"}) {
    EXPECT_THAT([&] { Client({.address = address}); }, throws(ErrorCode::kInvalidArgument)) << address;
  }
  EXPECT_THAT([] { Client({.address = "localhost:0", .token = "a\nb"}); }, throws(ErrorCode::kInvalidArgument));
}

}  // namespace
}  // namespace traind
