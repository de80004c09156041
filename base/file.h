#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace traind {

// The bytes of a file that has no descriptor, such as an object in a bucket or a member of a shard. Thread-safe.
class FileContents {
 public:
  virtual ~FileContents() = default;

  virtual int64_t size() const = 0;
  // Another value whenever the bytes are others.
  virtual uint64_t version() const = 0;
  // Fills all of `into`, which lies within the size, or throws.
  virtual void read_at(int64_t offset, std::span<std::byte> into) const = 0;
};

// Owns a file descriptor, or reads from FileContents. Every failure throws an Error that names the path and the reason.
class File {
 public:
  File() = default;
  // Takes over `descriptor`; `path` names it in messages.
  File(int descriptor, std::filesystem::path path) : descriptor_(descriptor), path_(std::move(path)) {}
  // It can only be read, and its descriptor is -1.
  File(std::shared_ptr<const FileContents> contents, std::filesystem::path path)
      : contents_(std::move(contents)), path_(std::move(path)) {}
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  // `flags` and `mode` are open(2)'s. The descriptor is not inherited by child processes.
  static File open(const std::filesystem::path& path, int flags, mode_t mode = 0644);

  // Another handle on the same open file.
  File share() const;

  int descriptor() const { return descriptor_; }
  // Null if it has a descriptor.
  const std::shared_ptr<const FileContents>& contents() const { return contents_; }
  const std::filesystem::path& path() const { return path_; }
  int64_t size() const;

  // Thread-safe. Fills all of `into`, or throws.
  void read_at(int64_t offset, std::span<std::byte> into) const;
  std::string read_all() const;
  void write(std::span<const std::byte> bytes);
  void write_at(int64_t offset, std::span<const std::byte> bytes);
  void sync();

 private:
  int descriptor_ = -1;
  std::shared_ptr<const FileContents> contents_;
  std::filesystem::path path_;
};

// Makes the creation, renaming or removal of the folder's entries durable.
void sync_folder(const std::filesystem::path& folder);

}  // namespace traind
