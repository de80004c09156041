#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>

namespace traind {

// Owns a file descriptor. Every failure throws an Error that names the path and the system's reason.
class File {
 public:
  File() = default;
  // Takes over `descriptor`; `path` names it in messages.
  File(int descriptor, std::filesystem::path path) : descriptor_(descriptor), path_(std::move(path)) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}
  File& operator=(File&& other) noexcept;
  ~File();

  // `flags` and `mode` are open(2)'s. The descriptor is not inherited by child processes.
  static File open(const std::filesystem::path& path, int flags, mode_t mode = 0644);

  int descriptor() const { return descriptor_; }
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
  std::filesystem::path path_;
};

// Makes the creation, renaming or removal of the folder's entries durable.
void sync_folder(const std::filesystem::path& folder);

}  // namespace traind
