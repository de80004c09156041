#pragma once

#include <filesystem>
#include <string>

namespace traind {

// What both ports prove themselves with, in PEM.
struct TlsIdentity {
  // The daemon's own certificate, and that followed by those of its issuers.
  std::string certificate;
  std::string chain;
  std::string key;

  // Refuses files that hold no certificate, no key without a passphrase, or two that do not belong together.
  static TlsIdentity load(const std::filesystem::path& certificate_file, const std::filesystem::path& key_file);
};

}  // namespace traind
