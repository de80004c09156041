#include "worker/artifacts/download.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <optional>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/http/certificates.h"
#include "base/http/retry.h"
#include "base/text.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr long kMaxRedirects = 10;
constexpr RetrySeconds kFirstWait = 500ms;
// If the server asks for more, the user is told to try again later.
constexpr RetrySeconds kLongestWait = 60s;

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

// Another text whenever the body is another. Empty if the server does not say.
std::string version_of(DownloadResponse& response) {
  for (const char* name : {"x-linked-etag", "etag", "x-repo-commit", "last-modified"}) {
    if (const std::string& value = response.headers[name]; !value.empty() && !value.starts_with("W/")) return value;
  }
  return "";
}

// The start of one version of a file.
class PartialFile {
 public:
  explicit PartialFile(const fs::path& path) : path_(path), note_(path.string() + ".version") {
    std::getline(std::ifstream(note_), version_);
    if (fs::exists(path_)) bytes_ = static_cast<int64_t>(fs::file_size(path_));
  }

  int64_t bytes() const { return bytes_; }
  int64_t resumable_bytes() const { return version_.empty() ? 0 : bytes_; }

  // Makes ready for the body of a response. Returns false if that is a part that does not go on from this one.
  bool accept(DownloadResponse response) {
    if (response.status == 206) {
      if (version_of(response) != version_) return false;
      if (!response.headers["content-range"].starts_with(fmt::format("bytes {}-", bytes_))) return false;
      file_ = File::open(path_, O_WRONLY | O_APPEND | O_CREAT);
      return true;
    }
    discard();
    file_ = File::open(path_, O_WRONLY | O_APPEND | O_CREAT);
    version_ = version_of(response);
    std::ofstream(note_) << version_;
    return true;
  }

  void append(std::span<const char> data) {
    file_.write(std::as_bytes(data));
    bytes_ += std::ssize(data);
  }

  void finish() {
    file_.sync();
    fs::remove(note_);
  }

  void discard() {
    fs::remove(note_);
    fs::remove(path_);
    version_.clear();
    bytes_ = 0;
  }

 private:
  fs::path path_;
  fs::path note_;
  std::string version_;
  int64_t bytes_ = 0;
  File file_;
};

// Nothing may be thrown through libcurl.
struct Sink {
  CURL* curl;
  PartialFile& file;
  int64_t most_bytes;
  std::optional<bool> fits;  // Known once the body begins.
  std::exception_ptr error;

  bool begin() {
    if (!fits) fits = file.accept(response_of(curl));
    return *fits;
  }

  static size_t write(const char* data, size_t /*one*/, size_t count, Sink* sink) {
    try {
      if (!sink->begin()) return CURL_WRITEFUNC_ERROR;
      if (sink->file.bytes() + static_cast<int64_t>(count) > sink->most_bytes) {
        refuse("it is over {}, which is the limit", format_bytes(sink->most_bytes));
      }
      sink->file.append({data, count});
      return count;
    } catch (...) {
      sink->error = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
  }
};

struct Transfer {
  CURLcode result;
  std::string problem;
  DownloadResponse response;
  RetrySeconds wait_asked;
  // The server has another version by now, or cannot send the rest of this one.
  bool cannot_resume;
};

Transfer transfer(const DownloadRequest& request, PartialFile& file) {
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* const curl = handle.get();
  Sink sink{curl, file, request.most_bytes};
  std::array<char, CURL_ERROR_SIZE> problem{};
  // Not every store honours If-Range, so the versions are compared here.
  const int64_t offset = file.resumable_bytes();
  if (offset > 0) curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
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
  if (sink.error) {
    file.discard();  // It is too large, or has filled the disk.
    std::rethrow_exception(sink.error);
  }
  if (result == CURLE_OK) sink.begin();  // The body may be empty.
  DownloadResponse response = response_of(curl);
  const bool cannot_resume = sink.fits == false || (offset > 0 && response.status == 416);
  return {result, problem[0] != '\0' ? problem.data() : curl_easy_strerror(result), std::move(response),
          retry_after(curl), cannot_resume};
}

}  // namespace

DownloadResponse download(const DownloadRequest& request, const fs::path& file) {
  PartialFile partial(file);
  int64_t furthest = partial.resumable_bytes();
  Backoff backoff(kFirstWait, kLongestWait);
  for (int retries = 0;; ++retries) {
    Transfer last = transfer(request, partial);
    if (last.cannot_resume) {
      partial.discard();
      last = transfer(request, partial);
    }
    if (last.result == CURLE_OK && !last.cannot_resume) {
      partial.finish();
      if (last.response.status == 206) last.response.status = 200;
      return last.response;
    }
    if (partial.resumable_bytes() > furthest) {
      furthest = partial.bytes();
      retries = 0;
      backoff = Backoff(kFirstWait, kLongestWait);
    }
    const bool is_refused = last.result == CURLE_HTTP_RETURNED_ERROR;
    const bool passes = is_refused ? may_pass_status(last.response.status) : may_pass(last.result);
    if (passes && retries < request.retries && last.wait_asked <= kLongestWait) {
      std::this_thread::sleep_for(backoff.next(last.wait_asked));
      continue;
    }
    if (partial.resumable_bytes() == 0) partial.discard();
    if (is_refused) return last.response;
    fail(ErrorCode::kFailedPrecondition, "{}; check the daemon's {}", last.problem,
         last.result == CURLE_PEER_FAILED_VERIFICATION ? "SSL_CERT_FILE" : "network, proxy settings and HF_ENDPOINT");
  }
}

}  // namespace traind
