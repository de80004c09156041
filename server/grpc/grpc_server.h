#pragma once

#include <memory>
#include <optional>

#include "base/address.h"
#include "server/service/job_service.h"
#include "server/service/token.h"
#include "server/tls.h"

namespace traind {

// Serves a JobService over gRPC, on threads of its own, until it is destroyed. Calls that are still open then have a
// second to end.
class GrpcServer {
 public:
  // Throws if it cannot listen.
  GrpcServer(Address address, const std::optional<TlsIdentity>& tls, JobService& service, const Token& token,
             Metrics& metrics);
  ~GrpcServer();

  // With the port that was really bound.
  const Address& address() const { return address_; }

 private:
  class Adapter;

  Address address_;
  std::unique_ptr<Adapter> adapter_;
};

}  // namespace traind
