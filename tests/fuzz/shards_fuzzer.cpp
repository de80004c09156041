// The first byte says what the rest is. Mutations seldom keep a checksum right, so most kinds get theirs here.
//   0  a shard as it is
//   1  a tar file, without its end marker
//   2  a tf.Example
//   3  a pattern, the JSON that lists the shards, features.json and a list of classes, with form feeds between them
//   4  an index

#include <fmt/format.h>

#include <array>
#include <bit>
#include <numeric>

#include "engine/data/crc32c.h"
#include "engine/data/format.h"
#include "engine/data/roots.h"
#include "engine/data/shards/shard_index.h"
#include "engine/data/shards/shard_set.h"
#include "tests/fuzz/fuzzer.h"

namespace traind::fuzz {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kGif = "GIF89a\1\0\1\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"sv;

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string record_of(std::string_view example) {
  const auto with_checksum = [](std::string_view bytes) {
    return std::string(bytes) + bytes_of(std::rotr(crc32c(std::as_bytes(std::span(bytes))), 15) + 0xa282ead8);
  };
  return with_checksum(bytes_of(uint64_t{example.size()})) + with_checksum(example);
}

std::string tar_of(std::string blocks) {
  blocks.resize((blocks.size() + 1023) / 512 * 512);
  for (size_t start = 0; start < blocks.size(); start += 512) {
    if (blocks.compare(start + 257, 5, "ustar") != 0) continue;
    blocks.replace(start + 148, 8, 8, ' ');
    const auto* header = reinterpret_cast<const unsigned char*>(&blocks[start]);
    blocks.replace(start + 148, 6, fmt::format("{:06o}", std::accumulate(header, header + 512, 0)));
  }
  return blocks;
}

std::string tar_member(std::string_view name, std::string_view content) {
  std::string blocks(1024, '\0');
  blocks.replace(0, name.size(), name).replace(124, 11, fmt::format("{:011o}", content.size()));
  return blocks.replace(257, 5, "ustar").replace(512, content.size(), content);
}

// A field of a protobuf message, of under 128 bytes.
std::string field(int number, std::string_view content) {
  return fmt::format("{:c}{:c}{}", number << 3 | 2, static_cast<int>(content.size()), content);
}

void scan(const std::string& name) {
  const auto set = std::dynamic_pointer_cast<const PhotoSet>(scan_shards({DataRoots({folder()}), folder() / name}));
  require([&] {
    int64_t end = 0;
    for (int64_t index = 0; index < set->info().samples; ++index) {
      const StoredRange range = set->range_of(index);
      if (index > 0 && range.file == set->range_of(index - 1).file && range.offset < end) return false;
      end = range.offset + range.bytes;
      if (set->class_of(index) >= set->info().outputs || hash_of(set->open(index)) != set->hash_chunk(index))
        return false;
    }
    return set->info().samples > 0;
  });
}

void scan_described(std::string_view input) {
  std::array<std::string_view, 4> parts;
  for (std::string_view& part : parts) {
    part = input.substr(0, input.find('\f'));
    input.remove_prefix(std::min(part.size() + 1, input.size()));
  }
  const auto write = [](std::initializer_list<const char*> names, std::string_view text) {
    for (const char* name : names)
      text.empty() ? void(std::filesystem::remove(folder() / name)) : void(file_of(name, text));
  };
  write({"_info.json", "dataset_info.json"}, parts[1]);
  write({"features.json"}, parts[2]);
  write({"classnames.txt", "label.labels.txt"}, parts[3]);
  write({"a-0.tar", "a-1.tar", "b-0.tar"}, tar_of(tar_member("0.gif", kGif) + tar_member("0.cls", "0")));
  const std::string image = field(1, field(1, "image") + field(2, field(1, field(1, kGif))));
  const std::string label = field(1, field(1, "label") + field(2, field(3, field(1, "\1"))));
  write({"a-train.tfrecord-00000-of-00001"}, record_of(field(1, image + label)));
  // Any other path would only meet the source's own refusals.
  const bool is_pattern = parts[0].find_first_of("*?[{") != std::string_view::npos;
  if (is_pattern && parts[0].find_first_of("/\0"sv) == std::string_view::npos) scan(std::string(parts[0]));
}

void parse_stored_index(std::string_view body) {
  const std::optional<ShardIndex> index = parse_index(std::string(body) + bytes_of(hash_of(body)));
  if (!index) refuse("it is no index");
  require([&] {
    for (const ShardSample& sample : index->samples) index->key_of(sample);
    return parse_index(serialise_index(*index)).has_value();
  });
}

}  // namespace

void parse(std::string_view input) {
  if (input.empty()) return;
  const int kind = static_cast<uint8_t>(input[0]) % 5;
  input.remove_prefix(1);
  if (kind == 3) return scan_described(input);
  if (kind == 4) return parse_stored_index(input);
  std::filesystem::create_directory(folder() / "alone");
  file_of("alone/shard", kind == 0 ? std::string(input) : (kind == 1 ? tar_of(std::string(input)) : record_of(input)));
  scan("alone/shard");
}

}  // namespace traind::fuzz
