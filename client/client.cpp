#include "client/client.h"

#include <fcntl.h>
#include <google/protobuf/util/message_differencer.h>
#include <grpcpp/create_channel.h>

#include <algorithm>
#include <chrono>

#include "base/address.h"
#include "base/error.h"
#include "base/file.h"
#include "proto/flow_control.h"
#include "proto/job_state.h"
#include "proto/revocation.h"
#include "proto/status.h"
#include "traind/v1/job_service.grpc.pb.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using Stub = v1::JobService::Stub;

constexpr std::chrono::milliseconds kConnectTimeout = 10s;
constexpr std::chrono::seconds kQueryTimeout = 60s;
constexpr std::chrono::seconds kPlanningTimeout = 1h;  // Planning scans the data.
constexpr std::chrono::seconds kWorkTimeout = 1000h;   // The daemon ends a worker that hangs.
constexpr int64_t kPartBytes = 1 << 20;

void check_form(const Endpoint& endpoint) {
  Address::parse(endpoint.address);
  if (!std::ranges::all_of(endpoint.token, [](char letter) { return letter >= ' ' && letter <= '~'; })) {
    refuse("the token has a character that is not printable ASCII");
  }
}

std::shared_ptr<grpc::Channel> open_channel(const Endpoint& endpoint) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // A new client does not inherit an old one's back-off.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectTimeout.count());  // gRPC's name for that timeout.
  for (const auto& [name, value] : kFixedWindow) arguments.SetInt(name, value);
  arguments.SetMaxReceiveMessageSize(-1);
  return grpc::CreateCustomChannel("dns:///" + endpoint.address, credentials_for(endpoint.trust), arguments);
}

template <typename Request>
Request about(const std::string& id) {
  Request request;
  request.set_id(id);
  return request;
}

// Returns false if the call ended before the whole file was sent.
template <typename Request, typename Stream>
bool send_file(Stream& stream, const Upload& upload) {
  const File file = File::open(upload.file, O_RDONLY);
  const int64_t end = file.size();
  Request request;
  v1::FilePart& part = *request.add_files();
  part.set_path(upload.name);
  do {
    part.mutable_data()->resize(std::min(kPartBytes, end - part.offset()));
    file.read_at(part.offset(), std::as_writable_bytes(std::span(*part.mutable_data())));
    if (!stream.Write(request)) return false;
    part.set_offset(part.offset() + kPartBytes);
  } while (part.offset() < end);
  return true;
}

}  // namespace

class Client::Transport {
 public:
  explicit Transport(Endpoint endpoint)
      : endpoint_(std::move(endpoint)), channel_(open_channel(endpoint_)), stub_(channel_) {}

  bool connect() {
    const auto deadline = std::chrono::system_clock::now() + kConnectTimeout;
    grpc_connectivity_state state = channel_->GetState(true);
    while ((state == GRPC_CHANNEL_IDLE || state == GRPC_CHANNEL_CONNECTING) &&
           channel_->WaitForStateChange(state, deadline)) {
      state = channel_->GetState(true);
    }
    return state == GRPC_CHANNEL_READY;
  }

  template <typename Request, typename Reply>
  Reply call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Reply*), const Request& request,
             std::chrono::seconds timeout = kQueryTimeout) {
    grpc::ClientContext context;
    authorize(context);
    context.set_deadline(std::chrono::system_clock::now() + timeout);
    Reply reply;
    check((stub_.*method)(&context, request, &reply));
    return reply;
  }

  template <typename Request, typename Reply, typename Sink>
  void stream(std::unique_ptr<grpc::ClientReader<Reply>> (Stub::*method)(grpc::ClientContext*, const Request&),
              const Request& request, const std::stop_token& stop, const Sink& on_reply) {
    read<Reply>([&](Stub& stub, grpc::ClientContext& context) { return (stub.*method)(&context, request); }, stop,
                on_reply);
  }

  // `open` starts the call, and returns its stream with nothing left to write.
  template <typename Reply, typename Open, typename Sink>
  void read(const Open& open, const std::stop_token& stop, const Sink& on_reply) {
    grpc::ClientContext context;
    authorize(context);
    const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
    const auto reader = open(stub_, context);
    for (Reply reply; reader->Read(&reply);) on_reply(reply);
    const grpc::Status status = reader->Finish();
    if (!status.ok() && stop.stop_requested()) throw Stopped();
    check(status);
  }

  // `open` starts the call, and returns its stream with nothing left to write. If it throws, the call is cancelled.
  template <typename Open>
  void write(const Open& open, const std::stop_token& stop) {
    grpc::ClientContext context;
    authorize(context);
    const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
    const grpc::Status status = open(stub_, context)->Finish();
    if (!status.ok() && stop.stop_requested()) throw Stopped();
    check(status);
  }

  [[noreturn]] void fail_unavailable(std::string_view cause) const {
    const bool was_hung_up_on = endpoint_.trust.kind == Trust::kNoTls &&
                                cause.find("failed to connect") != std::string_view::npos &&
                                cause.find("refused") == std::string_view::npos;
    fail(ErrorCode::kUnavailable, "no daemon answers at {}: {}{}", endpoint_.address, cause,
         was_hung_up_on ? "; if it uses TLS, give --tls or --tls-ca; or it has too many connections open" : "");
  }

 private:
  void authorize(grpc::ClientContext& context) const {
    if (!endpoint_.token.empty()) context.AddMetadata("authorization", "Bearer " + endpoint_.token);
  }

  void check(const grpc::Status& status) const {
    switch (status.error_code()) {
      case grpc::OK: return;
      case grpc::UNAVAILABLE:
      case grpc::CANCELLED:
      case grpc::DEADLINE_EXCEEDED: fail_unavailable(status.error_message());
      case grpc::UNAUTHENTICATED:
        if (status.error_message() == kRevokedToken) throw Error(ErrorCode::kUnauthenticated, kRevokedToken);
        fail(ErrorCode::kUnauthenticated,
             "the daemon at {} {}; set TRAIND_TOKEN to one of its tokens, or --state-dir to its state directory",
             endpoint_.address, endpoint_.token.empty() ? "needs a token" : "refused the token");
      default: throw Error(to_error_code(status.error_code()), status.error_message());
    }
  }

  Endpoint endpoint_;
  std::shared_ptr<grpc::Channel> channel_;
  Stub stub_;
};

Client::Client(Endpoint endpoint) {
  check_form(endpoint);
  transport_ = std::make_unique<Transport>(std::move(endpoint));
}

Client::~Client() = default;

bool Client::is_reachable() const { return transport_->connect(); }

v1::Job Client::submit(const v1::SubmitJobRequest& request) const {
  return transport_->call(&Stub::SubmitJob, request, kPlanningTimeout);
}

v1::Grid Client::submit(const v1::SubmitGridRequest& request) const {
  return transport_->call(&Stub::SubmitGrid, request, kWorkTimeout);
}

v1::Comparison Client::compare(const v1::CompareJobsRequest& request) const {
  return transport_->call(&Stub::CompareJobs, request);
}

v1::Plan Client::plan(const v1::PlanJobRequest& request) const {
  return transport_->call(&Stub::PlanJob, request, kPlanningTimeout);
}

v1::Job Client::job(const std::string& id) const {
  return transport_->call(&Stub::GetJob, about<v1::GetJobRequest>(id));
}

v1::Job Client::pause(const std::string& id) const {
  return transport_->call(&Stub::PauseJob, about<v1::PauseJobRequest>(id));
}

v1::Job Client::resume(const std::string& id) const {
  return transport_->call(&Stub::ResumeJob, about<v1::ResumeJobRequest>(id));
}

void Client::remove(const std::string& id) const {
  transport_->call(&Stub::DeleteJob, about<v1::DeleteJobRequest>(id));
}

v1::Validation Client::evaluate(const v1::EvaluateJobRequest& request) const {
  return transport_->call(&Stub::EvaluateJob, request, kWorkTimeout);
}

v1::Profile Client::profile(const v1::ProfileJobRequest& request) const {
  return transport_->call(&Stub::ProfileJob, request, kWorkTimeout);
}

v1::Job Client::cancel(const std::string& id) const {
  return transport_->call(&Stub::CancelJob, about<v1::CancelJobRequest>(id));
}

v1::ListCheckpointsResponse Client::checkpoints(const std::string& id) const {
  return transport_->call(&Stub::ListCheckpoints, about<v1::ListCheckpointsRequest>(id));
}

v1::ListDevicesResponse Client::devices() const {
  return transport_->call(&Stub::ListDevices, v1::ListDevicesRequest());
}

v1::Cache Client::cache() const { return transport_->call(&Stub::GetCache, v1::GetCacheRequest(), kPlanningTimeout); }

v1::ClearedCache Client::clear_cache(const v1::ClearCacheRequest& request) const {
  return transport_->call(&Stub::ClearCache, request, kPlanningTimeout);
}

v1::Identity Client::identity() const { return transport_->call(&Stub::WhoAmI, v1::WhoAmIRequest()); }

v1::Token Client::create_token(const v1::CreateTokenRequest& request) const {
  return transport_->call(&Stub::CreateToken, request);
}

v1::ListTokensResponse Client::tokens() const { return transport_->call(&Stub::ListTokens, v1::ListTokensRequest()); }

v1::Token Client::revoke_token(const std::string& name) const {
  v1::RevokeTokenRequest request;
  request.set_name(name);
  return transport_->call(&Stub::RevokeToken, request);
}

v1::ListEventsResponse Client::page(const v1::ListEventsRequest& request) const {
  return transport_->call(&Stub::ListEvents, request);
}

v1::ListJobsResponse Client::page(const v1::ListJobsRequest& request) const {
  return transport_->call(&Stub::ListJobs, request);
}

v1::History Client::page(const v1::GetHistoryRequest& request) const {
  return transport_->call(&Stub::GetHistory, request);
}

v1::Job Client::watch(const std::string& id, const JobSink& on_change, const std::stop_token& stop) const {
  v1::Job latest;
  transport_->stream(&Stub::WatchJob, about<v1::WatchJobRequest>(id), stop, [&](const v1::Job& job) {
    if (google::protobuf::util::MessageDifferencer::Equals(job, latest)) return;  // A keepalive.
    latest = job;
    on_change(job);
  });
  if (!has_ended(latest)) transport_->fail_unavailable("it closed the stream before the job had ended");
  return latest;
}

void Client::logs(const v1::StreamLogsRequest& request, const std::function<void(const v1::Chunk&)>& on_chunk) const {
  transport_->stream(&Stub::StreamLogs, request, {}, on_chunk);
}

void Client::export_weights(const v1::ExportWeightsRequest& request, const ByteSink& on_bytes,
                            const std::stop_token& stop) const {
  transport_->stream(&Stub::ExportWeights, request, stop, [&](const v1::Chunk& chunk) { on_bytes(chunk.data()); });
}

void Client::predict(const v1::PredictRequest& first, std::span<const Upload> uploads,
                     const std::function<void(const v1::PredictResponse&)>& on_answer,
                     const std::stop_token& stop) const {
  const auto upload_all = [&](Stub& stub, grpc::ClientContext& context) {
    auto stream = stub.Predict(&context);
    const auto send = [&](const Upload& upload) { return send_file<v1::PredictRequest>(*stream, upload); };
    if (stream->Write(first) && std::ranges::all_of(uploads, send)) stream->WritesDone();
    return stream;
  };
  transport_->read<v1::PredictResponse>(upload_all, stop, on_answer);
}

v1::Upload Client::upload_data(std::span<const Upload> files, const std::stop_token& stop) const {
  v1::Upload reply;
  const auto upload_all = [&](Stub& stub, grpc::ClientContext& context) {
    auto stream = stub.UploadData(&context, &reply);
    const auto send = [&](const Upload& file) { return send_file<v1::UploadDataRequest>(*stream, file); };
    if (std::ranges::all_of(files, send)) stream->WritesDone();
    return stream;
  };
  transport_->write(upload_all, stop);
  return reply;
}

void Client::create_upload(const v1::CreateUploadRequest& request,
                           const std::function<void(const v1::CreateUploadResponse&)>& on_answer,
                           const std::stop_token& stop) const {
  transport_->stream(&Stub::CreateUpload, request, stop, on_answer);
}

v1::UploadBlobsResponse Client::upload_blobs(const std::function<void(const BlobWriter&)>& write_all,
                                             const std::stop_token& stop) const {
  v1::UploadBlobsResponse reply;
  const auto upload_all = [&](Stub& stub, grpc::ClientContext& context) {
    auto stream = stub.UploadBlobs(&context, &reply);
    write_all([&](const v1::UploadBlobsRequest& request) { return stream->Write(request); });
    stream->WritesDone();
    return stream;
  };
  transport_->write(upload_all, stop);
  return reply;
}

v1::ListUploadsResponse Client::page(const v1::ListUploadsRequest& request) const {
  return transport_->call(&Stub::ListUploads, request);
}

void Client::delete_upload(const v1::DeleteUploadRequest& request) const {
  transport_->call(&Stub::DeleteUpload, request, kWorkTimeout);
}

}  // namespace traind
