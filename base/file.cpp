#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace traind {
namespace {

ErrorCode code_of(int error) {
  switch (error) {
    case ENOENT:
    case ENOTDIR: return ErrorCode::kNotFound;
    case EACCES:
    case EPERM: return ErrorCode::kPermissionDenied;
    case ENOSPC:
    case EDQUOT: return ErrorCode::kResourceExhausted;
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG: return ErrorCode::kInvalidArgument;
    default: return ErrorCode::kInternal;
  }
}

// Repeats a system call that a signal interrupted, and throws if it fails.
template <typename Call>
auto checked(const char* verb, const std::filesystem::path& path, Call call) {
  while (true) {
    const auto result = call();
    const int error = errno;
    if (result >= 0) return result;
    if (error != EINTR) {
      fail(code_of(error), "cannot {} {}: {}", verb, path.string(), std::generic_category().message(error));
    }
  }
}

}  // namespace

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  contents_.swap(other.contents_);
  path_.swap(other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const std::filesystem::path& path, int flags, mode_t mode) {
  return {checked("open", path, [&] { return ::open(path.c_str(), flags | O_CLOEXEC, mode); }), path};
}

File File::share() const {
  if (contents_) return {contents_, path_};
  return {checked("open", path_, [&] { return ::fcntl(descriptor_, F_DUPFD_CLOEXEC, 0); }), path_};
}

int64_t File::size() const {
  if (contents_) return contents_->size();
  struct stat status{};
  checked("inspect", path_, [&] { return ::fstat(descriptor_, &status); });
  return status.st_size;
}

void File::read_at(int64_t offset, std::span<std::byte> into) const {
  if (contents_ && !into.empty()) {
    const int64_t bytes = contents_->size();
    if (offset < 0 || std::ssize(into) > bytes - offset) {
      fail(ErrorCode::kDataLoss, "{} ends early, at byte {}", path_.string(), bytes);
    }
    return contents_->read_at(offset, into);
  }
  while (!into.empty()) {
    const ssize_t count =
        checked("read", path_, [&] { return ::pread(descriptor_, into.data(), into.size(), offset); });
    if (count == 0) fail(ErrorCode::kDataLoss, "{} ends early, at byte {}", path_.string(), offset);
    offset += count;
    into = into.subspan(count);
  }
}

std::string File::read_all() const {
  std::string contents(size(), '\0');
  read_at(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    bytes = bytes.subspan(checked("write", path_, [&] { return ::write(descriptor_, bytes.data(), bytes.size()); }));
  }
}

void File::write_at(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        checked("write", path_, [&] { return ::pwrite(descriptor_, bytes.data(), bytes.size(), offset); });
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void File::sync() {
  checked("sync", path_, [&] { return ::fsync(descriptor_); });
}

void sync_folder(const std::filesystem::path& folder) { File::open(folder, O_RDONLY | O_DIRECTORY).sync(); }

}  // namespace traind
