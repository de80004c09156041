#include "worker/onnx/checksums.h"

#include <fcntl.h>
#include <xxhash.h>

#include <algorithm>
#include <set>
#include <sstream>
#include <vector>

#include "base/error.h"
#include "base/file.h"

namespace traind::onnx {
namespace {

namespace fs = std::filesystem;

// Each line has a hash and a file's name.
constexpr const char* kChecksumFile = "checksums";
constexpr int64_t kPieceBytes = 256 << 10;

std::string hash_of(const fs::path& path) {
  const File file = File::open(path, O_RDONLY);
  std::vector<std::byte> buffer(kPieceBytes);
  uint64_t hash = 0;
  for (int64_t offset = 0, size = file.size(); offset < size; offset += kPieceBytes) {
    const std::span piece = std::span(buffer).first(std::min(kPieceBytes, size - offset));
    file.read_at(offset, piece);
    hash = XXH3_64bits_withSeed(piece.data(), piece.size(), hash);
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace

void write_checksums(const fs::path& folder) {
  std::string text;
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    text += fmt::format("{} {}\n", hash_of(path), path.filename().string());
  }
  File file = File::open(folder / kChecksumFile, O_WRONLY | O_CREAT | O_EXCL);
  file.write(std::as_bytes(std::span(text)));
  file.sync();
}

void verify_checksums(const fs::path& folder) {
  if (!fs::exists(folder / kChecksumFile)) return;
  std::istringstream lines(File::open(folder / kChecksumFile, O_RDONLY).read_all());
  for (std::string hash, name; lines >> hash >> name;) {
    if (hash_of(folder / name) == hash) continue;
    fail(ErrorCode::kFailedPrecondition,
         "the job's copy of its graph, {}, has changed since the job was submitted; put it back, or submit a new job",
         (folder / name).string());
  }
}

}  // namespace traind::onnx
