#include "client/trainctl/upload/archive_reader.h"

#include <archive.h>
#include <archive_entry.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "base/upload_listing.h"
#include "base/utf8.h"
#include "client/trainctl/coco_listing.h"
#include "client/trainctl/upload/names.h"

namespace traind::trainctl {
namespace {

constexpr size_t kBlockBytes = 256 << 10;
constexpr int64_t kTarRecordBytes = 512;
// Deflate itself stops at 1,032, so a bomb's ratio can be well under a thousand. Data sets rarely reach 20.
constexpr int64_t kMostExpansion = 200;
constexpr int64_t kHarmlessBytes = 1 << 20;

std::string inside_path(std::string written) {
  std::ranges::replace(written, '\\', '/');
  const bool has_drive = written.size() > 2 && written[1] == ':' && written[2] == '/';
  if (written.starts_with('/') || has_drive) refuse("its member {:?} has an absolute path", written.substr(0, 200));
  std::string path;
  for (size_t start = 0, end = 0; start < written.size(); start = end + 1) {
    end = std::min(written.find('/', start), written.size());
    const std::string_view name = std::string_view(written).substr(start, end - start);
    if (name == "..") refuse("its member {:?} has \"..\" in its path", written.substr(0, 200));
    if (!name.empty() && name != ".") path.append(path.empty() ? "" : "/").append(name);
  }
  if (!path.empty()) check_upload_path(path);
  return composed(path);
}

}  // namespace

ArchiveReader::ArchiveReader(const File& file)
    : file_(file.share()),
      most_bytes_(std::max(kMostExpansion * file.size(), kHarmlessBytes)),
      utf8_(newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr), freelocale),
      gzip_(nullptr, gzclose),
      decompressor_(nullptr, archive_read_free),
      members_(archive_read_new(), archive_read_free),
      block_(kBlockBytes, '\0') {
  std::string start(std::min<int64_t>(file_.size(), 4), '\0');
  file_.read_at(0, std::as_writable_bytes(std::span(start)));
  ::lseek(file_.descriptor(), 0, SEEK_SET);
  is_zip_ = start == "PK\3\4" || start == "PK\5\6";
  if (is_zip_) {
    // Only the directory at a zip's end tells that no member is missing.
    archive_read_support_format_zip_seekable(members_.get());
    if (archive_read_open_fd(members_.get(), file_.descriptor(), kBlockBytes) != ARCHIVE_OK) {
      refuse_damage(members_.get());
    }
    return;
  }
  if (start.starts_with("\x1f\x8b")) {
    // libarchive does not verify gzip's checksum.
    gzip_.reset(gzdopen(::dup(file_.descriptor()), "rb"));
    gzbuffer(gzip_.get(), kBlockBytes);
  } else {
    decompressor_.reset(archive_read_new());
    archive_read_support_filter_bzip2(decompressor_.get());
    archive_read_support_filter_xz(decompressor_.get());
    archive_read_support_filter_zstd(decompressor_.get());
    archive_read_support_format_raw(decompressor_.get());
    archive_entry* whole = nullptr;
    if (archive_read_open_fd(decompressor_.get(), file_.descriptor(), kBlockBytes) != ARCHIVE_OK ||
        archive_read_next_header(decompressor_.get(), &whole) != ARCHIVE_OK) {
      refuse_damage(decompressor_.get());
    }
  }
  open_tar();
}

ArchiveReader::~ArchiveReader() = default;

void ArchiveReader::open_tar() {
  tar_block_.resize(kBlockBytes);
  archive_read_support_format_tar(members_.get());
  const auto supply = [](archive*, void* context, const void** bytes) -> la_ssize_t {
    auto& self = *static_cast<ArchiveReader*>(context);
    *bytes = self.tar_block_.data();
    try {
      return self.decompress();
    } catch (const std::exception&) {
      self.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  };
  if (archive_read_open(members_.get(), this, nullptr, supply, nullptr) != ARCHIVE_OK) refuse_damage(members_.get());
}

int64_t ArchiveReader::decompress() {
  int64_t count = 0;
  if (gzip_) {
    count = gzread(gzip_.get(), tar_block_.data(), kBlockBytes);
    int status = Z_OK;
    gzerror(gzip_.get(), &status);
    if (status != Z_OK) refuse("it is damaged or truncated; download it again");
  } else {
    count = archive_read_data(decompressor_.get(), tar_block_.data(), kBlockBytes);
    if (count < 0) refuse_damage(decompressor_.get());
  }
  const size_t last = std::string_view(tar_block_).substr(0, count).find_last_not_of('\0');
  if (last != std::string_view::npos) end_of_contents_ = tar_bytes_ + static_cast<int64_t>(last) + 1;
  check_expansion(tar_bytes_ += count);
  return count;
}

std::optional<ArchiveReader::Member> ArchiveReader::next() {
  archive_entry* entry = nullptr;
  locale_t outer = uselocale(utf8_.get());
  const int status = archive_read_next_header(members_.get(), &entry);
  const bool has_entry = status == ARCHIVE_OK || status == ARCHIVE_WARN;
  const char* name = has_entry ? archive_entry_pathname(entry) : nullptr;
  uselocale(outer);
  if (status == ARCHIVE_EOF) {
    if (!is_zip_) check_end_of_tar();
    return std::nullopt;
  }
  if (name == nullptr) refuse_damage(members_.get());

  // A zip's names are in IBM's code page unless it says otherwise, but macOS and Linux write UTF-8 without saying so.
  std::string written = name;
  if (is_zip_ && valid_utf8(written) != written) written = decoded(written, "CP437");
  Member member{.path = inside_path(written), .bytes = archive_entry_size(entry)};
  const mode_t type = archive_entry_filetype(entry);
  if (type == AE_IFLNK || archive_entry_hardlink(entry) != nullptr) refuse("its member {:?} is a link", member.path);
  if (type != AE_IFREG && type != AE_IFDIR) refuse("its member {:?} is a device or a FIFO", member.path);
  if (archive_entry_is_encrypted(entry) != 0) refuse("its member {:?} is encrypted; unpack it yourself", member.path);
  member.is_folder = type == AE_IFDIR || written.ends_with('/') || written.ends_with('\\');
  if (member.bytes < 0 || (member.path.empty() && !member.is_folder)) refuse("it is damaged; download it again");
  check_expansion(declared_bytes_ += std::min(member.bytes, most_bytes_ + 1));
  unread_bytes_ = member.bytes;
  return member;
}

std::string_view ArchiveReader::read() {
  const int64_t count = archive_read_data(members_.get(), block_.data(), block_.size());
  if (count < 0) refuse_damage(members_.get());
  unread_bytes_ -= count;
  if (unread_bytes_ < 0 || (count == 0 && unread_bytes_ > 0)) {
    refuse("it is damaged: a member's size is not the one that it states");
  }
  return std::string_view(block_).substr(0, count);
}

int64_t ArchiveReader::position() const { return ::lseek(file_.descriptor(), 0, SEEK_CUR); }

// A tar that is cut between two members reads as a whole one, but for the zeros that must follow its last.
void ArchiveReader::check_end_of_tar() {
  const int64_t end = archive_read_header_position(members_.get());
  while (decompress() > 0) {
  }
  if (tar_bytes_ < end + kTarRecordBytes || end_of_contents_ > end) {
    refuse("it is damaged or truncated: it does not end as a tar does; download it again");
  }
}

void ArchiveReader::check_expansion(int64_t bytes) const {
  if (bytes <= most_bytes_) return;
  refuse("it expands to over {} times its {}; if you trust it, unpack it yourself and send the folder", kMostExpansion,
         format_bytes(file_.size()));
}

void ArchiveReader::refuse_damage(archive* reader) const {
  if (failure_) std::rethrow_exception(failure_);
  const char* reason = archive_error_string(reader);
  refuse("it is damaged or truncated, or is no zip or tar archive{}",
         reason == nullptr ? "" : fmt::format(" ({})", trimmed(reason)));
}

}  // namespace traind::trainctl
