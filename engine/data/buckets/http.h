#pragma once

#include <curl/curl.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/http/retry.h"

struct x509_store_st;

namespace traind {

struct HttpRequest {
  struct AwsSigning {
    std::string key_id;
    std::string secret;
  };

  // libcurl 7.88 signs a URL as it is written, so one for S3 must be canonical: encoded by percent_encoded(), with its
  // query sorted by name and a "=" after each name.
  std::string url;
  // Each is "Name: value".
  std::vector<std::string> headers;
  std::string method = "GET";
  // A form, for a POST.
  std::string body;
  std::string aws_region;
  std::optional<AwsSigning> aws_signing;
  // For a metadata service, which only this machine can reach.
  bool avoids_proxy = false;
  // What no message may show, should the server repeat it.
  std::vector<std::string> secrets;
};

struct HttpReply {
  // Empty if it has no such header. `name` is in lower case.
  std::string header(const std::string& name) const;
  bool is_success() const { return status >= 200 && status < 300; }

  CURLcode result = CURLE_OK;
  // Says what `result` does.
  std::string problem;
  long status = 0;
  std::map<std::string, std::string> headers;
  // Unless a sink took it.
  std::string body;
  RetrySeconds retry_after{};
};

// Takes the next bytes of a successful reply, whose status and headers are there. Returns whether it wants more.
using HttpSink = std::function<bool(const HttpReply& reply, std::span<const std::byte> bytes)>;

// Sends requests over connections that it keeps, one for each thread that is waiting. It follows no redirect.
// Thread-safe.
class HttpPool {
 public:
  HttpPool();
  ~HttpPool();

  // `gives_up` is asked about once a second, with the time since the server last sent a fair amount. If it says so, the
  // result is CURLE_OPERATION_TIMEDOUT. Throws what the sink throws.
  HttpReply send(const HttpRequest& request, const HttpSink& sink, const std::function<bool(RetrySeconds)>& gives_up);

 private:
  using Handle = std::unique_ptr<CURL, void (*)(CURL*)>;

  Handle take_handle();
  x509_store_st* certificates();

  std::mutex mutex_;
  std::vector<Handle> idle_;
  std::unique_ptr<x509_store_st, void (*)(x509_store_st*)> certificates_;
};

// Encodes all but letters, digits, "-._~" and the letters in `kept`, with hex digits in upper case.
std::string percent_encoded(std::string_view text, std::string_view kept = "");

// The URL that the variable or setting called `name` holds, without a slash at its end. Refuses anything but a plain
// http or https URL, and does not show it.
std::string checked_endpoint(std::string_view name, std::string url);

}  // namespace traind
