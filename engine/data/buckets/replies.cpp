#include "engine/data/buckets/replies.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <pugixml.hpp>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/buckets/checksum.h"

namespace traind {
namespace {

using Json = nlohmann::json;

// Both providers allow 1024.
constexpr size_t kMostKeyBytes = 4096;
constexpr size_t kMostPinBytes = 200;

[[noreturn]] void fail_malformed(std::string_view how) {
  fail(ErrorCode::kDataLoss, "the store's reply is malformed: {}", how);
}

std::string checked_key(std::string key) {
  if (key.empty() || key.size() > kMostKeyBytes || key.find('\0') != std::string::npos) {
    fail_malformed("a key is empty, is too long, or holds a NUL byte");
  }
  return key;
}

int64_t checked_size(std::string_view text) {
  constexpr int64_t kMostBytes = int64_t{1} << 50;
  const std::optional<int64_t> bytes = parse_count(text);
  if (!bytes || *bytes > kMostBytes) fail_malformed("an object has no size");
  return *bytes;
}

std::string checked_pin(std::string_view pin) {
  const auto is_plain = [](char letter) { return letter > ' ' && letter <= '~' && letter != '"'; };
  if (pin.size() > kMostPinBytes || !std::ranges::all_of(pin, is_plain)) fail_malformed("an object's version is odd");
  return std::string(pin);
}

// S3 encodes keys as a form does, with "+" for a space.
std::string form_decoded(std::string_view text) {
  std::string decoded;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (text.front() != '%') {
      decoded += text.front() == '+' ? ' ' : text.front();
      continue;
    }
    uint8_t byte = 0;
    if (text.size() < 3 || std::from_chars(text.data() + 1, text.data() + 3, byte, 16).ptr != text.data() + 3) {
      fail_malformed("a key is not URL-encoded");
    }
    decoded += static_cast<char>(byte);
    text.remove_prefix(2);
  }
  return decoded;
}

// Empty if there is no such member, or if it is neither a text nor a number.
std::string text_in(const Json& object, const char* name) {
  const auto found = object.find(name);
  if (found == object.end()) return "";
  return found->is_string() ? found->get<std::string>() : (found->is_number() ? found->dump() : "");
}

const Json& list_in(const Json& object, const char* name) {
  static const Json none = Json::array();
  const auto found = object.find(name);
  if (found == object.end() || found->is_null()) return none;
  if (!found->is_array()) fail_malformed("it has no list where one belongs");
  return *found;
}

Json parse_object(std::string_view json) {
  Json object = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (!object.is_object()) fail_malformed("it is no JSON object");
  return object;
}

ObjectInfo gcs_object(const Json& item) {
  return {.key = checked_key(text_in(item, "name")),
          .bytes = checked_size(text_in(item, "size")),
          .pin = checked_pin(text_in(item, "generation")),
          .md5 = Checksum::from_base64(Checksum::Kind::kMd5, text_in(item, "md5Hash")).bytes,
          .crc32c = Checksum::from_base64(Checksum::Kind::kCrc32c, text_in(item, "crc32c")).bytes,
          .is_gzip_encoded = text_in(item, "contentEncoding") == "gzip"};
}

}  // namespace

ObjectInfo s3_object(std::string key, int64_t bytes, std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  if (etag.size() >= 2 && etag.starts_with('"') && etag.ends_with('"')) etag = etag.substr(1, etag.size() - 2);
  return {std::move(key), bytes, checked_pin(etag), Checksum::from_hex(Checksum::Kind::kMd5, etag).bytes};
}

ListingPage parse_s3_listing(std::string_view xml) {
  pugi::xml_document document;
  const bool is_xml = document.load_buffer(xml.data(), xml.size(), pugi::parse_default | pugi::parse_ws_pcdata_single);
  const pugi::xml_node root = document.child("ListBucketResult");
  if (!is_xml || !root) fail_malformed("it is no listing of a bucket");
  // A store that ignores the request for an encoding sends keys as they are.
  const bool is_encoded = std::string_view(root.child_value("EncodingType")) == "url";
  const auto key_from = [&](const char* text) { return checked_key(is_encoded ? form_decoded(text) : text); };
  ListingPage page;
  for (const pugi::xml_node object : root.children("Contents")) {
    page.objects.push_back(s3_object(key_from(object.child_value("Key")), checked_size(object.child_value("Size")),
                                     object.child_value("ETag")));
  }
  for (const pugi::xml_node group : root.children("CommonPrefixes")) {
    for (const pugi::xml_node prefix : group.children("Prefix"))
      page.prefixes.push_back(key_from(prefix.child_value()));
  }
  if (std::string_view(root.child_value("IsTruncated")) == "true") {
    page.next_token = root.child_value("NextContinuationToken");
    if (page.next_token.empty()) fail_malformed("a listing is cut short, and has no NextContinuationToken");
  }
  return page;
}

ListingPage parse_gcs_listing(std::string_view json) {
  const Json root = parse_object(json);
  if (root.contains("error")) fail_malformed("it is an error, and no listing");
  ListingPage page{.next_token = text_in(root, "nextPageToken")};
  for (const Json& item : list_in(root, "items")) page.objects.push_back(gcs_object(item));
  for (const Json& prefix : list_in(root, "prefixes")) {
    page.prefixes.push_back(checked_key(prefix.is_string() ? prefix.get<std::string>() : ""));
  }
  return page;
}

ObjectInfo parse_gcs_object(std::string_view json) { return gcs_object(parse_object(json)); }

ReplyFields xml_fields(std::string_view xml) {
  pugi::xml_document document;
  ReplyFields fields;
  if (!document.load_buffer(xml.data(), xml.size())) return fields;
  for (const pugi::xml_node child : document.document_element()) fields.emplace(child.name(), child.child_value());
  return fields;
}

ReplyFields json_fields(std::string_view json) {
  const Json root = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  ReplyFields fields;
  const auto add = [&](const Json& object) {
    if (!object.is_object()) return;
    for (const auto& item : object.items()) fields.emplace(item.key(), text_in(object, item.key().c_str()));
  };
  add(root);
  if (root.contains("error")) add(root["error"]);
  return fields;
}

std::optional<ContentRange> parse_content_range(std::string_view header) {
  constexpr std::string_view kUnit = "bytes ";
  if (!header.starts_with(kUnit)) return std::nullopt;
  header.remove_prefix(kUnit.size());
  const std::optional<int64_t> first = parse_count(header.substr(0, header.find('-')));
  const std::optional<int64_t> total = parse_count(header.substr(header.find('/') + 1));
  return first && total ? std::optional(ContentRange{*first, *total}) : std::nullopt;
}

}  // namespace traind
