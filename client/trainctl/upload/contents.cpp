#include "client/trainctl/upload/contents.h"

#include <fcntl.h>

#include <algorithm>

#include "base/error.h"
#include "base/file.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPieceBytes = 256 << 10;

class LocalContents final : public Contents {
 public:
  LocalContents(fs::path root, std::string prefix, std::vector<ListedFile> files, const Meter& meter)
      : root_(std::move(root)), prefix_(std::move(prefix)) {
    files_ = std::move(files);
    int64_t total = 0;
    for (const ListedFile& file : files_) {
      if (!file.is_folder()) check_upload_path(file.path);
      total += file.bytes;
    }
    int64_t done = 0;
    for (ListedFile& file : files_) {
      Sha256 hash;
      if (!file.is_folder()) {
        read_file(file, 0, [&](const ListedFile&, int64_t, std::string_view piece) {
          hash.add(piece);
          meter(done += std::ssize(piece), total);
        });
      }
      file.sha256 = hash.finish();
    }
    settle_listing(files_);
  }

  void read(Wanted wanted, const Take& take) const override {
    for (const ListedFile& file : files_) {
      if (const auto missing = wanted.extract(file.sha256)) read_file(file, missing.mapped(), take);
    }
  }

  std::string place_of(const ListedFile& file) const override { return root_ / file.path.substr(prefix_.size()); }

 private:
  // The daemon finds any other change, by the hash.
  void read_file(const ListedFile& listed, int64_t offset, const Take& take) const {
    const File file = File::open(place_of(listed), O_RDONLY | O_NONBLOCK);
    std::string piece;
    do {
      if (file.size() != listed.bytes) refuse_changed(place_of(listed));
      piece.resize(std::min(kPieceBytes, listed.bytes - offset));
      file.read_at(offset, std::as_writable_bytes(std::span(piece)));
      take(listed, offset, piece);
      offset += std::ssize(piece);
    } while (offset < listed.bytes);
  }

  fs::path root_;
  std::string prefix_;
};

}  // namespace

void settle_listing(std::vector<ListedFile>& files) {
  std::ranges::sort(files, {}, &ListedFile::path);
  Listing listing;
  size_t kept = 0;
  for (size_t index = 0; index < files.size(); ++index) {
    const ListedFile& file = files[index];
    if (file.is_folder() && index + 1 < files.size() && files[index + 1].path.starts_with(file.path)) continue;
    listing.add(file);
    std::swap(files[kept++], files[index]);
  }
  files.resize(kept);
  listing.finish();
}

void refuse_changed(const std::string& place) {
  fail(ErrorCode::kFailedPrecondition, "{} changed while it was being sent; try again, which goes on from here", place);
}

std::unique_ptr<Contents> local_contents(fs::path root, std::string prefix, std::vector<ListedFile> files,
                                         const Meter& meter) {
  return std::make_unique<LocalContents>(std::move(root), std::move(prefix), std::move(files), meter);
}

}  // namespace traind::trainctl
