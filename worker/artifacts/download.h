#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace traind {

struct DownloadRequest {
  std::string url;
  // A bearer token, or empty. A redirect to another host, port or scheme is followed without it.
  std::string token;
  int64_t most_bytes = 0;
  // How long the server may stay silent.
  int64_t patience_seconds = 0;
  // How often in a row it is sent again after a failure that may pass. One that brought new bytes is not counted.
  int retries = 0;
};

struct DownloadResponse {
  // 200 once the file is whole, even if it came in parts.
  long status = 0;
  // By lower-case name. Across redirects, the first value counts.
  std::map<std::string, std::string> headers;
};

// Streams the body of a GET into `file` and syncs it, unless the status is an error's. It goes on from what an earlier
// call left there, if the server still has the same version, which is noted beside the file. Follows the proxy and
// certificate settings of the environment. Throws kFailedPrecondition if there is no answer, or only part of one.
DownloadResponse download(const DownloadRequest& request, const std::filesystem::path& file);

}  // namespace traind
