#include "server/rest/routes.h"

#include "proto/job_file.h"
#include "proto/json.h"
#include "server/rest/rest_call.h"
#include "server/rest/uploads.h"
#include "server/service/job_service.h"

namespace traind {
namespace {

using Body = Route::Body;
using Reply = Route::Reply;

template <typename Request>
Request request_of(RestCall& call) {
  Request request;
  if constexpr (requires { request.mutable_spec(); }) {
    call.read_url(request);
    *request.mutable_spec() = parse_job_file(call.read_body(kMaxJobFileBytes, "the job file"));
  } else {
    call.read_json(request, kMaxJobFileBytes, "the body");
  }
  return request;
}

template <typename Request>
auto json_call(auto method) {
  return [method](JobService& service, RestCall& call) {
    if constexpr (std::is_invocable_v<decltype(method), JobService&, Request>) {
      call.reply((service.*method)(request_of<Request>(call)));
    } else {
      call.reply((service.*method)(request_of<Request>(call), call.caller()));
    }
  };
}

void create_token(JobService& service, RestCall& call) {
  call.reply(service.tokens().create(request_of<v1::CreateTokenRequest>(call), call.caller()));
}

void list_tokens(JobService& service, RestCall& call) {
  call.reply(service.tokens().list(request_of<v1::ListTokensRequest>(call)));
}

void revoke_token(JobService& service, RestCall& call) {
  call.reply(service.tokens().revoke(request_of<v1::RevokeTokenRequest>(call), call.caller()));
}

void watch(JobService& service, RestCall& call) {
  service.watch(request_of<v1::WatchJobRequest>(call), call.caller(),
                [&](const v1::Job& job) { call.send(to_json(job) + '\n'); });
}

void create_upload(JobService& service, RestCall& call) {
  service.create_upload(request_of<v1::CreateUploadRequest>(call), call.caller(),
                        [&](const v1::CreateUploadResponse& answer) { call.send(to_json(answer) + '\n'); });
}

void stream_logs(JobService& service, RestCall& call) {
  service.stream_logs(request_of<v1::StreamLogsRequest>(call), call.caller(), [&](const v1::Chunk& chunk) {
    call.send(call.sends_lines() ? to_json(chunk) + '\n' : chunk.data());
  });
}

void export_weights(JobService& service, RestCall& call) {
  const auto request = request_of<v1::ExportWeightsRequest>(call);
  service.export_weights(request, call.caller(), [&](const v1::Chunk& chunk) {
    // The service has checked the id and the format by now, so they are safe in a file name.
    call.send(chunk.data(), request.id() + "." + (request.format().empty() ? "safetensors" : request.format()));
  });
}

}  // namespace

std::string_view Route::key() const {
  const size_t start = path.find('{') + 1;
  return start == 0 ? "" : path.substr(start, path.find('}') - start);
}

std::span<const Route> routes() {
  using S = JobService;
  static const std::vector<Route> all{
      {"SubmitJob", "POST", "/v1/jobs", json_call<v1::SubmitJobRequest>(&S::submit), Body::kJobFile},
      {"SubmitGrid", "POST", "/v1/jobs:grid", json_call<v1::SubmitGridRequest>(&S::submit_grid), Body::kJobFile},
      {"PlanJob", "POST", "/v1/jobs:plan", json_call<v1::PlanJobRequest>(&S::plan), Body::kJobFile},
      {"ListJobs", "GET", "/v1/jobs", json_call<v1::ListJobsRequest>(&S::list)},
      {"CompareJobs", "GET", "/v1/jobs:compare", json_call<v1::CompareJobsRequest>(&S::compare)},
      {"GetJob", "GET", "/v1/jobs/{id}", json_call<v1::GetJobRequest>(&S::get)},
      {"DeleteJob", "DELETE", "/v1/jobs/{id}", json_call<v1::DeleteJobRequest>(&S::remove)},
      {"WatchJob", "GET", "/v1/jobs/{id}:watch", watch, Body::kNone, Reply::kJsonLines},
      {"PauseJob", "POST", "/v1/jobs/{id}:pause", json_call<v1::PauseJobRequest>(&S::pause)},
      {"ResumeJob", "POST", "/v1/jobs/{id}:resume", json_call<v1::ResumeJobRequest>(&S::resume)},
      {"CancelJob", "POST", "/v1/jobs/{id}:cancel", json_call<v1::CancelJobRequest>(&S::cancel)},
      {"GetHistory", "GET", "/v1/jobs/{id}/history", json_call<v1::GetHistoryRequest>(&S::history)},
      {"StreamLogs", "GET", "/v1/jobs/{id}/logs", stream_logs, Body::kNone, Reply::kText},
      {"ListCheckpoints", "GET", "/v1/jobs/{id}/checkpoints",
       json_call<v1::ListCheckpointsRequest>(&S::list_checkpoints)},
      {"ExportWeights", "GET", "/v1/jobs/{id}/weights", export_weights, Body::kNone, Reply::kBytes},
      {"EvaluateJob", "POST", "/v1/jobs/{id}:evaluate", json_call<v1::EvaluateJobRequest>(&S::evaluate), Body::kFields},
      {"Predict", "POST", "/v1/jobs/{id}:predict", serve_predict, Body::kFiles},
      {"ProfileJob", "POST", "/v1/jobs/{id}:profile", json_call<v1::ProfileJobRequest>(&S::profile), Body::kFields},
      {"WhoAmI", "GET", "/v1/whoami", json_call<v1::WhoAmIRequest>(&S::who_am_i)},
      {"CreateToken", "POST", "/v1/tokens", create_token, Body::kFields},
      {"ListTokens", "GET", "/v1/tokens", list_tokens},
      {"RevokeToken", "POST", "/v1/tokens/{name}:revoke", revoke_token},
      {"ListEvents", "GET", "/v1/events", json_call<v1::ListEventsRequest>(&S::list_events)},
      {"ListDevices", "GET", "/v1/devices", json_call<v1::ListDevicesRequest>(&S::list_devices)},
      {"GetCache", "GET", "/v1/cache", json_call<v1::GetCacheRequest>(&S::cache)},
      {"ClearCache", "POST", "/v1/cache:clear", json_call<v1::ClearCacheRequest>(&S::clear_cache), Body::kFields},
      {"UploadModel", "POST", "/v1/models", serve_model_upload, Body::kBytes},
      {"UploadData", "POST", "/v1/uploads", serve_data_upload, Body::kForm},
      {"CreateUpload", "POST", "/v1/uploads:create", create_upload, Body::kFields, Reply::kJsonLines},
      {"UploadBlobs", "POST", "/v1/blobs", serve_blob_upload, Body::kForm},
      {"ListUploads", "GET", "/v1/uploads", json_call<v1::ListUploadsRequest>(&S::list_uploads)},
      {"DeleteUpload", "DELETE", "/v1/uploads/{id}", json_call<v1::DeleteUploadRequest>(&S::delete_upload)},
  };
  return all;
}

const char* content_type(Route::Reply reply) {
  switch (reply) {
    case Reply::kJsonLines: return "application/x-ndjson";
    case Reply::kText: return "text/plain; charset=utf-8";
    case Reply::kBytes: return "application/octet-stream";
    case Reply::kJson: break;
  }
  return kJsonType;
}

bool is_parameter(const Route& route, const google::protobuf::FieldDescriptor& field) {
  const bool is_plain = !field.message_type() && field.type() != google::protobuf::FieldDescriptor::TYPE_BYTES;
  return field.is_map() || (is_plain && field.name() != route.key());
}

}  // namespace traind
