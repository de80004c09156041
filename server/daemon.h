#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/address.h"
#include "server/grpc/grpc_server.h"
#include "server/http/http_server.h"
#include "server/rest/rest_api.h"
#include "server/rest/site.h"
#include "server/webhooks/webhooks.h"

namespace traind {

// Owns and connects all parts of the daemon. It serves once constructed, and its destructor shuts down in stages.
class Daemon {
 public:
  struct Options {
    Address grpc;
    Address http;
    std::string token;
    int32_t member_max_priority = 0;
    std::chrono::milliseconds keepalive = kUsualKeepalive;
    std::filesystem::path worker_program;
    Scheduler::Options scheduler;
    // Where a job's relative paths start if the job file is not under a data root.
    std::filesystem::path base_folder;
    std::chrono::milliseconds plan_timeout = std::chrono::minutes(30);  // Planning may download weights.
    std::chrono::milliseconds hang_timeout = kUsualHangTimeout;
    // Set along with scheduler.uses_cluster.
    std::optional<SlurmOptions> slurm;
    std::optional<TlsIdentity> tls;
    Webhooks::Options webhooks;
    // Whether trainctl started this daemon for its own use.
    bool is_private = false;
    bool trains = true;
  };

  // `folder` must outlive the daemon. If this throws, no job has been started.
  Daemon(StateFolder& folder, const Options& options);
  ~Daemon();

  const Address& grpc_address() const { return grpc_.address(); }
  const Address& http_address() const { return http_.address(); }

 private:
  Store store_;
  Checkpoints checkpoints_;
  Metrics metrics_;
  std::unique_ptr<Launcher> launcher_;
  Components components_;
  Scheduler scheduler_;
  Webhooks webhooks_;
  Planner planner_;
  JobService service_;
  Gate gate_;
  RestApi rest_;
  Site site_;
  GrpcServer grpc_;
  HttpServer http_;
};

}  // namespace traind
