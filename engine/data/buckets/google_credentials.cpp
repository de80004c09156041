#include <openssl/evp.h>
#include <openssl/pem.h>

#include <algorithm>
#include <ctime>
#include <filesystem>

#include "base/environment.h"
#include "base/text.h"
#include "engine/data/buckets/credentials.h"

namespace traind {
namespace {

constexpr std::string_view kScope = "https://www.googleapis.com/auth/devstorage.read_only";
constexpr std::string_view kUsualTokenUrl = "https://oauth2.googleapis.com/token";
constexpr int64_t kAssertionSeconds = 3600;

std::string base64url(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()), reinterpret_cast<const uint8_t*>(bytes.data()),
                              static_cast<int>(bytes.size())));
  std::ranges::replace(text, '+', '-');
  std::ranges::replace(text, '/', '_');
  std::erase(text, '=');
  return text;
}

// Empty if `pem` is no private key.
std::string rs256_signature(std::string_view pem, std::string_view text) {
  const std::unique_ptr<BIO, int (*)(BIO*)> input(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  pem_password_cb* const no_password = [](char*, int, int, void*) { return -1; };
  const std::unique_ptr<EVP_PKEY, void (*)(EVP_PKEY*)> key(
      PEM_read_bio_PrivateKey(input.get(), nullptr, no_password, nullptr), EVP_PKEY_free);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!key || !context || EVP_DigestSignInit(context.get(), nullptr, EVP_sha256(), nullptr, key.get()) != 1) return "";
  std::string signature(EVP_PKEY_get_size(key.get()), '\0');
  size_t size = signature.size();
  const bool is_signed = EVP_DigestSign(context.get(), reinterpret_cast<uint8_t*>(signature.data()), &size,
                                        reinterpret_cast<const uint8_t*>(text.data()), text.size()) == 1;
  return is_signed ? signature.substr(0, size) : "";
}

// The form that trades a signed JWT for a token.
std::string service_account_form(ReplyFields& file, const std::string& url, const std::string& origin) {
  const int64_t now = std::time(nullptr);
  const std::string claims = fmt::format(R"({{"iss":{:?},"scope":"{}","aud":{:?},"iat":{},"exp":{}}})",
                                         file["client_email"], kScope, url, now, now + kAssertionSeconds);
  const std::string text = base64url(R"({"alg":"RS256","typ":"JWT"})") + "." + base64url(claims);
  const std::string signature = rs256_signature(file["private_key"], text);
  if (signature.empty()) fail(ErrorCode::kFailedPrecondition, "{} has no private_key that can sign", origin);
  return fmt::format("grant_type={}&assertion={}.{}", percent_encoded("urn:ietf:params:oauth:grant-type:jwt-bearer"),
                     text, base64url(signature));
}

Credentials token_from(const HttpRequest& request, const std::string& origin, Retries& retries) {
  ReplyFields reply = json_fields(fetch_credentials(request, "the token service of " + origin, retries));
  if (reply["access_token"].empty()) fail(ErrorCode::kFailedPrecondition, "{} led to no access token", origin);
  const int64_t seconds = std::min(parse_count(reply["expires_in"]).value_or(kAssertionSeconds), kAssertionSeconds);
  return {.token = reply["access_token"], .origin = origin, .lifetime = std::chrono::seconds(seconds / 2)};
}

Credentials from_file(const std::string& text, const std::string& origin, Retries& retries) {
  ReplyFields file = json_fields(text);
  HttpRequest request{.url = checked_endpoint("token_uri", file.try_emplace("token_uri", kUsualTokenUrl).first->second),
                      .method = "POST"};
  if (file["type"] == "service_account") {
    request.body = service_account_form(file, request.url, origin);
  } else if (file["type"] == "authorized_user") {
    request.body = "grant_type=refresh_token";
    for (const char* name : {"client_id", "client_secret", "refresh_token"}) {
      request.body += fmt::format("&{}={}", name, percent_encoded(file[name]));
    }
  } else {
    fail(ErrorCode::kFailedPrecondition,
         "{} must be a service account's JSON key, or the file from `gcloud auth application-default login`", origin);
  }
  return token_from(request, origin, retries);
}

std::filesystem::path gcloud_file() {
  std::filesystem::path folder = environment_variable("CLOUDSDK_CONFIG");
  if (folder.empty()) folder = std::filesystem::path(environment_variable("HOME")) / ".config/gcloud";
  return folder / "application_default_credentials.json";
}

}  // namespace

Credentials find_google_credentials(Retries& retries) {
  // The variable is named in place of its value, as people also put the key itself there.
  if (const std::string path = environment_variable("GOOGLE_APPLICATION_CREDENTIALS"); !path.empty()) {
    const std::string origin = "the file that GOOGLE_APPLICATION_CREDENTIALS names";
    if (std::error_code unreadable; !std::filesystem::is_regular_file(path, unreadable)) {
      fail(ErrorCode::kFailedPrecondition, "{} is not there", origin);
    }
    return from_file(read_settings_file(path), origin, retries);
  }
  const std::filesystem::path path = gcloud_file();
  if (std::error_code unreadable; path.is_absolute() && std::filesystem::exists(path, unreadable)) {
    return from_file(read_settings_file(path), path, retries);
  }
  const std::string origin = "GCE_METADATA_HOST";
  const std::string host = environment_variable(origin.c_str());
  if (host.empty()) return {};
  return token_from({.url = checked_endpoint(origin, "http://" + host) +
                            "/computeMetadata/v1/instance/service-accounts/default/token",
                     .headers = {"Metadata-Flavor: Google"},
                     .avoids_proxy = true},
                    origin, retries);
}

}  // namespace traind
