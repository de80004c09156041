#include "server/store/manifest.h"

#include <fcntl.h>
#include <xxhash.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "proto/json.h"
#include "server/store/upgrade.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxManifestBytes = 64 << 20;
constexpr int64_t kBlockBytes = 1 << 20;

File open_stored(const fs::path& path) {
  if (!fs::is_regular_file(path)) fail(ErrorCode::kDataLoss, "{} is missing", path.filename().string());
  try {
    return File::open(path, O_RDONLY);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    fail(ErrorCode::kDataLoss, "{} has just gone", path.filename().string());
  }
}

}  // namespace

std::string xxh3_of(const fs::path& path) {
  const File file = open_stored(path);
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
  XXH3_64bits_reset(state.get());
  std::vector<std::byte> block;
  for (int64_t offset = 0, end = file.size(); offset < end; offset += kBlockBytes) {
    block.resize(std::min(kBlockBytes, end - offset));
    file.read_at(offset, block);
    XXH3_64bits_update(state.get(), block.data(), block.size());
  }
  return fmt::format("{:016x}", XXH3_64bits_digest(state.get()));
}

internal::Manifest read_manifest(const fs::path& folder) {
  const File file = open_stored(folder / kManifestFile);
  if (file.size() > kMaxManifestBytes) fail(ErrorCode::kDataLoss, "{} has {} bytes", kManifestFile, file.size());
  const std::string text = file.read_all();
  internal::Manifest manifest;
  try {
    from_json(text, manifest);
  } catch (const Error&) {
    fail(ErrorCode::kDataLoss, "{} is not a manifest", kManifestFile);
  }
  if (manifest.files().empty()) fail(ErrorCode::kDataLoss, "{} lists no files", kManifestFile);
  if (manifest.has_validation()) upgrade_manifest_validation(*manifest.mutable_validation(), manifest.spec());
  return manifest;
}

void verify_files(const fs::path& folder, const internal::Manifest& manifest, CheckpointPart part) {
  for (const internal::StoredFile& stored : manifest.files()) {
    if (!is_in(part, stored.name())) continue;
    const fs::path path = folder / fs::path(stored.name()).filename();
    if (const int64_t bytes = open_stored(path).size(); bytes != stored.bytes()) {
      fail(ErrorCode::kDataLoss, "{} has {} bytes, not {}", stored.name(), bytes, stored.bytes());
    }
    if (xxh3_of(path) != stored.xxh3()) fail(ErrorCode::kDataLoss, "{} does not match its checksum", stored.name());
  }
}

}  // namespace traind
