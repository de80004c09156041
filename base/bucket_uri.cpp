#include "base/bucket_uri.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/upload_uri.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSchemeBytes = 2;
// Cloud Storage allows this much of a name with dots, and S3 less.
constexpr size_t kMaxBucketBytes = 222;

// Takes the next part off `rest`, with the slashes before it. Empty at the end.
std::string_view take_part(std::string_view& rest) {
  rest.remove_prefix(std::min(rest.find_first_not_of('/'), rest.size()));
  const std::string_view part = rest.substr(0, rest.find('/'));
  rest.remove_prefix(part.size());
  return part;
}

// Such a name can go into a host's name or a URL's path as it is.
bool is_bucket_name(std::string_view name) {
  const auto is_alnum = [](unsigned char letter) { return std::isalnum(letter) != 0; };
  const auto is_allowed = [&](char letter) {
    return is_alnum(letter) || letter == '-' || letter == '_' || letter == '.';
  };
  return !name.empty() && name.size() <= kMaxBucketBytes && is_alnum(name.front()) && is_alnum(name.back()) &&
         std::ranges::all_of(name, is_allowed) && name.find("..") == std::string_view::npos;
}

}  // namespace

bool is_bucket_uri(std::string_view path) { return path.starts_with("s3:/") || path.starts_with("gs:/"); }

BucketUri BucketUri::parse(std::string_view path) {
  if (!is_bucket_uri(path)) refuse("{:?} does not start with s3:// or gs://", path);
  std::string_view rest = path.substr(kSchemeBytes + 1);
  BucketUri uri{std::string(path.substr(0, kSchemeBytes)), std::string(take_part(rest))};
  // The path is not shown, as someone may have written keys before an "@".
  if (!is_bucket_name(uri.bucket)) {
    refuse(
        "{}:// must be followed by a bucket's name, which has only letters, digits, dots, hyphens and underscores; the "
        "endpoint and the keys come from the daemon's environment",
        uri.scheme);
  }
  for (std::string_view part = take_part(rest); !part.empty(); part = take_part(rest)) {
    if (part == "..") {
      if (uri.key.empty()) fail(ErrorCode::kPermissionDenied, "{} leads outside its bucket", path);
      uri = uri.parent();
    } else if (part != ".") {
      uri.key.append(uri.key.empty() ? "" : "/").append(part);
    }
  }
  return uri;
}

BucketUri BucketUri::parse_plain(std::string_view path) {
  BucketUri uri = parse(path);
  if (path.ends_with("/..") || path.find("/../") != std::string_view::npos) {
    refuse("{} has \"..\", which a path in a bucket cannot have; write {}", path, uri.text());
  }
  return uri;
}

std::string BucketUri::text() const { return fmt::format("{}://{}{}{}", scheme, bucket, key.empty() ? "" : "/", key); }

bool BucketUri::holds(const BucketUri& other) const {
  return scheme == other.scheme && bucket == other.bucket && other.key.starts_with(key) &&
         (key.empty() || other.key.size() == key.size() || other.key[key.size()] == '/');
}

std::string_view BucketUri::name() const { return std::string_view(key).substr(key.rfind('/') + 1); }

BucketUri BucketUri::parent() const {
  const size_t slash = key.rfind('/');
  return {scheme, bucket, slash == std::string::npos ? "" : key.substr(0, slash)};
}

fs::path joined_path(const fs::path& base, const fs::path& written) {
  return is_bucket_uri(written.native()) ? written : path_from(base, written.native());
}

fs::path normal_path(const fs::path& path) {
  std::string normal = path.lexically_normal();
  if (is_bucket_uri(normal)) normal.insert(kSchemeBytes + 1, "/");
  return normal;
}

}  // namespace traind
