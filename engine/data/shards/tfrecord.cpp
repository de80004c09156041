#include "engine/data/shards/tfrecord.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/crc32c.h"
#include "engine/data/shards/index_builder.h"
#include "engine/data/shards/tf_example.h"

namespace traind {
namespace {

static_assert(std::endian::native == std::endian::little);

uint32_t crc_of(std::string_view bytes) { return crc32c(std::as_bytes(std::span(bytes))); }

const Feature* find_bytes(std::span<const Feature> features, std::string_view name) {
  const auto found = std::ranges::find(features, name, &Feature::name);
  return found == features.end() || found->values != 1 || found->number ? nullptr : &*found;
}

std::string choose_photo(std::span<const Feature> features, std::string_view place) {
  for (const char* usual : {"image/encoded", "image"}) {
    if (find_bytes(features, usual) != nullptr) return usual;
  }
  std::vector<std::string_view> photos;
  for (const Feature& feature : features) {
    if (feature.values == 1 && is_image(file_over(feature.bytes))) photos.push_back(feature.name);
  }
  if (photos.empty()) refuse("{} has no feature that is an image file, such as a JPEG; raw pixels are not read", place);
  if (photos.size() > 1) {
    refuse("{} has several photos, {:?}; choose one with data.image_column", place, fmt::join(photos, ", "));
  }
  return std::string(photos.front());
}

std::vector<SampleField> fields_beside(std::span<const Feature> features, const Feature& photo) {
  std::vector<SampleField> fields;
  for (const Feature& feature : features) {
    if (&feature == &photo || feature.values == 0) continue;
    SampleField& field = fields.emplace_back(SampleField{std::string(feature.name)});
    if (feature.values > 1 || std::ssize(feature.bytes) > kMaxLabelBytes) continue;
    field.value = feature.number.value_or(std::string(feature.bytes));
  }
  return fields;
}

[[noreturn]] void refuse_truncated(const ShardStream& stream, uint32_t record) {
  refuse("it is truncated: it ends at byte {}, within record {}; copy or write it again", stream.size(), record);
}

// Takes a record's header, and gives the length of its data.
int64_t take_header(ShardStream& stream, uint32_t record) {
  const int64_t offset = stream.offset();
  if (stream.left() < kRecordHeaderBytes) refuse_truncated(stream, record);
  const std::string_view header = stream.take(kRecordHeaderBytes);
  if (!is_record_header(header)) {
    refuse("the length of record {} at byte {} has a bad checksum, so {}", record, offset,
           record == 0 ? "it is damaged, or is neither a TFRecord file nor a tar file"
                       : "the rest cannot be read; copy or write the file again");
  }
  uint64_t length = 0;
  std::memcpy(&length, header.data(), sizeof length);
  if (std::cmp_greater(length, stream.left() - kRecordFooterBytes)) refuse_truncated(stream, record);
  if (length > kMaxSampleBytes) {
    refuse("record {} has {}, and the limit is {}", record, format_bytes(length), format_bytes(kMaxSampleBytes));
  }
  return static_cast<int64_t>(length);
}

}  // namespace

bool is_record_header(std::string_view header) {
  constexpr size_t kLengthBytes = 8;
  return std::ssize(header) == kRecordHeaderBytes &&
         is_record_footer(header.substr(kLengthBytes), crc_of(header.substr(0, kLengthBytes)));
}

// TensorFlow stores a CRC rotated and shifted.
bool is_record_footer(std::string_view footer, uint32_t crc) {
  const uint32_t masked = std::rotr(crc, 15) + 0xa282ead8;
  return footer == std::string_view(reinterpret_cast<const char*>(&masked), sizeof masked);
}

ShardIndex index_tfrecords(ShardStream& stream, const IndexOptions& options) {
  IndexBuilder builder(ShardKind::kTfRecord, options);
  std::string photo_field = options.photo_field;
  for (uint32_t record = 0; stream.left() > 0; ++record) {
    if (record == INT32_MAX) refuse("it has over {} records, which is the limit", record);
    ShardSample sample{.offset = stream.offset(), .key_start = record};
    const int64_t length = take_header(stream, record);
    sample.bytes = kRecordHeaderBytes + length + kRecordFooterBytes;
    const std::string_view rest = stream.take(length + kRecordFooterBytes);
    const std::string_view example = rest.substr(0, length);
    if (!is_record_footer(rest.substr(length), crc_of(example))) {
      builder.add_damaged(sample, fmt::format("its record at byte {} has a bad checksum", sample.offset));
      continue;
    }

    const std::string place = fmt::format("record {}", record);
    const std::vector<Feature> features = about(place, [&] { return parse_example(example); });
    if (photo_field.empty()) photo_field = choose_photo(features, place);
    const Feature* photo = find_bytes(features, photo_field);
    if (photo == nullptr) refuse("{} has no feature {:?} that holds one image file", place, photo_field);
    sample.photo_start = kRecordHeaderBytes + (photo->bytes.data() - example.data());
    if (std::optional<std::string> damage = describe_photo(photo->bytes, options, sample)) {
      builder.add_damaged(sample, std::move(*damage));
    } else {
      builder.add(sample, fields_beside(features, *photo), place);
    }
  }
  return std::move(builder).finish();
}

}  // namespace traind
