// Generated classes would copy each photo and could not say where it lies, so this walks the wire format:
//   Example {Features features = 1}
//   Features {map<string, Feature> feature = 1}
//   Feature {oneof {BytesList = 1, FloatList = 2, Int64List = 3}}, each of which is {repeated value = 1}

#include "engine/data/shards/tf_example.h"

#include <fmt/format.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace traind {
namespace {

using google::protobuf::io::CodedInputStream;
using Wire = google::protobuf::internal::WireFormatLite;

constexpr size_t kMaxFeatures = 10'000;
constexpr int kBytesList = 1;
constexpr int kFloatList = 2;
constexpr int kInt64List = 3;

void require(bool is_sound) {
  if (!is_sound) refuse("it is not a tf.train.Example");
}

CodedInputStream stream_over(std::string_view bytes) {
  return CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size()));
}

// Calls take(number, bytes) for each field. A varint or a float gives its own bytes, and so reads as a packed list.
template <typename Take>
void for_each_field(std::string_view message, Take take) {
  CodedInputStream input = stream_over(message);
  while (input.CurrentPosition() < std::ssize(message)) {
    const uint32_t tag = input.ReadTag();
    const bool has_length = Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED;
    int length = 0;
    require(tag != 0 && (!has_length || input.ReadVarintSizeAsInt(&length)));
    const int start = input.CurrentPosition();
    require(has_length ? input.Skip(length) : Wire::SkipField(&input, tag));
    take(Wire::GetTagFieldNumber(tag), message.substr(start, input.CurrentPosition() - start));
  }
}

void add_numbers(int kind, std::string_view packed, Feature& feature) {
  CodedInputStream input = stream_over(packed);
  while (input.CurrentPosition() < std::ssize(packed)) {
    uint32_t bits = 0;
    uint64_t whole = 0;
    require(kind == kFloatList ? input.ReadLittleEndian32(&bits) : input.ReadVarint64(&whole));
    if (feature.values++ > 0) continue;
    feature.number =
        kind == kFloatList ? fmt::to_string(std::bit_cast<float>(bits)) : fmt::to_string(static_cast<int64_t>(whole));
  }
}

void add_lists(std::string_view message, Feature& feature) {
  for_each_field(message, [&](int kind, std::string_view list) {
    if (kind != kBytesList && kind != kFloatList && kind != kInt64List) return;
    for_each_field(list, [&](int number, std::string_view value) {
      if (number != 1) return;
      if (kind != kBytesList) return add_numbers(kind, value, feature);
      if (feature.values++ == 0) feature.bytes = value;
    });
  });
}

Feature parse_entry(std::string_view entry) {
  Feature feature;
  for_each_field(entry, [&](int number, std::string_view bytes) {
    if (number == 1) feature.name = bytes;
    if (number == 2) add_lists(bytes, feature);
  });
  return feature;
}

}  // namespace

std::vector<Feature> parse_example(std::string_view message) {
  std::vector<Feature> features;
  for_each_field(message, [&](int outer, std::string_view map) {
    if (outer != 1) return;
    for_each_field(map, [&](int inner, std::string_view entry) {
      if (features.size() == kMaxFeatures) refuse("it has over {} features, which is the limit", kMaxFeatures);
      if (inner == 1) features.push_back(parse_entry(entry));
    });
  });
  // Of the entries of a map that have one key, the last counts.
  std::ranges::reverse(features);
  std::ranges::stable_sort(features, {}, &Feature::name);
  features.erase(std::ranges::unique(features, {}, &Feature::name).begin(), features.end());
  return features;
}

}  // namespace traind
