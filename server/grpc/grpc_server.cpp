#include "server/grpc/grpc_server.h"

#include <absl/synchronization/mutex.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <array>

#include "proto/status.h"
#include "server/log.h"
#include "server/strings.h"
#include "traind/v1/job_service.grpc.pb.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using grpc::ServerContext;
using grpc::ServerWriter;
using grpc::Status;

// Above the limit on a job, so that a job just past that limit is told of it.
constexpr int kMaxRequestBytes = 4 << 20;
constexpr int kHandshakeMilliseconds = 10'000;
constexpr int kIdleMilliseconds = 60'000;

// By grpc::StatusCode.
constexpr std::array kCodeNames{
    "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
    "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
    "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
    "DATA_LOSS", "UNAUTHENTICATED"};

std::string_view authorization(const ServerContext& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

Caller caller_of(ServerContext* context) {
  return {.has_left = [context] { return context->IsCancelled(); }};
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

}  // namespace

class GrpcServer::Adapter final : public v1::JobService::Service {
 public:
  Adapter(JobService& service, const Token& token, Metrics& metrics)
      : service_(service), token_(token), metrics_(metrics) {}
  ~Adapter() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + 1s);
  }

  // Returns the port.
  int listen(const Address& address, const std::optional<TlsIdentity>& tls) {
    // Never undone: after a large reply, the last grpc_shutdown() would wait up to 10 s for an idle poller.
    grpc_init();
    int port = 0;
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address.text(), credentials_of(tls), &port);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or two daemons would share the port's callers.
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMilliseconds);
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(2 * JobService::kMaxLongCalls));
    server_ = builder.RegisterService(this).BuildAndStart();
    if (!server_) {
      fail(
          ErrorCode::kUnavailable,
          "cannot listen for gRPC on {}: the port is in use, or the address is not this machine's; give another --grpc",
          address.text());
    }
    return port;
  }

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

 private:
  // What every call goes through: the token, the mapping of errors, and the metrics.
  Status serve(const char* method, const ServerContext* context, const std::function<void()>& handle) {
    const auto start = std::chrono::steady_clock::now();
    Status status;
    try {
      token_.check(authorization(*context));
      handle();
    } catch (const Error& error) {
      status = {to_status_code(error.code()), as_message(error.what())};
    } catch (const std::exception& error) {
      status = {grpc::INTERNAL, as_message(error.what())};
    }
    if (!status.ok() && context->IsCancelled()) status = Status::CANCELLED;
    if (status.error_code() == grpc::INTERNAL) log_warning("{} failed: {}", method, status.error_message());
    metrics_.observe_call(method, kCodeNames.at(status.error_code()), std::chrono::steady_clock::now() - start);
    return status;
  }

  JobService& service_;
  const Token& token_;
  Metrics& metrics_;
  std::unique_ptr<grpc::Server> server_;
};

GrpcServer::GrpcServer(Address address, const std::optional<TlsIdentity>& tls, JobService& service, const Token& token,
                       Metrics& metrics)
    : address_(std::move(address)), adapter_(std::make_unique<Adapter>(service, token, metrics)) {
  // Debian builds Abseil with this debugging aid on, which puts each of gRPC's locks through one global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  gpr_set_log_function([](gpr_log_func_args* entry) { write_log(LogLevel::kDebug, entry->message); });
  address_.port = adapter_->listen(address_, tls);
}

GrpcServer::~GrpcServer() = default;

}  // namespace traind
