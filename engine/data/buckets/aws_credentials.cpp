#include "base/environment.h"
#include "base/text.h"
#include "engine/data/buckets/credentials.h"
#include "engine/data/cells.h"
#include "engine/data/text_file.h"

namespace traind {
namespace {

std::string profile_name() {
  const std::string name = environment_variable("AWS_PROFILE");
  return name.empty() ? "default" : name;
}

// The file that the variable names, or else this one in ~/.aws. A service may be kept out of its home folder.
std::string settings_text(const char* variable, std::string_view name) {
  if (const std::string path = environment_variable(variable); !path.empty()) return read_settings_file(path);
  const std::filesystem::path path = std::filesystem::path(environment_variable("HOME")) / ".aws" / name;
  std::error_code unreadable;
  return path.is_absolute() && std::filesystem::exists(path, unreadable) ? read_settings_file(path) : "";
}

// Adds the settings of an INI file's section, and returns whether there is one. Those nested in another count too.
bool read_section(std::string_view text, std::string_view prefix, const std::string& name, ReplyFields& into) {
  bool is_found = false;
  bool is_inside = false;
  for_each_line(text, [&](int64_t /*number*/, std::string_view line) {
    if (line.starts_with('[')) {
      const std::string_view title = stripped(line.substr(1, line.find(']') - 1));
      is_inside = title.starts_with(prefix) ? stripped(title.substr(prefix.size())) == name
                                            : title == name && name == "default";
      is_found = is_found || is_inside;
    } else if (const size_t sign = line.find('='); is_inside && sign != std::string_view::npos) {
      into[folded(stripped(line.substr(0, sign)))] = stripped(line.substr(sign + 1));
    }
  });
  return is_found;
}

Credentials complete(Credentials credentials) {
  if (credentials.key_id.empty() || credentials.secret.empty()) {
    fail(ErrorCode::kFailedPrecondition, "the keys from {} lack the key's id or its secret", credentials.origin);
  }
  return credentials;
}

// A service has new keys at least five minutes before the old ones expire, which is longer than they are kept here.
Credentials from_service(const HttpRequest& request, const std::string& origin, Retries& retries) {
  ReplyFields fields = json_fields(fetch_credentials(request, origin, retries));
  return complete({fields["AccessKeyId"], fields["SecretAccessKey"], fields["Token"], origin});
}

Credentials from_container(const std::string& url, Retries& retries) {
  constexpr const char* kVariable = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
  HttpRequest request{
      .url = url.ends_with('/') ? checked_endpoint(kVariable, url) + "/" : checked_endpoint(kVariable, url),
      .avoids_proxy = true};
  const std::string file = environment_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
  const std::string token =
      trimmed(file.empty() ? environment_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN") : read_settings_file(file));
  if (!token.empty()) request.headers.push_back("Authorization: " + token.substr(0, token.find_first_of("\r\n")));
  return from_service(request, kVariable, retries);
}

// By IMDSv2.
Credentials from_instance(const std::string& url, Retries& retries) {
  const std::string origin = "AWS_EC2_METADATA_SERVICE_ENDPOINT";
  const std::string top = checked_endpoint(origin, url) + "/latest";
  const auto first_line = [&](const HttpRequest& request) {
    const std::string text = fetch_credentials(request, origin, retries);
    return text.substr(0, text.find_first_of("\r\n"));
  };
  const std::string token = first_line({.url = top + "/api/token",
                                        .headers = {"X-aws-ec2-metadata-token-ttl-seconds: 300"},
                                        .method = "PUT",
                                        .avoids_proxy = true});
  HttpRequest request{.url = top + "/meta-data/iam/security-credentials/",
                      .headers = {"X-aws-ec2-metadata-token: " + token},
                      .avoids_proxy = true};
  request.url += percent_encoded(first_line(request), "+=,@");
  return from_service(request, origin, retries);
}

}  // namespace

ReplyFields aws_profile() {
  const std::string name = profile_name();
  ReplyFields settings;
  const bool is_configured = read_section(settings_text("AWS_CONFIG_FILE", "config"), "profile ", name, settings);
  const bool has_keys = read_section(settings_text("AWS_SHARED_CREDENTIALS_FILE", "credentials"), "", name, settings);
  if (!is_configured && !has_keys && name != "default") {
    fail(ErrorCode::kFailedPrecondition, "the daemon's AWS_PROFILE is {:?}, and its AWS files have no such profile",
         name);
  }
  return settings;
}

Credentials find_aws_credentials(Retries& retries) {
  Credentials given{environment_variable("AWS_ACCESS_KEY_ID"), environment_variable("AWS_SECRET_ACCESS_KEY"),
                    environment_variable("AWS_SESSION_TOKEN"), "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"};
  if (!given.key_id.empty() || !given.secret.empty()) return complete(std::move(given));

  ReplyFields profile = aws_profile();
  const std::string origin = fmt::format("the AWS profile {:?}", profile_name());
  const bool has_keys = profile.contains("aws_access_key_id");
  for (const std::string name : {"role_arn", "sso_session", "sso_start_url", "credential_process"}) {
    if (!profile.contains(name) || (has_keys && name != "role_arn")) continue;
    fail(ErrorCode::kFailedPrecondition,
         "{} gets its keys through {}, which traind cannot do; give it those from `aws configure export-credentials`",
         origin, name);
  }
  if (has_keys) {
    return complete(
        {profile["aws_access_key_id"], profile["aws_secret_access_key"], profile["aws_session_token"], origin});
  }

  if (const std::string url = environment_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI"); !url.empty()) {
    return from_container(url, retries);
  }
  const std::string url = environment_variable("AWS_EC2_METADATA_SERVICE_ENDPOINT");
  if (url.empty() || folded(environment_variable("AWS_EC2_METADATA_DISABLED")) == "true") return {};
  return from_instance(url, retries);
}

}  // namespace traind
