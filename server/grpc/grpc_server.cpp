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

#include <concepts>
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
// A client that is stopped, as by Ctrl-Z, answers no ping. TCP's own keepalive finds a machine that is gone.
constexpr int kPingTimeoutMilliseconds = 24 * 3'600'000;
// gRPC would hang up on a client that pings more often than every 5 minutes.
constexpr int kLeastClientPingMilliseconds = 1000;

std::string_view authorization(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

void end_call(grpc::ServerContextBase& context, const Status& status) {
  grpc_call_cancel_with_status(context.c_call(), static_cast<grpc_status_code>(status.error_code()),
                               status.error_message().c_str(), nullptr);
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
  explicit ReflectionGuard(Gate& gate) : gate_(gate) {}

  experimental::Interceptor* CreateServerInterceptor(experimental::ServerRpcInfo* call) override {
    const bool is_reflection = std::string_view(call->method()).starts_with("/grpc.reflection.");
    return is_reflection ? new Check(gate_, *call->server_context()) : nullptr;
  }

 private:
  class Check final : public experimental::Interceptor {
   public:
    Check(Gate& gate, grpc::ServerContextBase& context) : gate_(gate), context_(context) {}

    void Intercept(experimental::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(experimental::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
        const Call call{.method = "ServerReflectionInfo", .authorization = authorization(context_), .has_left = [] {
                          return false;
                        }};
        if (const Status status = gate_.pass(call, [](const Caller&) {}); !status.ok()) end_call(context_, status);
      }
      batch->Proceed();
    }

   private:
    Gate& gate_;
    grpc::ServerContextBase& context_;
  };

  Gate& gate_;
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
  Adapter(const Address& address, const std::optional<TlsIdentity>& tls, JobService& service, Gate& gate)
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
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, static_cast<int>(service.keepalive().count()));
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kLeastClientPingMilliseconds);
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
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.submit(*request, caller); });
  }
  Status SubmitGrid(ServerContext* context, const v1::SubmitGridRequest* request, v1::Grid* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.submit_grid(*request, caller); });
  }
  Status CompareJobs(ServerContext* context, const v1::CompareJobsRequest* request, v1::Comparison* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.compare(*request); });
  }
  Status PlanJob(ServerContext* context, const v1::PlanJobRequest* request, v1::Plan* reply) override {
    return serve(__func__, context, *request, [&](const Caller& caller) { *reply = service_.plan(*request, caller); });
  }
  Status GetJob(ServerContext* context, const v1::GetJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.get(*request); });
  }
  Status ListJobs(ServerContext* context, const v1::ListJobsRequest* request, v1::ListJobsResponse* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.list(*request); });
  }
  Status WatchJob(ServerContext* context, const v1::WatchJobRequest* request, ServerWriter<v1::Job>* writer) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { service_.watch(*request, caller, sink_of(writer)); });
  }
  Status PauseJob(ServerContext* context, const v1::PauseJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, *request, [&](const Caller& caller) { *reply = service_.pause(*request, caller); });
  }
  Status ResumeJob(ServerContext* context, const v1::ResumeJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.resume(*request, caller); });
  }
  Status DeleteJob(ServerContext* context, const v1::DeleteJobRequest* request, v1::DeleteJobResponse* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.remove(*request); });
  }
  Status CancelJob(ServerContext* context, const v1::CancelJobRequest* request, v1::Job* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.cancel(*request, caller); });
  }
  Status GetHistory(ServerContext* context, const v1::GetHistoryRequest* request, v1::History* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.history(*request); });
  }
  Status StreamLogs(ServerContext* context, const v1::StreamLogsRequest* request,
                    ServerWriter<v1::Chunk>* writer) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { service_.stream_logs(*request, caller, sink_of(writer)); });
  }
  Status ListCheckpoints(ServerContext* context, const v1::ListCheckpointsRequest* request,
                         v1::ListCheckpointsResponse* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.list_checkpoints(*request); });
  }
  Status ExportWeights(ServerContext* context, const v1::ExportWeightsRequest* request,
                       ServerWriter<v1::Chunk>* writer) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { service_.export_weights(*request, caller, sink_of(writer)); });
  }
  Status EvaluateJob(ServerContext* context, const v1::EvaluateJobRequest* request, v1::Validation* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.evaluate(*request, caller); });
  }
  Status Predict(ServerContext* context,
                 grpc::ServerReaderWriter<v1::PredictResponse, v1::PredictRequest>* stream) override {
    const auto receive = [&](v1::PredictRequest& request) { return stream->Read(&request); };
    return serve(__func__, context, [&](const Caller& caller) { service_.predict(receive, caller, sink_of(stream)); });
  }
  Status ProfileJob(ServerContext* context, const v1::ProfileJobRequest* request, v1::Profile* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.profile(*request, caller); });
  }
  Status WhoAmI(ServerContext* context, const v1::WhoAmIRequest* request, v1::Identity* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.who_am_i(*request, caller); });
  }
  Status CreateToken(ServerContext* context, const v1::CreateTokenRequest* request, v1::Token* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.tokens().create(*request, caller); });
  }
  Status ListTokens(ServerContext* context, const v1::ListTokensRequest* request,
                    v1::ListTokensResponse* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.tokens().list(*request); });
  }
  Status RevokeToken(ServerContext* context, const v1::RevokeTokenRequest* request, v1::Token* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.tokens().revoke(*request, caller); });
  }
  Status ListEvents(ServerContext* context, const v1::ListEventsRequest* request,
                    v1::ListEventsResponse* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.list_events(*request, caller); });
  }
  Status ListDevices(ServerContext* context, const v1::ListDevicesRequest* request,
                     v1::ListDevicesResponse* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.list_devices(*request); });
  }
  Status GetCache(ServerContext* context, const v1::GetCacheRequest* request, v1::Cache* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.cache(*request); });
  }
  Status ClearCache(ServerContext* context, const v1::ClearCacheRequest* request, v1::ClearedCache* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.clear_cache(*request); });
  }
  Status UploadModel(ServerContext* context, grpc::ServerReader<v1::UploadModelRequest>* reader,
                     v1::UploadedModel* reply) override {
    const auto receive = [&](v1::UploadModelRequest& request) { return reader->Read(&request); };
    return serve(__func__, context, [&](const Caller& caller) { *reply = service_.upload_model(receive, caller); });
  }
  Status UploadData(ServerContext* context, grpc::ServerReader<v1::UploadDataRequest>* reader,
                    v1::Upload* reply) override {
    const auto receive = [&](v1::UploadDataRequest& request) { return reader->Read(&request); };
    return serve(__func__, context, [&](const Caller& caller) { *reply = service_.upload_data(receive, caller); });
  }
  Status CreateUpload(ServerContext* context, const v1::CreateUploadRequest* request,
                      ServerWriter<v1::CreateUploadResponse>* writer) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { service_.create_upload(*request, caller, sink_of(writer)); });
  }
  Status UploadBlobs(ServerContext* context, grpc::ServerReader<v1::UploadBlobsRequest>* reader,
                     v1::UploadBlobsResponse* reply) override {
    const auto receive = [&](v1::UploadBlobsRequest& request) { return reader->Read(&request); };
    return serve(__func__, context, [&](const Caller& caller) { *reply = service_.upload_blobs(receive, caller); });
  }
  Status ListUploads(ServerContext* context, const v1::ListUploadsRequest* request,
                     v1::ListUploadsResponse* reply) override {
    return serve(__func__, context, *request, [&](const Caller&) { *reply = service_.list_uploads(*request); });
  }
  Status DeleteUpload(ServerContext* context, const v1::DeleteUploadRequest* request,
                      v1::DeleteUploadResponse* reply) override {
    return serve(__func__, context, *request,
                 [&](const Caller& caller) { *reply = service_.delete_upload(*request, caller); });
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

  Status serve(const char* method, ServerContext* context, const Gate::Handler& handle, std::string id = "") {
    return gate_.pass({.method = method,
                       .authorization = authorization(*context),
                       .id = std::move(id),
                       .has_left = [context] { return context->IsCancelled(); },
                       .interrupt = [context](const Status& status) { end_call(*context, status); }},
                      handle);
  }

  template <std::derived_from<google::protobuf::Message> Request>
  Status serve(const char* method, ServerContext* context, const Request& request, const Gate::Handler& handle) {
    if constexpr (requires { request.id(); }) return serve(method, context, handle, request.id());
    return serve(method, context, handle);
  }

  JobService& service_;
  Gate& gate_;
  OpenSockets sockets_;
  std::unique_ptr<experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Listener> listener_;
};

GrpcServer::GrpcServer(const Address& address, const std::optional<TlsIdentity>& tls, JobService& service, Gate& gate) {
  // Debian builds Abseil with this debugging aid on, which puts each of gRPC's locks through one global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  gpr_set_log_function([](gpr_log_func_args* entry) { write_log(LogLevel::kDebug, entry->message); });
  adapter_ = std::make_unique<Adapter>(address, tls, service, gate);
}

GrpcServer::~GrpcServer() = default;

const Address& GrpcServer::address() const { return adapter_->address(); }

void GrpcServer::report_not_serving() { adapter_->report_not_serving(); }

}  // namespace traind
