#include "engine/data/buckets/http.h"

#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <new>

#include "base/environment.h"
#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

using Clock = std::chrono::steady_clock;

// Far more than a page of a listing takes.
constexpr size_t kMostBodyBytes = 16 << 20;
constexpr size_t kMostHeaders = 256;
// A reply that trickles slower than this much in each timeout has stalled.
constexpr int64_t kFairBytes = 4 << 10;
constexpr long kBufferBytes = 64 << 10;

// One request's callbacks. Nothing may be thrown through libcurl.
struct Transfer {
  static size_t on_header(const char* data, size_t /*one*/, size_t count, Transfer* self) {
    const std::string_view line(data, count);
    if (line.starts_with("HTTP/")) {
      self->reply.headers.clear();  // Those were a proxy's.
      self->last_heard = Clock::now();
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string name(line.substr(0, colon));
      for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
      const size_t start = std::min(line.find_first_not_of(" \t", colon + 1), line.size());
      self->reply.headers.emplace(std::move(name), trimmed(std::string(line.substr(start))));
    }
    return self->reply.headers.size() > kMostHeaders ? 0 : count;
  }

  static size_t on_body(const char* data, size_t /*one*/, size_t count, Transfer* self) {
    try {
      return self->take({data, count}) ? count : 0;
    } catch (...) {
      self->error = std::current_exception();
      return 0;
    }
  }

  static int on_progress(Transfer* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return self->gives_up(Clock::now() - self->last_heard) ? 1 : 0;
  }

  bool take(std::string_view bytes) {
    if (unheard_bytes += std::ssize(bytes); unheard_bytes >= kFairBytes) {
      unheard_bytes = 0;
      last_heard = Clock::now();
    }
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
    if (sink && reply.is_success()) {
      is_sated = !sink(reply, std::as_bytes(std::span(bytes)));
      return !is_sated;
    }
    reply.body += bytes;
    return reply.body.size() <= kMostBodyBytes;
  }

  CURL* curl;
  const HttpSink& sink;
  const std::function<bool(RetrySeconds)>& gives_up;
  HttpReply reply;
  Clock::time_point last_heard = Clock::now();
  int64_t unheard_bytes = 0;
  bool is_sated = false;
  std::exception_ptr error;
};

// Left alone, each connection would parse and hold its own copy of all the trusted certificates.
void share_certificates(CURL* curl, X509_STORE* certificates) {
  const curl_ssl_ctx_callback install = [](CURL*, void* context, void* store) {
    SSL_CTX_set1_cert_store(static_cast<SSL_CTX*>(context), static_cast<X509_STORE*>(store));
    return CURLE_OK;
  };
  curl_easy_setopt(curl, CURLOPT_CAINFO, nullptr);
  curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);
  curl_easy_setopt(curl, CURLOPT_SSL_CTX_FUNCTION, install);
  curl_easy_setopt(curl, CURLOPT_SSL_CTX_DATA, certificates);
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpPool::HttpPool() : certificates_(nullptr, X509_STORE_free) {}
HttpPool::~HttpPool() = default;

HttpPool::Handle HttpPool::take_handle() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) idle_.emplace_back(curl_easy_init(), curl_easy_cleanup);
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  if (!handle) throw std::bad_alloc();
  return handle;
}

X509_STORE* HttpPool::certificates() {
  const std::scoped_lock lock(mutex_);
  if (certificates_) return certificates_.get();
  decltype(certificates_) store(X509_STORE_new(), X509_STORE_free);
  if (!store) throw std::bad_alloc();
  X509_STORE_set_default_paths(store.get());  // This heeds SSL_CERT_FILE and SSL_CERT_DIR.
  X509_STORE_set_flags(store.get(), X509_V_FLAG_PARTIAL_CHAIN);
  for (const char* variable : {"AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    const std::string path = environment_variable(variable);
    if (!path.empty() && X509_STORE_load_file(store.get(), path.c_str()) != 1) {
      fail(ErrorCode::kFailedPrecondition, "{}: cannot read certificates from {}", variable, path);
    }
  }
  certificates_ = std::move(store);
  return certificates_.get();
}

HttpReply HttpPool::send(const HttpRequest& request, const HttpSink& sink,
                         const std::function<bool(RetrySeconds)>& gives_up) {
  Handle handle = take_handle();
  CURL* const curl = handle.get();
  Transfer transfer{curl, sink, gives_up};
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  for (const std::string& header : request.headers) headers.reset(curl_slist_append(headers.release(), header.c_str()));
  std::array<char, CURL_ERROR_SIZE> problem{};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "traind");
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXCONNECTS, 2L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, problem.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &Transfer::on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &Transfer::on_progress);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (request.url.starts_with("https:")) share_certificates(curl, certificates());
  if (request.avoids_proxy) curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
  if (request.method != "GET") {
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method.c_str());
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.body.c_str());
  }
  if (request.aws_signing) {
    curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", request.aws_region).c_str());
    curl_easy_setopt(curl, CURLOPT_USERNAME, request.aws_signing->key_id.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, request.aws_signing->secret.c_str());
  }

  const CURLcode result = curl_easy_perform(curl);
  HttpReply& reply = transfer.reply;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  reply.retry_after = retry_after(curl);
  if (result == CURLE_ABORTED_BY_CALLBACK) {
    reply.result = CURLE_OPERATION_TIMEDOUT;
    reply.problem = "its reply stalled";
  } else if (result != CURLE_OK && !transfer.is_sated) {
    reply.result = result;
    reply.problem = problem[0] != '\0' ? problem.data() : curl_easy_strerror(result);
  }
  curl_easy_reset(curl);  // It keeps its connections.
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(handle));
  if (transfer.error) std::rethrow_exception(transfer.error);
  return std::move(reply);
}

std::string percent_encoded(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const auto is_in = [&](std::string_view letters) { return letters.find(letter) != std::string_view::npos; };
    if (std::isalnum(byte) != 0 || is_in("-._~") || is_in(kept)) {
      encoded += letter;
    } else {
      encoded += fmt::format("%{:02X}", byte);
    }
  }
  return encoded;
}

std::string checked_endpoint(std::string_view name, std::string url) {
  url = trimmed(std::move(url));
  url.erase(url.find_last_not_of('/') + 1);
  if ((!url.starts_with("http://") && !url.starts_with("https://")) || url.find_first_of("@?# ") != std::string::npos) {
    fail(ErrorCode::kFailedPrecondition,
         "the daemon's {} must be a URL such as https://HOST:PORT, without a user or a query", name);
  }
  return url;
}

}  // namespace traind
