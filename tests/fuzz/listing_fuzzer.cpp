// An input is a store's reply: Cloud Storage's if it starts with a brace, and else S3's. Whatever it lists, no name
// leads out of its folder, and each file is found again under a key of that folder.

#include "engine/data/buckets/folder_listing.h"
#include "tests/fuzz/fuzzer.h"

namespace traind {

void fuzz::parse(std::string_view input) {
  xml_fields(input);
  json_fields(input);
  parse_content_range(input);
  if (input.starts_with(R"({"name")")) {
    parse_gcs_object(input);
    return;
  }
  const ListingPage page = input.starts_with('{') ? parse_gcs_listing(input) : parse_s3_listing(input);
  const FolderListing listing("s3://bucket/a", {"a/"}, [&](const std::string&, const auto& take) { take(page); });
  listing.visit([&](const Source::Entry& entry) {
    require([&] {
      if (entry.name.empty() || entry.name.starts_with('.') || entry.name.find('/') != std::string::npos) return false;
      if (entry.kind == Source::Kind::kFolder) return !listing.prefixes_of(entry.name).empty();
      const std::optional<ObjectInfo> object = listing.find(entry.name);
      return object && object->bytes == entry.bytes && object->bytes >= 0 && object->key.starts_with("a/") &&
             object->key.ends_with('/' + entry.name) && object->pin.find_first_of("\r\n\"") == std::string::npos;
    });
  });
}

}  // namespace traind
