#include "worker/artifacts/download.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/error.h"
#include "base/http/certificates.h"
#include "base/text.h"

namespace traind {
namespace {

constexpr long kMaxRedirects = 10;

// Nothing may be thrown through libcurl.
struct Sink {
  File& file;
  int64_t most_bytes;
  int64_t bytes = 0;
  std::exception_ptr error;

  static size_t write(const char* data, size_t /*one*/, size_t count, Sink* sink) {
    try {
      sink->bytes += count;
      if (sink->bytes > sink->most_bytes) refuse("it is over {}, which is the limit", format_bytes(sink->most_bytes));
      sink->file.write(std::as_bytes(std::span(data, count)));
      return count;
    } catch (...) {
      sink->error = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
  }
};

DownloadResponse response_of(CURL* curl) {
  DownloadResponse response;
  long redirects = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_COUNT, &redirects);
  for (int request = 0; request <= redirects; ++request) {
    for (curl_header* header = nullptr; (header = curl_easy_nextheader(curl, CURLH_HEADER, request, header));) {
      std::string name = header->name;
      std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
      response.headers.emplace(name, header->value);
    }
  }
  return response;
}

}  // namespace

DownloadResponse download(const DownloadRequest& request, File& file) {
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* const curl = handle.get();
  Sink sink{file, request.most_bytes};
  std::array<char, CURL_ERROR_SIZE> problem{};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "traind");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, long{request.patience_seconds});
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, long{request.patience_seconds});
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, problem.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Sink::write);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &sink);
  if (!request.token.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }
  trust_certificates_of_environment(curl);

  const CURLcode result = curl_easy_perform(curl);
  if (sink.error) std::rethrow_exception(sink.error);
  if (result != CURLE_OK && result != CURLE_HTTP_RETURNED_ERROR) {
    fail(ErrorCode::kFailedPrecondition, "{}; check the daemon's {}",
         problem[0] != '\0' ? problem.data() : curl_easy_strerror(result),
         result == CURLE_PEER_FAILED_VERIFICATION ? "SSL_CERT_FILE" : "network, proxy settings and HF_ENDPOINT");
  }
  return response_of(curl);
}

}  // namespace traind
