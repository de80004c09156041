#include "engine/data/shards/index_store.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include "base/cache_counts.h"
#include "base/error.h"
#include "engine/data/cache_entry.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Raise it when a shard would get another index, or an index other bytes.
constexpr int kFormatVersion = 1;

// One that cannot be read is built again.
std::optional<ShardIndex> load(const std::optional<File>& file) {
  try {
    return file ? parse_index(file->read_all()) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

IndexStore::IndexStore(const DataCache& cache, fs::path own_folder)
    : hold_(cache, CacheKind::kIndexes), own_folder_(std::move(own_folder)) {}

ShardIndex IndexStore::get(const File& shard, const IndexOptions& options, int64_t block_bytes) {
  const Stamp stamp = stamp_of(shard);
  const std::string name = cache_entry_name(
      fmt::format("{} {} {:?} {} {} {:?} {:?} {}", TRAIND_VERSION, kFormatVersion, shard.path().native(), stamp.bytes,
                  stamp.version, options.photo_field, options.label_field, options.drops_alpha),
      "index");
  const fs::path own = own_folder_ / name;
  std::error_code absent;
  bool has_own = !own_folder_.empty() && fs::exists(own, absent);

  std::optional<ShardIndex> index = load(hold_.find(name));
  bool is_in_cache = index.has_value();
  if (!index && has_own) index = load(File(::open(own.c_str(), O_RDONLY | O_CLOEXEC), own));
  count_cache_read(CacheKind::kIndexes, index.has_value());
  if (!index) {
    index = build_index(shard, options, block_bytes);
    is_in_cache = hold_.store(name, serialise_index(*index));
    has_own = false;
  }
  if (!has_own && !own_folder_.empty()) keep_own(name, *index, is_in_cache);
  return std::move(*index);
}

// A link takes no room, however many jobs have one. What another rank reads half written fails its checksum. If the
// disk refuses, the next worker reads the shard again.
void IndexStore::keep_own(const std::string& name, const ShardIndex& index, bool is_in_cache) {
  const fs::path own = own_folder_ / name;
  std::error_code ignored;
  fs::create_directories(own_folder_, ignored);
  fs::remove(own, ignored);
  if (is_in_cache && ::link(hold_.path_of(name).c_str(), own.c_str()) == 0) return;
  try {
    const std::string bytes = serialise_index(index);
    File::open(own, O_WRONLY | O_CREAT | O_EXCL, 0600).write(std::as_bytes(std::span(bytes)));
  } catch (const Error&) {
    fs::remove(own, ignored);
  }
}

}  // namespace traind
