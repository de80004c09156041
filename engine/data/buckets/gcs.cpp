// Cloud Storage's JSON API.

#include "base/environment.h"
#include "engine/data/buckets/credentials.h"
#include "engine/data/buckets/provider.h"

namespace traind {
namespace {

constexpr std::string_view kApiPath = "/storage/v1";
constexpr std::string_view kObjectFields = "name,size,generation,md5Hash,crc32c,contentEncoding";

class CloudStorage final : public Provider {
 public:
  CloudStorage() {
    constexpr const char* kEmulator = "STORAGE_EMULATOR_HOST";
    constexpr const char* kOverride = "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE";
    if (const std::string host = environment_variable(kEmulator); !host.empty()) {
      endpoint_ = checked_endpoint(kEmulator, host.find("://") == std::string::npos ? "http://" + host : host);
      is_emulator_ = true;
    } else if (const std::string url = environment_variable(kOverride); !url.empty()) {
      endpoint_ = checked_endpoint(kOverride, url);
    }
    if (endpoint_.ends_with(kApiPath)) endpoint_.resize(endpoint_.size() - kApiPath.size());
  }

  std::string endpoint() const override { return endpoint_; }

  HttpRequest listing(const std::string& bucket, const std::string& prefix, const std::string& token,
                      int most) const override {
    return {fmt::format("{}{}/b/{}/o?delimiter=%2F&fields={}&maxResults={}&prefix={}{}", endpoint_, kApiPath, bucket,
                        percent_encoded(fmt::format("items({}),prefixes,nextPageToken", kObjectFields)), most,
                        percent_encoded(prefix), token.empty() ? "" : "&pageToken=" + percent_encoded(token))};
  }
  ListingPage parse_listing(const HttpReply& reply) const override { return parse_gcs_listing(reply.body); }

  HttpRequest description(const BucketUri& uri) const override {
    return {fmt::format("{}{}/b/{}/o/{}?fields={}", endpoint_, kApiPath, uri.bucket, percent_encoded(uri.key),
                        percent_encoded(kObjectFields))};
  }
  bool describes_by_headers() const override { return false; }

  ObjectInfo parse_description(const BucketUri& uri, const HttpReply& reply) const override {
    ObjectInfo object = parse_gcs_object(reply.body);
    object.key = uri.key;
    return object;
  }

  HttpRequest download(const std::string& bucket, const ObjectInfo& object) const override {
    HttpRequest request{
        fmt::format("{}/download{}/b/{}/o/{}?alt=media", endpoint_, kApiPath, bucket, percent_encoded(object.key))};
    if (!object.pin.empty()) request.url += "&ifGenerationMatch=" + percent_encoded(object.pin);
    // Otherwise the store would decompress it, and ignore the range.
    if (object.is_gzip_encoded) request.headers.emplace_back("Accept-Encoding: gzip");
    return request;
  }

  std::string pin_of(const HttpReply& reply) const override { return reply.header("x-goog-generation"); }

  Checksum checksum_of(const ObjectInfo& object, const HttpReply& /*reply*/) const override {
    if (!object.crc32c.empty()) return {Checksum::Kind::kCrc32c, object.crc32c};
    return object.md5.empty() ? Checksum() : Checksum{Checksum::Kind::kMd5, object.md5};
  }

  // As with Google's own libraries, an emulator gets no credentials.
  void authorise(HttpRequest& request, Retries& retries) override {
    if (is_emulator_) return;
    const Credentials keys = credentials_.get(retries);
    if (keys.is_anonymous()) return;
    request.headers.push_back("Authorization: Bearer " + keys.token);
    request.secrets = {keys.token};
  }

  void forget_credentials() override { credentials_.forget(); }

  Verdict judge(const std::string& /*bucket*/, const HttpRequest& request, const HttpReply& reply) override {
    // A download's error is plain text.
    ReplyFields error = json_fields(reply.body);
    const std::string complaint = error.empty() ? reply.body : error["message"];
    const bool is_anonymous = request.secrets.empty();
    if (reply.status == 404) return {Verdict::kAbsent};
    if (reply.status == 401 && !is_anonymous) return {Verdict::kKeysRefused, "", credentials_.origin()};
    if (reply.status != 401 && reply.status != 403) return {Verdict::kOther, complaint};
    return {Verdict::kDenied, complaint,
            is_anonymous ? "the daemon has no keys; start it with GOOGLE_APPLICATION_CREDENTIALS"
                         : fmt::format("the account from {} needs roles/storage.objectViewer", credentials_.origin())};
  }

 private:
  std::string endpoint_ = "https://storage.googleapis.com";
  bool is_emulator_ = false;
  CredentialCache credentials_{find_google_credentials};
};

}  // namespace

std::unique_ptr<Provider> make_gcs_provider() { return std::make_unique<CloudStorage>(); }

}  // namespace traind
