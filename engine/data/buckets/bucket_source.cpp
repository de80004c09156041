#include "engine/data/buckets/bucket_source.h"

#include "engine/data/buckets/bucket_tree.h"
#include "engine/data/buckets/buffered_contents.h"
#include "engine/data/held_ranges.h"
#include "engine/data/object_cache.h"
#include "engine/data/remote_scan.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// A scan's threads with their connections, the files' buffers, and the TLS library with its certificates.
constexpr int64_t kReserveBytes = kRemoteReaders * (384 << 10) + kMostBufferedBytes + (8 << 20);

class BucketSource final : public Source, public std::enable_shared_from_this<BucketSource> {
 public:
  BucketSource(std::vector<BucketUri> roots, const DataCache& cache)
      : tree_(std::move(roots)), cache_(std::make_shared<ObjectCache>(cache)) {}

  std::shared_ptr<const Source> share() const override { return shared_from_this(); }
  bool is_remote(const fs::path& /*path*/) const override { return true; }

  // In whole MiB, so that workers that have asked slightly different questions make one plan.
  int64_t bytes() const override {
    constexpr int64_t kGrain = 1 << 20;
    return tree_.bytes() == 0 ? 0 : kReserveBytes + ceil_div(tree_.bytes(), kGrain) * kGrain;
  }

  File open(const fs::path& path) const override { return open_buffered(path, false); }

  std::shared_ptr<const void> prefetch(const fs::path& path, int64_t offset, int64_t bytes) const override {
    const BucketUri uri = tree_.locate(path);
    return ranges_->hold(File(contents_of(uri, false), uri.text()), offset, bytes);
  }

  // A key may be an object's and a prefix of others too. Then it is a file, unless it is empty.
  bool is_folder(const fs::path& path) const override {
    const BucketUri uri = tree_.locate(path);
    std::optional<ObjectInfo> object;
    try {
      object = tree_.find_object(uri);
    } catch (const Error& error) {
      // S3 denies a key that is not there if the listing is allowed only for some prefixes.
      if (error.code() != ErrorCode::kPermissionDenied || !tree_.has_folder(uri)) throw;
    }
    if (object && object->bytes > 0) return false;
    if (tree_.has_folder(uri)) return true;
    if (!object) fail_absent(uri);
    return false;
  }

  std::unique_ptr<Folder> open_folder(const fs::path& path) const override {
    return std::make_unique<Headers>(*this, path);
  }

  void visit(const fs::path& folder, const std::function<void(Entry)>& take) const override {
    const BucketUri uri = tree_.locate(folder);
    tree_.note_visit(uri);
    const FolderListing& listing = tree_.listing(uri);
    if (listing.exists() || uri.key.empty()) return listing.visit(take);
    if (tree_.find_object(uri)) refuse("{} is a file, where a folder is needed", uri.text());
    fail_absent(uri);
  }

  // A store that is away has thrown by now, so this is about a set that was moved or deleted as a whole.
  Absence why_absent(const fs::path& /*file*/, const fs::path& set) const override {
    const BucketUri uri = BucketUri::parse(set.native());
    return !tree_.is_inside(uri) || tree_.has_folder(uri) ? Absence::kDeleted : Absence::kOutOfReach;
  }

 private:
  // A scan reads headers through this.
  class Headers final : public Folder {
   public:
    Headers(const BucketSource& source, fs::path path) : source_(source), path_(std::move(path)) {}

    std::optional<File> open(const char* name) const override {
      try {
        return source_.open_buffered(path_ / name, true);
      } catch (const Error&) {
        return std::nullopt;
      }
    }

   private:
    const BucketSource& source_;
    fs::path path_;
  };

  [[noreturn]] static void fail_absent(const BucketUri& uri) {
    fail(ErrorCode::kNotFound, "there is no object or folder {}", uri.text());
  }

  // A header is not kept on disk, so that the object is later fetched whole and its checksum covers that.
  std::shared_ptr<const FileContents> contents_of(const BucketUri& uri, bool is_for_header) const {
    std::optional<ObjectInfo> object = tree_.find_object(uri);
    if (!object && tree_.has_folder(uri)) refuse("{} is a folder, where a file is needed", uri.text());
    if (!object) fail_absent(uri);
    if (object->is_gzip_encoded && !uri.key.ends_with("gz")) {
      refuse("{} is stored with Content-Encoding: gzip, so it cannot be read in ranges; upload it as it is",
             uri.text());
    }
    ObjectStore& store = tree_.store_of(uri);
    const std::string identity = store.identity(uri, *object);
    const std::shared_ptr<const FileContents> remote = store.open(uri, std::move(*object));
    const std::shared_ptr<const FileContents> kept = cache_->over(identity, remote);  // This holds any copy.
    return is_for_header && remote->size() > kLeastFetchBytes ? no_cache_->over(identity, remote) : kept;
  }

  File open_buffered(const fs::path& path, bool is_for_header) const {
    const BucketUri uri = tree_.locate(path);
    return ranges_->over(File(buffered(contents_of(uri, is_for_header)), uri.text()));
  }

  mutable BucketTree tree_;
  const std::shared_ptr<ObjectCache> cache_;
  // It only counts what is fetched.
  const std::shared_ptr<ObjectCache> no_cache_ = std::make_shared<ObjectCache>(DataCache());
  const std::shared_ptr<HeldRanges> ranges_ = std::make_shared<HeldRanges>();
};

}  // namespace

std::shared_ptr<const Source> open_buckets(const std::vector<fs::path>& roots, const DataCache& cache) {
  std::vector<BucketUri> uris;
  for (const fs::path& root : roots) {
    if (is_bucket_uri(root.native())) uris.push_back(BucketUri::parse_plain(root.native()));
  }
  return uris.empty() ? nullptr : std::make_shared<BucketSource>(std::move(uris), cache);
}

void reach_store(const std::string& path) {
  const BucketUri uri = BucketUri::parse(path);
  const auto store = std::make_shared<ObjectStore>(uri, RetrySeconds(0));
  try {
    const std::optional<ObjectInfo> object = uri.key.empty() ? std::nullopt : store->describe(uri);
    if (!object) {
      store->list(uri, uri.key.empty() ? "" : uri.key + '/', 1, [](const ListingPage&) { return false; });
    } else if (std::byte first{}; object->bytes > 0) {
      store->open(uri, *object)->read_at(0, {&first, 1});
    }
  } catch (const Error&) {
    throw_if_store_away();  // The job is to meet any other error itself.
  }
}

}  // namespace traind
