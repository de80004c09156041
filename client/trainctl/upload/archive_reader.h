#pragma once

#include <clocale>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"

struct archive;
struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's.

namespace traind::trainctl {

// Reads a zip or a tar archive from its start, and writes nothing. It refuses paths that lead outside, links, devices,
// encryption, damage, and an expansion that only a hostile archive has.
class ArchiveReader {
 public:
  struct Member {
    // Relative, in NFC, with "/" between its names and without "." among them. Empty for the archive's own folder.
    std::string path;
    bool is_folder = false;
    int64_t bytes = 0;
  };

  explicit ArchiveReader(const File& file);
  ArchiveReader(const ArchiveReader&) = delete;
  ~ArchiveReader();

  // A zip's members can be listed without unpacking them.
  bool is_zip() const { return is_zip_; }
  // Passes over what is left of the present member. Nothing after the last.
  std::optional<Member> next();
  // The present member's next bytes, and none at its end. They are valid until the next call.
  std::string_view read();
  // How far the file has been read.
  int64_t position() const;

 private:
  using Handle = std::unique_ptr<archive, int (*)(archive*)>;

  void open_tar();
  // Fills `tar_block_` with the next bytes of the tar, without its compression. Returns how many.
  int64_t decompress();
  void check_end_of_tar();
  void check_expansion(int64_t bytes) const;
  [[noreturn]] void refuse_damage(archive* reader) const;

  File file_;
  int64_t most_bytes_;
  bool is_zip_ = false;
  // libarchive gives names in the encoding of the thread's locale.
  std::unique_ptr<std::remove_pointer_t<locale_t>, void (*)(locale_t)> utf8_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> gzip_;
  Handle decompressor_;
  Handle members_;
  // What decompress() threw while libarchive was calling it.
  std::exception_ptr failure_;
  std::string tar_block_;
  std::string block_;
  int64_t tar_bytes_ = 0;
  // After the tar's last byte that is not zero.
  int64_t end_of_contents_ = 0;
  int64_t declared_bytes_ = 0;
  int64_t unread_bytes_ = 0;
};

}  // namespace traind::trainctl
