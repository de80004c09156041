#pragma once

#include <filesystem>
#include <string>

namespace traind {

// The certificate and private key of the gRPC and HTTP ports, in PEM.
struct TlsIdentity {
  // `certificate` is the daemon's own. `chain` is that certificate followed by its issuers' certificates.
  std::string certificate;
  std::string chain;
  std::string key;

  // Refuses files that hold no certificate, no key without a passphrase, or two that do not belong together.
  static TlsIdentity load(const std::filesystem::path& certificate_file, const std::filesystem::path& key_file);
};

}  // namespace traind
