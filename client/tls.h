#pragma once

#include <memory>
#include <string>

namespace grpc {
class ChannelCredentials;
}

namespace traind {

// Whether a client uses TLS, and how it then knows its daemon.
struct Trust {
  enum Kind {
    kNoTls,
    // The certificate must be for the daemon's host, and issued by one in `pem` or, without any, by one of the
    // system's.
    kIssuers,
    // The certificate must be `pem` itself, whatever it is for and whoever issued it.
    kPinned,
  };

  Kind kind = kNoTls;
  std::string pem;
};

std::shared_ptr<grpc::ChannelCredentials> credentials_for(const Trust& trust);

}  // namespace traind
