#pragma once

// The whole daemon, through gRPC, with real worker processes that play scripts (see scripted_worker.cpp).

#include <grpcpp/create_channel.h>

#include "server/daemon.h"
#include "server/launcher/process.h"
#include "tests/server/http_client.h"
#include "tests/server/support.h"
#include "traind/v1/job_service.grpc.pb.h"

namespace traind {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Stub = v1::JobService::Stub;
using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

// A call's context. Its deadline only keeps a broken daemon from hanging the tests.
struct Context : grpc::ClientContext {
  explicit Context(const std::string& authorization = "Bearer secret") {
    AddMetadata("authorization", authorization);
    set_deadline(std::chrono::system_clock::now() + 60s);
  }
};

inline void check(const grpc::Status& status) {
  if (!status.ok()) refuse("code {}: {}", static_cast<int>(status.error_code()), status.error_message());
}

inline auto refused(grpc::StatusCode code, const std::string& words) {
  return AllOf(StartsWith(fmt::format("code {}:", static_cast<int>(code))), HasSubstr(words));
}

template <typename Request>
Request about(const std::string& id, const std::string& more = "") {
  return parse<Request>(fmt::format("id: '{}' {}", id, more));
}

class DaemonTest : public testing::Test {
 protected:
  DaemonTest() {
    v1::Device& device = options.scheduler.devices.emplace_back(parse<v1::Device>("name: 'cpu'"));
    device.set_capacity_bytes(100 << 20);
    device.add_cores(allowed_cores().front());
    options.scheduler.host_bytes = 1 << 30;
    options.scheduler.data_roots = {scratch.path / "data"};
    options.base_folder = scratch.path / "data";
  }

  void restart() {
    daemon.reset();
    daemon.emplace(folder, options);
    stub =
        v1::JobService::NewStub(grpc::CreateChannel(daemon->grpc_address().text(), grpc::InsecureChannelCredentials()));
  }

  template <typename Request, typename Reply>
  Reply call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Reply*), const Request& request) {
    if (!daemon) restart();
    Context context;
    Reply reply;
    check(std::invoke(method, *stub, &context, request, &reply));
    return reply;
  }

  template <typename Method, typename Request>
  std::string download(Method method, const Request& request) {
    Context context;
    const auto reader = std::invoke(method, *stub, &context, request);
    std::string bytes;
    for (v1::Chunk chunk; reader->Read(&chunk);) bytes += chunk.data();
    check(reader->Finish());
    return bytes;
  }

  v1::Job submit_request(const std::string& request) {
    return call(&Stub::SubmitJob, parse<v1::SubmitJobRequest>(request));
  }
  std::string submit(const std::string& script, const std::string& more = "") {
    return submit_request(fmt::format("spec {{ data {{ train: '{}' }} {} }}", script, more)).id();
  }
  v1::Job get(const std::string& id) { return call(&Stub::GetJob, about<v1::GetJobRequest>(id)); }
  v1::Job cancel(const std::string& id) { return call(&Stub::CancelJob, about<v1::CancelJobRequest>(id)); }
  v1::Job pause(const std::string& id) { return call(&Stub::PauseJob, about<v1::PauseJobRequest>(id)); }
  v1::Job resume(const std::string& id) { return call(&Stub::ResumeJob, about<v1::ResumeJobRequest>(id)); }
  void remove(const std::string& id) { call(&Stub::DeleteJob, about<v1::DeleteJobRequest>(id)); }
  v1::History history(const std::string& id) { return call(&Stub::GetHistory, about<v1::GetHistoryRequest>(id)); }
  v1::Device device() { return call(&Stub::ListDevices, v1::ListDevicesRequest()).devices(0); }
  std::string log(const std::string& id) {
    return download(&Stub::StreamLogs, about<v1::StreamLogsRequest>(id, "follow: true"));
  }
  std::vector<int> checkpoint_steps(const std::string& id) {
    return steps_of(call(&Stub::ListCheckpoints, about<v1::ListCheckpointsRequest>(id)).checkpoints());
  }
  std::string metrics() { return HttpClient(daemon->http_address().port).get("/metrics"); }

  // Watches until the job has reached `step`, or else until its end.
  v1::Job watch(const std::string& id, int step = std::numeric_limits<int>::max()) {
    Context context;
    const auto reader = stub->WatchJob(&context, about<v1::WatchJobRequest>(id));
    v1::Job job;
    while (reader->Read(&job)) {
      if (job.step() >= step) return job;
    }
    check(reader->Finish());
    return job;
  }

  void await_state(const std::string& id, v1::JobState state) {
    Context context;
    const auto reader = stub->WatchJob(&context, about<v1::WatchJobRequest>(id));
    v1::Job job;
    while (job.state() != state) ASSERT_TRUE(reader->Read(&job));
  }

  ScratchFolder scratch;
  StateFolder folder{scratch.path / "state"};
  Daemon::Options options{
      .grpc = {"127.0.0.1", 0}, .http = {"127.0.0.1", 0}, .token = "secret", .worker_program = SCRIPTED_WORKER};
  std::optional<Daemon> daemon;
  std::unique_ptr<Stub> stub;
};

}  // namespace traind
