#include "engine/data/buckets/buffered_contents.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

namespace traind {
namespace {

constexpr int64_t kLongRead = 256 << 10;
constexpr int64_t kMostWindowBytes = 4 << 20;
constexpr int64_t kGrowth = 8;

std::atomic<int64_t> buffered_bytes = 0;

// Bytes that were fetched, and their share of the memory.
class Window {
 public:
  // It is as long as `wanted` if there is memory for that.
  Window(int64_t start, int64_t least, int64_t wanted) : start_(start) {
    extra_ = std::max<int64_t>(wanted - std::max(least, kLeastFetchBytes), 0);
    while (extra_ > 0 && buffered_bytes.fetch_add(extra_) + extra_ > kMostBufferedBytes) {
      buffered_bytes -= extra_;
      extra_ /= 2;
    }
    bytes_.resize(std::min(wanted, std::max(least, kLeastFetchBytes) + extra_));
  }
  Window(const Window&) = delete;
  ~Window() { buffered_bytes -= extra_; }

  int64_t start() const { return start_; }
  int64_t size() const { return std::ssize(bytes_); }
  int64_t end() const { return start_ + size(); }
  void fill(const FileContents& remote) { remote.read_at(start_, bytes_); }

  // Copies what it has of the first bytes, and moves past them.
  void give(int64_t& offset, std::span<std::byte>& into) const {
    if (offset < start_ || offset >= end()) return;
    const int64_t count = std::min(std::ssize(into), end() - offset);
    std::copy_n(bytes_.begin() + (offset - start_), count, into.begin());
    offset += count;
    into = into.subspan(count);
  }

 private:
  int64_t start_;
  int64_t extra_ = 0;
  std::vector<std::byte> bytes_;
};

class Buffered final : public FileContents {
 public:
  explicit Buffered(std::shared_ptr<const FileContents> remote) : remote_(std::move(remote)) {}

  int64_t size() const override { return remote_->size(); }
  uint64_t version() const override { return remote_->version(); }

  void read_at(int64_t offset, std::span<std::byte> into) const override {
    int64_t wanted = kLeastFetchBytes;
    if (const std::shared_ptr<const Window> last = window()) {
      last->give(offset, into);
      if (offset == last->end()) wanted = std::min(kGrowth * last->size(), kMostWindowBytes);
    }
    if (into.empty()) return;
    if (std::ssize(into) >= kLongRead) return remote_->read_at(offset, into);
    set_window(nullptr);
    const auto next = std::make_shared<Window>(offset, std::ssize(into),
                                               std::min(std::max(wanted, std::ssize(into)), size() - offset));
    next->fill(*remote_);
    next->give(offset, into);
    set_window(next);
  }

 private:
  std::shared_ptr<const Window> window() const {
    const std::scoped_lock lock(mutex_);
    return window_;
  }

  void set_window(std::shared_ptr<const Window> window) const {
    const std::scoped_lock lock(mutex_);
    window_ = std::move(window);
  }

  const std::shared_ptr<const FileContents> remote_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Window> window_;
};

}  // namespace

std::shared_ptr<const FileContents> buffered(std::shared_ptr<const FileContents> remote) {
  return std::make_shared<Buffered>(std::move(remote));
}

}  // namespace traind
