#include "engine/data/held_ranges.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "base/error.h"

namespace traind {

// Its pages are mapped, because ranges come and go in an order that would fragment the heap beyond the plan.
class HeldRanges::Range {
 public:
  Range(std::shared_ptr<HeldRanges> owner, int64_t offset, int64_t bytes) : owner_(std::move(owner)), offset_(offset) {
    void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (pages == MAP_FAILED) fail(ErrorCode::kInternal, "there is no memory to fetch {} bytes ahead", bytes);
    bytes_ = {static_cast<std::byte*>(pages), static_cast<size_t>(bytes)};
  }
  Range(const Range&) = delete;
  ~Range() {
    ::munmap(bytes_.data(), bytes_.size());
    const std::scoped_lock lock(owner_->mutex_);
    if (entry_) owner_->entries_.erase(*entry_);
  }

  void fill(const File& file) { file.read_at(offset_, bytes_); }

  void publish(const std::string& path, const std::shared_ptr<const Range>& self) {
    const std::scoped_lock lock(owner_->mutex_);
    entry_ = owner_->entries_.emplace(path, Entry{offset_, std::ssize(bytes_), self});
  }

  void read_at(int64_t offset, std::span<std::byte> into) const {
    std::ranges::copy(bytes_.subspan(offset - offset_, into.size()), into.begin());
  }

 private:
  const std::shared_ptr<HeldRanges> owner_;
  const int64_t offset_;
  std::span<std::byte> bytes_;
  std::optional<std::multimap<std::string, Entry>::iterator> entry_;
};

class HeldRanges::Overlay final : public FileContents {
 public:
  Overlay(std::shared_ptr<const HeldRanges> ranges, File file) : ranges_(std::move(ranges)), file_(std::move(file)) {}

  int64_t size() const override { return file_.size(); }
  uint64_t version() const override { return file_.contents()->version(); }
  void read_at(int64_t offset, std::span<std::byte> into) const override {
    const std::shared_ptr<const Range> range = ranges_->find(file_.path().native(), offset, std::ssize(into));
    range ? range->read_at(offset, into) : file_.read_at(offset, into);
  }

 private:
  const std::shared_ptr<const HeldRanges> ranges_;
  const File file_;
};

File HeldRanges::over(File file) {
  if (!file.contents()) return file;
  std::filesystem::path path = file.path();
  return {std::make_shared<Overlay>(shared_from_this(), std::move(file)), std::move(path)};
}

std::shared_ptr<const void> HeldRanges::hold(const File& file, int64_t offset, int64_t bytes) {
  if (bytes <= 0) return nullptr;
  const auto range = std::make_shared<Range>(shared_from_this(), offset, bytes);
  range->fill(file);
  range->publish(file.path().native(), range);
  return range;
}

int64_t HeldRanges::bytes_to_hold(int64_t bytes) {
  constexpr int64_t kRecordBytes = 1 << 10;
  static const int64_t page = ::sysconf(_SC_PAGESIZE);
  return (bytes + page - 1) / page * page + kRecordBytes;
}

std::shared_ptr<const HeldRanges::Range> HeldRanges::find(const std::string& path, int64_t offset,
                                                          int64_t bytes) const {
  const std::scoped_lock lock(mutex_);
  for (auto [place, end] = entries_.equal_range(path); place != end; ++place) {
    const Entry& entry = place->second;
    if (offset < entry.offset || offset + bytes > entry.offset + entry.bytes) continue;
    if (std::shared_ptr<const Range> range = entry.range.lock()) return range;
  }
  return nullptr;
}

}  // namespace traind
