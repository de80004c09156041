#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

#include "client/tls.h"
#include "traind/v1/job_service.pb.h"

namespace traind {

struct Endpoint {
  std::string address;  // HOST:PORT
  std::string token;
  Trust trust;
};

// A file to send, and the name under which the daemon knows it.
struct Upload {
  std::filesystem::path file;
  std::string name;
};

// Thrown by a stream whose stop token was triggered.
struct Stopped : std::exception {};

// Calls one daemon, directly and never through a proxy. Thread-safe. A failed call throws an Error with the daemon's
// code and message, or with kUnavailable if the daemon cannot be reached or goes away.
class Client {
 public:
  using JobSink = std::function<void(const v1::Job&)>;
  using ByteSink = std::function<void(std::string_view)>;

  // Checks the endpoint's form. The first call connects.
  explicit Client(Endpoint endpoint);
  ~Client();

  // Whether the daemon accepts a connection. Sends no token.
  bool is_reachable() const;

  v1::Job submit(const v1::SubmitJobRequest& request) const;
  v1::Grid submit(const v1::SubmitGridRequest& request) const;
  v1::Comparison compare(const v1::CompareJobsRequest& request) const;
  v1::Plan plan(const v1::PlanJobRequest& request) const;
  v1::Job job(const std::string& id) const;
  v1::Job pause(const std::string& id) const;
  v1::Job resume(const std::string& id) const;
  v1::Job cancel(const std::string& id) const;
  void remove(const std::string& id) const;
  v1::Validation evaluate(const v1::EvaluateJobRequest& request) const;
  v1::Profile profile(const v1::ProfileJobRequest& request) const;
  v1::ListCheckpointsResponse checkpoints(const std::string& id) const;
  v1::ListDevicesResponse devices() const;

  v1::Identity identity() const;
  v1::Token create_token(const v1::CreateTokenRequest& request) const;
  v1::ListTokensResponse tokens() const;
  v1::Token revoke_token(const std::string& name) const;
  v1::Cache cache() const;
  v1::ClearedCache clear_cache(const v1::ClearCacheRequest& request) const;

  // Each returns the page that the request's page_token names.
  v1::ListJobsResponse page(const v1::ListJobsRequest& request) const;
  v1::ListEventsResponse page(const v1::ListEventsRequest& request) const;
  v1::History page(const v1::GetHistoryRequest& request) const;

  // Reports the job now and as it changes, and returns it once it has ended.
  v1::Job watch(const std::string& id, const JobSink& on_change, const std::stop_token& stop = {}) const;
  void logs(const v1::StreamLogsRequest& request, const std::function<void(const v1::Chunk&)>& on_chunk) const;
  void export_weights(const v1::ExportWeightsRequest& request, const ByteSink& on_bytes,
                      const std::stop_token& stop = {}) const;
  // Sends `first`, and uploads the files in the same call, so they must be within the limits of proto/uploads.h.
  void predict(const v1::PredictRequest& first, std::span<const Upload> uploads,
               const std::function<void(const v1::PredictResponse&)>& on_answer,
               const std::stop_token& stop = {}) const;
  // Sends the files of a folder of data. Their names are their paths inside it.
  v1::Upload upload_data(std::span<const Upload> files, const std::stop_token& stop = {}) const;
  void create_upload(const v1::CreateUploadRequest& request,
                     const std::function<void(const v1::CreateUploadResponse&)>& on_answer,
                     const std::stop_token& stop = {}) const;
  // Calls `write_all` once, with a function that sends a message. That returns false once the call has ended.
  using BlobWriter = std::function<bool(const v1::UploadBlobsRequest&)>;
  v1::UploadBlobsResponse upload_blobs(const std::function<void(const BlobWriter&)>& write_all,
                                       const std::stop_token& stop = {}) const;
  v1::ListUploadsResponse page(const v1::ListUploadsRequest& request) const;
  void delete_upload(const v1::DeleteUploadRequest& request) const;

 private:
  class Transport;
  std::unique_ptr<Transport> transport_;
};

}  // namespace traind
