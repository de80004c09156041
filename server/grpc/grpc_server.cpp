#include "server/grpc/grpc_server.h"

#include <absl/synchronization/mutex.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/server_interceptor.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>

#include "base/error.h"
#include "proto/flow_control.h"
#include "server/listener.h"
#include "server/log.h"
#include "traind/v1/job_service.grpc.pb.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
namespace experimental = grpc::experimental;
using grpc::ServerContext;
using grpc::ServerWriter;
using grpc::Status;

// Larger than the limit on a job's size, so that a job just past that limit gets the daemon's own error.
constexpr int kMaxRequestBytes = 4 << 20;
constexpr int kHandshakeMilliseconds = 10'000;
constexpr int kIdleMilliseconds = 60'000;

std::string_view authorization(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

Caller caller_of(ServerContext* context) {
  return {.has_left = [context] { return context->IsCancelled(); }, .name = kAdminName, .role = Role::kAdmin};
}

template <typename Writer>
auto sink_of(Writer* writer) {
  return [writer](const auto& message) {
    if (!writer->Write(message)) fail(ErrorCode::kUnavailable, "the caller has left");
  };
}

std::shared_ptr<grpc::ServerCredentials> credentials_of(const std::optional<TlsIdentity>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({tls->key, tls->chain});
  return grpc::SslServerCredentials(options);
}

// gRPC's own reflection service has no place for a check, so its calls are stopped on their way in.
class ReflectionGuard final : public experimental::ServerInterceptorFactoryInterface {
 public:
  explicit ReflectionGuard(const Gate& gate) : gate_(gate) {}

  experimental::Interceptor* CreateServerInterceptor(experimental::ServerRpcInfo* call) override {
    const bool is_reflection = std::string_view(call->method()).starts_with("/grpc.reflection.");
    return is_reflection ? new Check(gate_, *call->server_context()) : nullptr;
  }

 private:
  class Check final : public experimental::Interceptor {
   public:
    Check(const Gate& gate, grpc::ServerContextBase& context) : gate_(gate), context_(context) {}

    void Intercept(experimental::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(experimental::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
        const Status status =
            gate_.pass("ServerReflectionInfo", authorization(context_), {[] { return false; }}, [] {});
        if (!status.ok()) {
          grpc_call_cancel_with_status(context_.c_call(), GRPC_STATUS_UNAUTHENTICATED, status.error_message().c_str(),
                                       nullptr);
        }
      }
      batch->Proceed();
    }

   private:
    const Gate& gate_;
    grpc::ServerContextBase& context_;
  };

  const Gate& gate_;
};

// gRPC closes the sockets that it is given, and does not say when. One is open while its descriptor has its inode.
class OpenSockets {
 public:
  // False if there are too many already.
  bool add(int descriptor) {
    if (inodes_.size() >= kMaxConnections) {
      std::erase_if(inodes_, [](const auto& socket) { return inode_of(socket.first) != socket.second; });
    }
    if (inodes_.size() >= kMaxConnections) return false;
    inodes_[descriptor] = inode_of(descriptor);
    return true;
  }

 private:
  static ino_t inode_of(int descriptor) {
    struct stat status{};
    return ::fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
  }

  std::map<int, ino_t> inodes_;
};

}  // namespace

class GrpcServer::Adapter final : public v1::JobService::Service {
 public:
  Adapter(const Address& address, const std::optional<TlsIdentity>& tls, JobService& service, const Gate& gate)
      : service_(service), gate_(gate), listener_(std::in_place, address, "gRPC", "--grpc") {
    // Never undone: after a large reply, the last grpc_shutdown() would wait up to 10 s for an idle poller.
    grpc_init();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    // gRPC's own listener cannot limit the connections.
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials_of(tls));
    std::vector<std::unique_ptr<experimental::ServerInterceptorFactoryInterface>> guards;
    guards.push_back(std::make_unique<ReflectionGuard>(gate));
    builder.experimental().SetInterceptorCreators(std::move(guards));
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMilliseconds);
    for (const auto& [name, value] : kFixedWindow) builder.AddChannelArgument(name, value);
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    // For streams, for calls that wait for a worker, and as many again for the short ones.
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(3 * JobService::kMaxLongCalls));
    grpc::EnableDefaultHealthCheckService(true);
    server_ = builder.RegisterService(this).BuildAndStart();
    grpc::EnableDefaultHealthCheckService(false);  // The switch is global, and workers' channels need none.
    if (!server_) fail(ErrorCode::kInternal, "gRPC cannot start; SPDLOG_LEVEL=debug shows why");
    server_->GetHealthCheckService()->SetServingStatus(v1::JobService::service_full_name(), true);
    listener_->start([this](int descriptor) { admit(descriptor); });
  }

  ~Adapter() override {
    listener_.reset();
    server_->Shutdown(std::chrono::system_clock::now() + 1s);
  }

  const Address& address() const { return listener_->address(); }
  void report_not_serving() { server_->GetHealthCheckService()->Shutdown(); }

  Status SubmitJob(ServerContext* context, const v1::SubmitJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, [&] { *reply = service_.submit(*request, caller_of(context)); });
  }
  Status PlanJob(ServerContext* context, const v1::PlanJobRequest* request, v1::Plan* reply) override {
    return serve(__func__, context, [&] { *reply = service_.plan(*request, caller_of(context)); });
  }
  Status GetJob(ServerContext* context, const v1::GetJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, [&] { *reply = service_.get(*request); });
  }
  Status ListJobs(ServerContext* context, const v1::ListJobsRequest* request, v1::ListJobsResponse* reply) override {
    return serve(__func__, context, [&] { *reply = service_.list(*request); });
  }
  Status WatchJob(ServerContext* context, const v1::WatchJobRequest* request, ServerWriter<v1::Job>* writer) override {
    return serve(__func__, context, [&] { service_.watch(*request, caller_of(context), sink_of(writer)); });
  }
  Status PauseJob(ServerContext* context, const v1::PauseJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, [&] { *reply = service_.pause(*request, caller_of(context)); });
  }
  Status ResumeJob(ServerContext* context, const v1::ResumeJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, [&] { *reply = service_.resume(*request); });
  }
  Status DeleteJob(ServerContext* context, const v1::DeleteJobRequest* request, v1::DeleteJobResponse* reply) override {
    return serve(__func__, context, [&] { *reply = service_.remove(*request); });
  }
  Status CancelJob(ServerContext* context, const v1::CancelJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, [&] { *reply = service_.cancel(*request); });
  }
  Status GetHistory(ServerContext* context, const v1::GetHistoryRequest* request, v1::History* reply) override {
    return serve(__func__, context, [&] { *reply = service_.history(*request); });
  }
  Status StreamLogs(ServerContext* context, const v1::StreamLogsRequest* request,
                    ServerWriter<v1::Chunk>* writer) override {
    return serve(__func__, context, [&] { service_.stream_logs(*request, caller_of(context), sink_of(writer)); });
  }
  Status ListCheckpoints(ServerContext* context, const v1::ListCheckpointsRequest* request,
                         v1::ListCheckpointsResponse* reply) override {
    return serve(__func__, context, [&] { *reply = service_.list_checkpoints(*request); });
  }
  Status ExportWeights(ServerContext* context, const v1::ExportWeightsRequest* request,
                       ServerWriter<v1::Chunk>* writer) override {
    return serve(__func__, context, [&] { service_.export_weights(*request, caller_of(context), sink_of(writer)); });
  }
  Status EvaluateJob(ServerContext* context, const v1::EvaluateJobRequest* request, v1::Validation* reply) override {
    return serve(__func__, context, [&] { *reply = service_.evaluate(*request, caller_of(context)); });
  }
  Status Predict(ServerContext* context,
                 grpc::ServerReaderWriter<v1::PredictResponse, v1::PredictRequest>* stream) override {
    const auto receive = [&](v1::PredictRequest& request) { return stream->Read(&request); };
    return serve(__func__, context, [&] { service_.predict(receive, caller_of(context), sink_of(stream)); });
  }
  Status ProfileJob(ServerContext* context, const v1::ProfileJobRequest* request, v1::Profile* reply) override {
    return serve(__func__, context, [&] { *reply = service_.profile(*request, caller_of(context)); });
  }
  Status ListDevices(ServerContext* context, const v1::ListDevicesRequest* request,
                     v1::ListDevicesResponse* reply) override {
    return serve(__func__, context, [&] { *reply = service_.list_devices(*request); });
  }
  Status UploadModel(ServerContext* context, grpc::ServerReader<v1::UploadModelRequest>* reader,
                     v1::UploadedModel* reply) override {
    const auto receive = [&](v1::UploadModelRequest& request) { return reader->Read(&request); };
    return serve(__func__, context, [&] { *reply = service_.upload_model(receive, caller_of(context)); });
  }
  Status UploadData(ServerContext* context, grpc::ServerReader<v1::UploadDataRequest>* reader,
                    v1::Upload* reply) override {
    const auto receive = [&](v1::UploadDataRequest& request) { return reader->Read(&request); };
    return serve(__func__, context, [&] { *reply = service_.upload_data(receive, caller_of(context)); });
  }

 private:
  void admit(int descriptor) {
    if (sockets_.add(descriptor)) {
      experimental::ExternalConnectionAcceptor::NewConnectionParameters connection{.fd = descriptor};
      acceptor_->HandleNewConnection(&connection);
    } else {
      ::close(descriptor);
    }
  }

  Status serve(const char* method, ServerContext* context, const std::function<void()>& handle) {
    return gate_.pass(method, authorization(*context), caller_of(context), handle);
  }

  JobService& service_;
  const Gate& gate_;
  OpenSockets sockets_;
  std::unique_ptr<experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Listener> listener_;
};

GrpcServer::GrpcServer(const Address& address, const std::optional<TlsIdentity>& tls, JobService& service,
                       const Gate& gate) {
  // Debian builds Abseil with this debugging aid on, which puts each of gRPC's locks through one global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  gpr_set_log_function([](gpr_log_func_args* entry) { write_log(LogLevel::kDebug, entry->message); });
  adapter_ = std::make_unique<Adapter>(address, tls, service, gate);
}

GrpcServer::~GrpcServer() = default;

const Address& GrpcServer::address() const { return adapter_->address(); }

void GrpcServer::report_not_serving() { adapter_->report_not_serving(); }

}  // namespace traind
