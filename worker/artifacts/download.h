#pragma once

#include <map>
#include <string>

#include "base/file.h"

namespace traind {

struct DownloadRequest {
  std::string url;
  // A bearer token, or empty. A redirect to another host, port or scheme is followed without it.
  std::string token;
  int64_t most_bytes = 0;
  // How long the server may stay silent.
  int64_t patience_seconds = 0;
};

struct DownloadResponse {
  long status = 0;
  // By lower-case name. Across redirects, the first value counts.
  std::map<std::string, std::string> headers;
};

// Streams the body of a GET into `file`, unless the status is an error's. Follows the proxy and certificate settings
// of the environment. Throws kFailedPrecondition if there is no answer, or only part of one.
DownloadResponse download(const DownloadRequest& request, File& file);

}  // namespace traind
