#include "server/store/job_log.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/error.h"
#include "server/log.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// A log that has just been cut has kCutBytes: its first kStartBytes, the notice, and as much of its end as fits.
constexpr int64_t kCutBytes = JobLog::kMaxBytes / 2;
constexpr int64_t kStartBytes = kCutBytes / 2;
constexpr std::string_view kNotice = "\ntraind: the log reached its limit, and its middle was dropped here\n";
constexpr int64_t kBlockBytes = 1 << 20;

std::string read_block(const File& file, int64_t offset, int64_t end) {
  std::string block(std::clamp<int64_t>(end - offset, 0, kBlockBytes), '\0');
  file.read_at(offset, std::as_writable_bytes(std::span(block)));
  return block;
}

void write_text(File& file, std::string_view text) { file.write(std::as_bytes(std::span(text))); }

void copy_range(const File& from, int64_t offset, int64_t end, File& to) {
  for (; offset < end; offset += kBlockBytes) write_text(to, read_block(from, offset, end));
}

std::optional<File> open_if_present(const fs::path& path) {
  return fs::exists(path) ? std::optional(File::open(path, O_RDONLY)) : std::nullopt;
}

bool is_replaced(const File& file) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.descriptor(), &opened) == 0 && ::stat(file.path().c_str(), &named) == 0 &&
         opened.st_ino != named.st_ino;
}

// Where the text that follows `old` is in `cut`: after their common end or, if it was cut again since, at the notice.
int64_t continuation(const File& old, const File& cut) {
  if (old.size() < kCutBytes || cut.size() < kCutBytes) return 0;
  const bool ends_alike =
      read_block(old, old.size() - kBlockBytes, old.size()) == read_block(cut, kCutBytes - kBlockBytes, kCutBytes);
  return ends_alike ? kCutBytes : kStartBytes;
}

}  // namespace

JobLog::JobLog(const fs::path& path) : path_(path), file_(File::open(path, O_RDWR | O_CREAT | O_APPEND)) {}

void JobLog::append(std::string_view text) {
  const std::lock_guard lock(mutex_);
  try {
    if (file_.size() + std::ssize(text) > kMaxBytes) cut_middle();
    write_text(file_, text);
    is_failing_ = false;
  } catch (const std::exception& error) {
    if (!std::exchange(is_failing_, true)) log_warning("{}; lines of the job's log are dropped", error.what());
  }
}

void JobLog::cut_middle() {
  const fs::path draft = path_.string() + ".new";
  try {
    File cut = File::open(draft, O_RDWR | O_CREAT | O_TRUNC | O_APPEND);
    copy_range(file_, 0, kStartBytes, cut);
    write_text(cut, kNotice);
    copy_range(file_, file_.size() - (kCutBytes - cut.size()), file_.size(), cut);
    cut.sync();
    fs::rename(draft, path_);
    file_ = std::move(cut);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw;
  }
}

LogReader::LogReader(fs::path path, int64_t offset)
    : path_(std::move(path)),
      file_(open_if_present(path_)),
      offset_(offset < 0 ? std::max<int64_t>((file_ ? file_->size() : 0) + offset, 0) : offset) {}

std::string LogReader::read() {
  if (!file_) file_ = open_if_present(path_);
  while (file_) {
    const bool is_complete = is_replaced(*file_);  // Asked first, so that its last bytes are not missed.
    std::string block = read_block(*file_, offset_, file_->size());
    offset_ += std::ssize(block);
    if (!block.empty() || !is_complete) return block;
    std::optional<File> cut = open_if_present(path_);
    if (!cut) break;
    offset_ = continuation(*file_, *cut);
    file_ = std::move(cut);
  }
  return {};
}

}  // namespace traind
