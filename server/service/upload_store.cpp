#include "server/service/upload_store.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "base/upload_uri.h"
#include "proto/uploads.h"
#include "server/log.h"
#include "server/store/recovery.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::hours kLifetime{24};
constexpr size_t kMaxPathBytes = 1024;
constexpr size_t kMaxPathPartBytes = 255;
constexpr int kMaxDepth = 16;
// What an upload leaves free for the checkpoints of running jobs.
constexpr int64_t kSpareBytes = 256 << 20;

class Sha256 {
 public:
  Sha256() {
    if (!context_ || EVP_DigestInit(context_.get(), EVP_sha256()) != 1) fail(ErrorCode::kInternal, "no SHA-256");
  }

  void add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  std::string finish() {
    std::array<unsigned char, 32> digest{};
    EVP_DigestFinal(context_.get(), digest.data(), nullptr);
    return fmt::format("{:02x}", fmt::join(digest, ""));
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

void check_path(const std::string& path) {
  if (path.size() > kMaxPathBytes)
    refuse("a file's path has {} bytes, and the limit is {}", path.size(), kMaxPathBytes);
  if (std::ranges::count(path, '/') > kMaxDepth) refuse("{:?} lies over {} folders deep", path, kMaxDepth);
  for (size_t start = 0, end = 0; start <= path.size(); start = end + 1) {
    end = std::min(path.find('/', start), path.size());
    const std::string_view part = std::string_view(path).substr(start, end - start);
    if (part.empty() || part == "." || part == ".." || part.find('\0') != std::string_view::npos) {
      refuse("{:?} is no plain path inside the folder, as \"x.npy\" and \"train/x.npy\" are", path);
    }
    if (part.size() > kMaxPathPartBytes) refuse("{:?} has a name of over {} bytes", path, kMaxPathPartBytes);
  }
}

// Writes a caller's files into a new folder. It makes only regular files and folders, so no path can lead outside.
class IncomingFolder {
 public:
  explicit IncomingFolder(const fs::path& root) : root_(root), folders_{root} {}

  void add(const v1::FilePart& part) {
    if (part.offset() == 0) {
      begin_file(part.path());
    } else if (!hash_ || part.path() != path_ || part.offset() != offset_) {
      refuse("the part of {:?} at byte {} does not follow on from the one before", part.path(), part.offset());
    }
    offset_ += std::ssize(part.data());
    bytes_ += std::ssize(part.data());
    if (bytes_ > kMaxDataBytes) {
      refuse("the data is larger than {}, which is the limit for an upload; put it under a data root instead",
             format_bytes(kMaxDataBytes));
    }
    file_.write(std::as_bytes(std::span(part.data())));
    hash_->add(part.data());
  }

  // The name depends on the files' paths and bytes, and not on their order.
  v1::Upload finish() {
    end_file();
    if (digests_.empty()) refuse("the upload has no files");
    for (const fs::path& folder : folders_) sync_folder(folder);
    Sha256 whole;
    for (const auto& [path, digest] : digests_) whole.add(fmt::format("{}{}{}", digest, path, '\0'));
    v1::Upload data;
    data.set_uri(fmt::format("{}{:.32}", kUploadScheme, whole.finish()));
    data.set_files(static_cast<int32_t>(digests_.size()));
    data.set_bytes(bytes_);
    return data;
  }

 private:
  void begin_file(const std::string& path) {
    end_file();
    check_path(path);
    if (std::ssize(digests_) == kMaxDataFiles) {
      refuse("an upload has at most {} files; put the data under a data root instead", kMaxDataFiles);
    }
    if (digests_.contains(path)) refuse("{:?} is sent twice", path);
    if (folders_.contains(root_ / path)) refuse("{:?} is both a file and a folder", path);
    for (fs::path parent = fs::path(path).parent_path(); !parent.empty(); parent = parent.parent_path()) {
      if (digests_.contains(parent)) refuse("{:?} is both a file and a folder", parent.string());
      folders_.insert(root_ / parent);
    }
    fs::create_directories((root_ / path).parent_path());
    file_ = File::open(root_ / path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    path_ = path;
    offset_ = 0;
    hash_.emplace();
  }

  void end_file() {
    if (!hash_) return;
    file_.sync();
    digests_[path_] = hash_->finish();
    hash_.reset();
  }

  fs::path root_;
  std::set<fs::path> folders_;
  std::map<std::string, std::string> digests_;
  int64_t bytes_ = 0;
  // The file that is being written, if `hash_` is set.
  std::optional<Sha256> hash_;
  File file_;
  std::string path_;
  int64_t offset_ = 0;
};

std::set<std::string> uploads_named_by(const v1::JobSpec& spec) {
  std::set<std::string> names;
  const auto add = [&](const v1::DataSpec& data) {
    names.emplace(upload_name(data.train()));
    names.emplace(upload_name(data.validation()));
    names.emplace(upload_name(data.root()));
    for (const std::string& list : data.validation_list()) names.emplace(upload_name(list));
  };
  add(spec.data());
  for (const v1::PhaseSpec& phase : spec.phases()) add(phase.data());
  names.erase("");
  return names;
}

// Returns false if there is no such folder.
bool touch(const fs::path& folder) {
  std::error_code absent;
  fs::last_write_time(folder, fs::file_time_type::clock::now(), absent);
  return !absent;
}

}  // namespace

v1::Upload UploadStore::add(const Source<v1::UploadDataRequest>& receive,
                                  const std::function<void()>& check_wanted) {
  remove_expired();
  const Workspace workspace(folder_);
  const fs::path draft = workspace.path() / "data";
  IncomingFolder incoming(draft);
  for (v1::UploadDataRequest request; receive(request); check_wanted()) {
    for (const v1::FilePart& part : request.files()) {
      if (folder_.available_bytes() - std::ssize(part.data()) < kSpareBytes) {
        fail(ErrorCode::kResourceExhausted, "the upload would leave under {} free in {}; delete jobs, or send less",
             format_bytes(kSpareBytes), folder_.root().string());
      }
      incoming.add(part);
    }
  }
  check_wanted();  // A stream also ends when its caller leaves.
  v1::Upload data = incoming.finish();

  const fs::path place = folder_.uploads() / upload_name(data.uri());
  const std::lock_guard lock(mutex_);
  if (touch(place)) return data;
  if (fs::create_directories(folder_.uploads())) sync_folder(folder_.root());
  fs::rename(draft, place);
  sync_folder(folder_.uploads());
  return data;
}

void UploadStore::renew(const v1::JobSpec& spec) {
  const std::lock_guard lock(mutex_);
  for (const std::string& name : uploads_named_by(spec)) touch(folder_.uploads() / name);
}

void UploadStore::remove_expired() {
  try {
    const std::lock_guard lock(mutex_);
    std::set<std::string> unused;
    for (const fs::path& upload : entries_of(folder_.uploads())) {
      if (fs::last_write_time(upload) < fs::file_time_type::clock::now() - kLifetime) unused.insert(upload.filename());
    }
    // Jobs that a rebuilt index would bring back may name any of them.
    if (unused.empty() || !unindexed_ids(folder_, store_).empty()) return;
    for (int64_t before = std::numeric_limits<int64_t>::max(); before > 0 && !unused.empty();) {
      const v1::ListJobsResponse page = store_.list({}, before, /*limit=*/1000, /*max_bytes=*/4 << 20);
      for (const v1::Job& job : page.jobs()) {
        for (const std::string& name : uploads_named_by(job.spec())) unused.erase(name);
      }
      before = parse_count(page.next_page_token()).value_or(0);
    }
    if (unused.empty()) return;
    // A removal that is cut short must not leave a part of an upload under its name.
    const Workspace bin(folder_);
    for (const std::string& name : unused) fs::rename(folder_.uploads() / name, bin.path() / name);
  } catch (const std::exception& error) {
    log_warning("cannot remove the expired uploads: {}", error.what());
  }
}

}  // namespace traind
