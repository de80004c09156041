#include "engine/data/shards/sample_file.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "base/error.h"
#include "engine/data/crc32c.h"
#include "engine/data/shards/tar.h"
#include "engine/data/shards/tfrecord.h"

namespace traind {
namespace {

class StoredPhoto final : public FileContents {
 public:
  StoredPhoto(File shard, const ShardSample& sample) : shard_(std::move(shard)), sample_(sample) {}

  int64_t size() const override { return sample_.photo_bytes; }
  uint64_t version() const override { return sample_.photo_hash; }
  void read_at(int64_t offset, std::span<std::byte> into) const override {
    visit(sample_.photo_start + offset, std::ssize(into), [&](std::span<const std::byte> piece) {
      std::memcpy(into.data(), piece.data(), piece.size());
      into = into.subspan(piece.size());
    });
  }

  // These count from the start of the sample's range.
  std::string text_at(int64_t start, int64_t bytes) const {
    std::string text;
    visit(start, bytes, [&](std::span<const std::byte> piece) {
      text.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    });
    return text;
  }
  uint32_t crc_of(int64_t start, int64_t bytes) const {
    uint32_t crc = 0;
    visit(start, bytes, [&](std::span<const std::byte> piece) { crc = crc32c(piece, crc); });
    return crc;
  }

 private:
  template <typename Take>
  void visit(int64_t start, int64_t bytes, Take take) const {
    const std::scoped_lock lock(mutex_);
    for (const int64_t end = start + bytes; start < end;) {
      const int64_t first = start / kSampleWindowBytes * kSampleWindowBytes;
      if (first != window_start_) {
        window_start_ = -1;  // The read may throw.
        window_.resize(std::min(kSampleWindowBytes, sample_.bytes - first));
        shard_.read_at(sample_.offset + first, window_);
        window_start_ = first;
      }
      const int64_t count = std::min(end, first + kSampleWindowBytes) - start;
      take(std::span(window_).subspan(start - first, count));
      start += count;
    }
  }

  File shard_;
  ShardSample sample_;
  mutable std::mutex mutex_;
  mutable std::vector<std::byte> window_;
  mutable int64_t window_start_ = -1;
};

void check_record(const StoredPhoto& stored, const ShardSample& sample) {
  if (!is_record_header(stored.text_at(0, kRecordHeaderBytes))) {
    fail(ErrorCode::kDataLoss, "the length of its record at byte {} has a bad checksum", sample.offset);
  }
  const int64_t end = sample.bytes - kRecordFooterBytes;
  const uint32_t crc = stored.crc_of(kRecordHeaderBytes, end - kRecordHeaderBytes);
  if (!is_record_footer(stored.text_at(end, kRecordFooterBytes), crc)) {
    fail(ErrorCode::kDataLoss, "its record at byte {} has a bad checksum", sample.offset);
  }
}

}  // namespace

File open_sample(File shard, ShardKind kind, const ShardSample& sample, bool was_written, std::filesystem::path path) {
  const auto stored = std::make_shared<const StoredPhoto>(std::move(shard), sample);
  if (kind == ShardKind::kTfRecord) {
    check_record(*stored, sample);
  } else if (!is_tar_header(stored->text_at(0, kTarBlockBytes))) {
    fail(ErrorCode::kDataLoss, "its tar header at byte {} has a bad checksum", sample.offset);
  }
  File photo(stored, std::move(path));
  // A tar file has no checksum of its members' bytes, so the index's hash stands in for one.
  if ((kind == ShardKind::kTar || was_written) && hash_of(photo) != sample.photo_hash) {
    if (!was_written) fail(ErrorCode::kDataLoss, "its bytes are not those that the shard's index was built from");
    fail(ErrorCode::kFailedPrecondition,
         "the data has changed since the job read it: the sample {} was edited; put its shard back, or submit a new "
         "job with resume_from",
         photo.path().string());
  }
  return photo;
}

}  // namespace traind
