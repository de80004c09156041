#include <algorithm>
#include <cctype>

#include "base/environment.h"
#include "base/text.h"
#include "engine/data/buckets/credentials.h"
#include "engine/data/buckets/provider.h"
#include "engine/data/cells.h"

namespace traind {
namespace {

using Kind = Checksum::Kind;

// SHA-256 of nothing. S3 demands the header, and libcurl 7.88 does not add it.
constexpr const char* kEmptyPayload =
    "x-amz-content-sha256: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
constexpr std::string_view kCodesOfBadKeys =
    "ExpiredToken InvalidAccessKeyId InvalidToken InvalidSecurity SignatureDoesNotMatch TokenRefreshRequired";

// Whether it can be one label of a host's name.
bool is_label(std::string_view name) {
  constexpr size_t kMostBytes = 63;
  const auto is_allowed = [](unsigned char letter) {
    return std::islower(letter) != 0 || std::isdigit(letter) != 0 || letter == '-';
  };
  return !name.empty() && name.size() <= kMostBytes && std::ranges::all_of(name, is_allowed);
}

class S3 final : public Provider {
 public:
  S3() {
    ReplyFields profile = aws_profile();
    // Gives the setting's name too.
    const auto setting = [&](std::initializer_list<const char*> variables, const char* key) {
      for (const char* variable : variables) {
        if (std::string value = environment_variable(variable); !value.empty()) return std::pair(variable, value);
      }
      return std::pair(key, profile[key]);
    };
    if (const auto [name, url] = setting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, "endpoint_url"); !url.empty()) {
      endpoint_ = checked_endpoint(name, url);
    } else if (profile.contains("services")) {
      // The endpoint may be there, and the job's buckets must not be looked for at AWS instead.
      fail(ErrorCode::kFailedPrecondition, "traind does not read an AWS profile's services; set AWS_ENDPOINT_URL_S3");
    }
    if (const auto [name, region] = setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region"); !region.empty()) {
      usual_region_ = trimmed(region);
      const bool is_plain =
          endpoint_.empty() ? is_label(usual_region_) : percent_encoded(usual_region_) == usual_region_;
      if (!is_plain) fail(ErrorCode::kFailedPrecondition, "the daemon's {} is no region, such as us-east-1", name);
    }
    checks_ =
        folded(setting({"AWS_RESPONSE_CHECKSUM_VALIDATION"}, "response_checksum_validation").second) != "when_required";
  }

  std::string endpoint() const override { return endpoint_; }

  HttpRequest listing(const std::string& bucket, const std::string& prefix, const std::string& token,
                      int most) const override {
    HttpRequest request = request_for(bucket, "");
    request.url += fmt::format("?{}delimiter=%2F&encoding-type=url&list-type=2&max-keys={}&prefix={}",
                               token.empty() ? "" : fmt::format("continuation-token={}&", percent_encoded(token)), most,
                               percent_encoded(prefix));
    return request;
  }
  ListingPage parse_listing(const HttpReply& reply) const override { return parse_s3_listing(reply.body); }

  // It asks for the first byte, as the reply to a HEAD would not say why it failed.
  HttpRequest description(const BucketUri& uri) const override {
    HttpRequest request = request_for(uri.bucket, uri.key);
    request.headers.emplace_back("Range: bytes=0-0");
    return request;
  }
  bool describes_by_headers() const override { return true; }

  ObjectInfo parse_description(const BucketUri& uri, const HttpReply& reply) const override {
    constexpr long kHasNoFirstByte = 416;
    std::optional<int64_t> bytes = parse_count(reply.header("content-length"));
    if (reply.status != 200) {
      const std::optional<ContentRange> range = parse_content_range(reply.header("content-range"));
      bytes = range ? std::optional(range->total) : std::nullopt;
    }
    if (reply.status == kHasNoFirstByte) bytes = 0;
    if (!bytes) fail(ErrorCode::kDataLoss, "the store's reply does not give the object's size");
    return s3_object(uri.key, *bytes, reply.header("etag"));
  }

  HttpRequest download(const std::string& bucket, const ObjectInfo& object) const override {
    HttpRequest request = request_for(bucket, object.key);
    if (!object.pin.empty()) request.headers.push_back(fmt::format("If-Match: \"{}\"", object.pin));
    if (checks_) request.headers.emplace_back("x-amz-checksum-mode: ENABLED");
    return request;
  }

  std::string pin_of(const HttpReply& reply) const override { return s3_object("", 0, reply.header("etag")).pin; }

  Checksum checksum_of(const ObjectInfo& object, const HttpReply& reply) const override {
    if (!checks_) return {};
    for (const auto& [name, kind] :
         {std::pair("crc32c", Kind::kCrc32c), std::pair("crc32", Kind::kCrc32), std::pair("sha256", Kind::kSha256),
          std::pair("sha1", Kind::kSha1), std::pair("crc64nvme", Kind::kCrc64Nvme)}) {
      Checksum checksum = Checksum::from_base64(kind, reply.header(std::string("x-amz-checksum-") + name));
      const bool is_of_whole = reply.status == 200 && reply.header("x-amz-checksum-type") != "COMPOSITE";
      if (checksum.kind != Kind::kNone && is_of_whole) return checksum;
    }
    const std::string encryption = reply.header("x-amz-server-side-encryption");
    const bool is_md5 = !object.md5.empty() && (encryption.empty() || encryption == "AES256");
    return is_md5 ? Checksum{Kind::kMd5, object.md5} : Checksum();
  }

  void authorise(HttpRequest& request, Retries& retries) override {
    const Credentials keys = credentials_.get(retries);
    if (keys.is_anonymous()) return;
    request.aws_signing = {keys.key_id, keys.secret};
    request.headers.emplace_back(kEmptyPayload);
    if (!keys.token.empty()) request.headers.push_back("x-amz-security-token: " + keys.token);
    request.secrets = {keys.key_id, keys.secret, keys.token};
  }

  void forget_credentials() override { credentials_.forget(); }

  Verdict judge(const std::string& bucket, const HttpRequest& request, const HttpReply& reply) override {
    ReplyFields error = xml_fields(reply.body);
    const std::string& code = error["Code"];
    const std::string region = error.contains("Region") ? error["Region"] : reply.header("x-amz-bucket-region");
    if (reply.status != 404 && is_label(region) && region != request.aws_region) {
      const std::scoped_lock lock(mutex_);
      regions_[bucket] = region;
      return {Verdict::kMisdirected, code};
    }
    // A 404 without S3's code is from a proxy that has lost the store.
    if (reply.status == 404) return {code.empty() ? Verdict::kMayPass : Verdict::kAbsent, code};
    if (code == "RequestTimeout" || code == "SlowDown") return {Verdict::kMayPass, code};
    if (code == "RequestTimeTooSkewed") return {Verdict::kOther, code, "set this machine's clock"};
    if (request.aws_signing && (reply.status == 401 || (!code.empty() && is_among(code, kCodesOfBadKeys)))) {
      return {Verdict::kKeysRefused, code, credentials_.origin()};
    }
    const std::string complaint = code.empty() ? "" : fmt::format("{}: {}", code, error["Message"]);
    if (reply.status != 401 && reply.status != 403) return {Verdict::kOther, complaint};
    return {Verdict::kDenied, complaint,
            request.aws_signing
                ? fmt::format("the keys from {} need s3:ListBucket and s3:GetObject", credentials_.origin())
                : "the daemon has no keys; start it with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                  "with AWS_PROFILE"};
  }

 private:
  HttpRequest request_for(const std::string& bucket, const std::string& key) const {
    std::unique_lock lock(mutex_);
    const std::string region = regions_.contains(bucket) ? regions_.at(bucket) : usual_region_;
    lock.unlock();
    return {.url = s3_bucket_url(endpoint_, region, bucket) + "/" + percent_encoded(key, "/"), .aws_region = region};
  }

  // Empty for AWS itself.
  std::string endpoint_;
  std::string usual_region_ = "us-east-1";
  bool checks_ = true;
  CredentialCache credentials_{find_aws_credentials};
  mutable std::mutex mutex_;
  // Of the buckets that have turned out to be elsewhere.
  std::map<std::string, std::string> regions_;
};

}  // namespace

std::string s3_bucket_url(const std::string& endpoint, const std::string& region, const std::string& bucket) {
  if (!endpoint.empty()) return endpoint + "/" + bucket;
  const std::string host = fmt::format("s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
  // AWS's certificate does not cover a name with dots.
  return is_label(bucket) ? fmt::format("https://{}.{}", bucket, host) : fmt::format("https://{}/{}", host, bucket);
}

std::unique_ptr<Provider> make_s3_provider() { return std::make_unique<S3>(); }

}  // namespace traind
