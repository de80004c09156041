#pragma once

#include <memory>
#include <optional>

#include "base/address.h"
#include "server/service/gate.h"
#include "server/service/job_service.h"
#include "server/tls.h"

namespace traind {

// Serves a JobService over gRPC, with the standard health and reflection services, on threads of its own, until it is
// destroyed. Calls that are still open then have a second to end.
class GrpcServer {
 public:
  // Throws if it cannot listen.
  GrpcServer(const Address& address, const std::optional<TlsIdentity>& tls, JobService& service, Gate& gate);
  ~GrpcServer();

  // The listening address, with the port that was really bound.
  const Address& address() const;

  // Makes the health service answer NOT_SERVING from now on.
  void report_not_serving();

 private:
  class Adapter;

  std::unique_ptr<Adapter> adapter_;
};

}  // namespace traind
