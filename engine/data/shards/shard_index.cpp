#include "engine/data/shards/shard_index.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "engine/data/shards/index_builder.h"
#include "engine/data/shards/tar.h"
#include "engine/data/shards/tfrecord.h"
#include "engine/data/shards/webdataset.h"

namespace traind {
namespace {

static_assert(sizeof(ShardSample) == 48, "an index is stored as it lies in memory, and the manual gives its size");

// How a file starts, and what it is then.
constexpr auto kOtherKinds = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"\x1f\x8b\x08", "gzip"},
    {"\x78\x01", "zlib"},
    {"\x78\x5e", "zlib"},
    {"\x78\x9c", "zlib"},
    {"\x78\xda", "zlib"},
    {"\x28\xb5\x2f\xfd", "zstd"},
    {"\xfd\x37zXZ", "xz"},
    {"BZh", "bzip2"},
    {"\x04\x22\x4d\x18", "lz4"},
    {"PK\x03\x04", "zip"},
});

// The content decides, and the name only where the first header is damaged.
ShardKind kind_of(std::string_view start, const std::filesystem::path& path) {
  if (is_tar_header(start)) return ShardKind::kTar;
  if (is_record_header(start.substr(0, kRecordHeaderBytes))) return ShardKind::kTfRecord;
  for (const auto& [signature, compression] : kOtherKinds) {
    if (!start.starts_with(signature)) continue;
    refuse(
        "it is compressed with {}, so no sample can be read without all before it; decompress it, or write it without "
        "compression, which gains little on photos",
        compression);
  }
  if (is_image(file_over(start)))
    refuse("it is a photo, and no shard; for photos, name the folder that has their classes");
  if (start.starts_with("version https://git-lfs")) refuse("it is a pointer of Git LFS; fetch it with `git lfs pull`");
  if (path.filename().native().find(".array_record") != std::string::npos) {
    refuse(R"(it is an ArrayRecord file; have TFDS prepare the set with file_format="tfrecord")");
  }
  return path.extension() == ".tar" ? ShardKind::kTar : ShardKind::kTfRecord;
}

class Writer {
 public:
  void add(uint64_t number) { bytes_.append(reinterpret_cast<const char*>(&number), sizeof number); }
  void add(std::string_view text) {
    const auto size = static_cast<uint32_t>(text.size());
    bytes_.append(reinterpret_cast<const char*>(&size), sizeof size).append(text);
  }
  void add(std::span<const ShardSample> samples) {
    add(samples.size());
    bytes_.append(reinterpret_cast<const char*>(samples.data()), samples.size_bytes());
  }

  std::string finish() && {
    add(hash_of(bytes_));
    return std::move(bytes_);
  }

 private:
  std::string bytes_;
};

// Gives zeros once it has run past the end.
class Parser {
 public:
  explicit Parser(std::string_view bytes) : rest_(bytes) {}

  bool is_sound() const { return is_sound_; }

  template <typename Value>
  Value value() {
    Value value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  std::string text() { return std::string(take(value<uint32_t>())); }
  // Of items that each take this many bytes at least.
  uint64_t count(size_t least_bytes) {
    const auto count = value<uint64_t>();
    is_sound_ = is_sound_ && count <= rest_.size() / least_bytes;
    return is_sound_ ? count : 0;
  }

 private:
  std::string_view take(size_t bytes) {
    is_sound_ = is_sound_ && bytes <= rest_.size();
    if (!is_sound_) return {};
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  std::string_view rest_;
  bool is_sound_ = true;
};

bool lies_within(const ShardSample& sample, const ShardIndex& index) {
  const bool has_label = sample.label >= 0 && sample.label < std::ssize(index.labels);
  return sample.offset >= 0 && int64_t{sample.photo_start} + sample.photo_bytes <= sample.bytes &&
         (index.damage.contains(sample.offset) ? sample.label == -1 : has_label) &&
         (index.kind == ShardKind::kTfRecord || size_t{sample.key_start} + sample.key_bytes <= index.keys.size());
}

}  // namespace

std::string ShardIndex::key_of(const ShardSample& sample) const {
  return kind == ShardKind::kTar ? keys.substr(sample.key_start, sample.key_bytes) : std::to_string(sample.key_start);
}

ShardIndex build_index(const File& shard, const IndexOptions& options, int64_t block_bytes) {
  return about(shard.path().native(), [&] {
    ShardStream stream(shard, block_bytes);
    const ShardKind kind = kind_of(stream.peek(std::min(stream.left(), kTarBlockBytes)), shard.path());
    return kind == ShardKind::kTar ? index_webdataset(stream, options) : index_tfrecords(stream, options);
  });
}

std::string serialise_index(const ShardIndex& index) {
  Writer writer;
  writer.add(static_cast<uint64_t>(index.kind));
  writer.add(index.label_field);
  writer.add(index.samples);
  writer.add(index.keys);
  writer.add(index.labels.size());
  for (const StoredLabel& label : index.labels) {
    writer.add(label.text);
    writer.add(label.name);
  }
  writer.add(index.damage.size());
  for (const auto& [offset, reason] : index.damage) {
    writer.add(offset);
    writer.add(reason);
  }
  return std::move(writer).finish();
}

std::optional<ShardIndex> parse_index(std::string_view bytes) {
  if (bytes.size() < sizeof(uint64_t)) return std::nullopt;
  const std::string_view body = bytes.substr(0, bytes.size() - sizeof(uint64_t));
  if (Parser(bytes.substr(body.size())).value<uint64_t>() != hash_of(body)) return std::nullopt;

  Parser parser(body);
  ShardIndex index{.kind = parser.value<uint64_t>() == 0 ? ShardKind::kTar : ShardKind::kTfRecord};
  index.label_field = parser.text();
  index.samples.resize(parser.count(sizeof(ShardSample)));
  for (ShardSample& sample : index.samples) sample = parser.value<ShardSample>();
  index.keys = parser.text();
  index.labels.resize(parser.count(2 * sizeof(uint32_t)));
  for (StoredLabel& label : index.labels) label = {parser.text(), parser.text()};
  for (uint64_t left = parser.count(sizeof(int64_t)); left > 0; --left) {
    const auto offset = parser.value<int64_t>();
    index.damage.emplace(offset, parser.text());
  }
  const auto is_sound = [&](const ShardSample& sample) { return lies_within(sample, index); };
  if (!parser.is_sound() || !std::ranges::all_of(index.samples, is_sound)) return std::nullopt;
  return index;
}

}  // namespace traind
