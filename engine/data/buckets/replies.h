#pragma once

// Parsers of what the stores send. What is malformed throws kDataLoss, with a message that shows none of the text.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace traind {

// One version of an object.
struct ObjectInfo {
  std::string key;
  int64_t bytes = 0;
  // S3's ETag without its quotes, or Cloud Storage's generation. It is safe in a header. Empty if the store has none.
  std::string pin;
  // Raw bytes, or empty. For S3 the first is what the ETag spells, which is no MD5 if the object is encrypted by KMS.
  std::string md5;
  std::string crc32c;
  // Whether Cloud Storage holds it with "Content-Encoding: gzip".
  bool is_gzip_encoded = false;
};

struct ListingPage {
  std::vector<ObjectInfo> objects;
  // Whole, with the slash at their end.
  std::vector<std::string> prefixes;
  // Empty on the last page.
  std::string next_token;
};

// The reply to ListObjectsV2.
ListingPage parse_s3_listing(std::string_view xml);
ObjectInfo s3_object(std::string key, int64_t bytes, std::string_view etag);

// The replies to the JSON API's objects.list and objects.get.
ListingPage parse_gcs_listing(std::string_view json);
ObjectInfo parse_gcs_object(std::string_view json);

// The texts and numbers of a flat reply by name, such as an error's or a token's. What lies in a JSON object called
// "error" counts too. Empty for anything that is malformed.
using ReplyFields = std::map<std::string, std::string>;
ReplyFields xml_fields(std::string_view xml);
ReplyFields json_fields(std::string_view json);

struct ContentRange {
  int64_t first;
  int64_t total;
};
// From "bytes FIRST-LAST/TOTAL".
std::optional<ContentRange> parse_content_range(std::string_view header);

}  // namespace traind
