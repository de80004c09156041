#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace traind {

// Whether it starts with "s3:/" or "gs:/". std::filesystem's normalisation leaves one slash of the two.
bool is_bucket_uri(std::string_view path);

// An object or a folder in a bucket. Nothing in it is percent-encoded, and `?` and `#` are letters like any other.
struct BucketUri {
  // "s3" or "gs".
  std::string scheme;
  std::string bucket;
  // Without a slash at either end, and without a part that is empty, "." or "..". Empty for the whole bucket.
  std::string key;

  // Resolves "." and "..". Refuses a path that climbs out of its bucket, and a name that no bucket can have.
  static BucketUri parse(std::string_view path);
  // For what a user names directly, where ".." is refused.
  static BucketUri parse_plain(std::string_view path);

  // "s3://bucket/key".
  std::string text() const;
  // Whether `other` is this or lies below it, by whole parts.
  bool holds(const BucketUri& other) const;
  // The key's last part, and the folder that has it.
  std::string_view name() const;
  BucketUri parent() const;
};

// As `base / written`, but a bucket's URI counts as absolute.
std::filesystem::path joined_path(const std::filesystem::path& base, const std::filesystem::path& written);

// As lexically_normal(), but a URI keeps both of its slashes.
std::filesystem::path normal_path(const std::filesystem::path& path);

}  // namespace traind
