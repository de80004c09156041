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

// Has a job that never ends.
class StubService final : public v1::JobService::Service {
 public:
  grpc::Status WatchJob(grpc::ServerContext*, const v1::WatchJobRequest*,
                        grpc::ServerWriter<v1::Job>* writer) override {
    v1::Job job;
    job.set_state(v1::JOB_STATE_RUNNING);
    writer->Write(job);
    return grpc::Status::OK;
  }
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
  StubService service_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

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
