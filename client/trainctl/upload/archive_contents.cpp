#include "client/trainctl/upload/archive_contents.h"

#include <algorithm>

#include "base/error.h"
#include "client/trainctl/upload/archive_reader.h"
#include "client/trainctl/upload/names.h"

namespace traind::trainctl {
namespace {

using Member = ArchiveReader::Member;

constexpr size_t kShardFilesTried = 64;

// As the listing has it. Of a hidden member only the folder above it is left, which may be the archive's own.
std::string listed_path(const Member& member) {
  const std::string& path = member.path;
  for (size_t start = 0, end = 0; start < path.size(); start = end + 1) {
    end = std::min(path.find('/', start), path.size());
    if (is_hidden(std::string_view(path).substr(start, end - start))) return path.substr(0, start);
  }
  return member.is_folder && !path.empty() ? path + '/' : path;
}

class ArchiveContents final : public Contents {
 public:
  ArchiveContents(File file, const Meter& meter) : file_(std::move(file)) {
    if (ArchiveReader reader(file_); reader.is_zip()) {
      for (int64_t members = 1; reader.next(); ++members) check_upload_size(members / 2, 0);
    }
    hash_members(meter);
    top_ = files_.empty() ? "" : files_.front().path.substr(0, files_.front().path.find('/') + 1);
    if (!std::ranges::all_of(files_, [&](const ListedFile& one) { return one.path.starts_with(top_); })) top_.clear();
    std::erase_if(files_, [&](const ListedFile& one) { return one.path == top_; });
    for (ListedFile& one : files_) one.path.erase(0, top_.size());
    settle_listing(files_);
  }

  void read(Wanted wanted, const Take& take) const override {
    ArchiveReader reader(file_);
    for (std::optional<Member> member; !wanted.empty() && (member = reader.next());) {
      if (member->bytes == 0 || listed_path(*member) != member->path) continue;
      const std::string path = member->path.substr(std::min(top_.size(), member->path.size()));
      const auto file = std::ranges::lower_bound(files_, path, {}, &ListedFile::path);
      if (file == files_.end() || file->path != path || file->bytes != member->bytes) refuse_changed(file_.path());
      const auto missing = wanted.extract(file->sha256);
      if (!missing) continue;
      int64_t end = 0;
      for (std::string_view piece; !(piece = reader.read()).empty();) {
        const int64_t start = std::exchange(end, end + std::ssize(piece));
        const int64_t offset = std::max(start, missing.mapped());
        if (offset <= end) take(*file, offset, piece.substr(offset - start));
      }
    }
  }

  std::string place_of(const ListedFile& /*file*/) const override { return file_.path(); }

  std::string dropped_folder() const override {
    const bool is_repeated =
        std::ranges::any_of(files_, [&](const ListedFile& one) { return one.path.starts_with(top_); });
    return is_repeated ? "" : top_.substr(0, top_.size() - 1);
  }

 private:
  void hash_members(const Meter& meter) {
    ArchiveReader reader(file_);
    const int64_t total = file_.size();
    int64_t members = 0;
    int64_t bytes = 0;
    while (const std::optional<Member> member = reader.next()) {
      check_upload_size(++members / 2, bytes += member->bytes);  // macOS adds a hidden member for each file.
      ListedFile file{.path = listed_path(*member)};
      if (file.path.empty()) continue;
      Sha256 hash;
      for (std::string_view piece; !file.is_folder() && !(piece = reader.read()).empty();) {
        hash.add(piece);
        file.bytes += std::ssize(piece);
        meter(reader.position(), total);
      }
      file.sha256 = hash.finish();
      files_.push_back(std::move(file));
    }
  }

  File file_;
  // Empty, or a name and a slash.
  std::string top_;
};

}  // namespace

std::unique_ptr<Contents> archive_contents(File file, const Meter& meter) {
  return std::make_unique<ArchiveContents>(std::move(file), meter);
}

bool is_shard(const File& file) {
  ArchiveReader reader(file);
  std::vector<std::string> paths;
  for (std::optional<Member> member; !reader.is_zip() && paths.size() < kShardFilesTried && (member = reader.next());) {
    if (!member->is_folder && listed_path(*member) == member->path) paths.push_back(member->path);
  }
  // A sample's files are adjacent, and their names are the same up to the first dot.
  const auto key = [&](size_t index) {
    return paths[index].substr(0, paths[index].find('.', paths[index].rfind('/') + 1));
  };
  size_t labels = 0;
  for (size_t index = 0; index < paths.size(); ++index) {
    const bool is_label = paths[index] == key(index) + ".cls" || paths[index] == key(index) + ".json";
    const bool has_partner =
        (index > 0 && key(index - 1) == key(index)) || (index + 1 < paths.size() && key(index + 1) == key(index));
    labels += is_label && has_partner ? 1 : 0;
  }
  return labels > 0 && 8 * labels >= paths.size();
}

}  // namespace traind::trainctl
