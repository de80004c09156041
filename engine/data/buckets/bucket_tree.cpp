#include "engine/data/buckets/bucket_tree.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/data/parallel.h"

namespace traind {
namespace {

constexpr int kPageEntries = 1000;
// After so many requests for single objects of a folder, it is listed.
constexpr int kLookupsBeforeListing = 4;
constexpr int kVisitsBeforeListingAll = 8;
constexpr int kListingsAtOnce = 16;
constexpr int64_t kBytesPerLookup = 512;
constexpr int64_t kBytesPerFolder = 512 + kLookupsBeforeListing * kBytesPerLookup;

std::string prefix_of(const BucketUri& folder) { return folder.key.empty() ? "" : folder.key + '/'; }

}  // namespace

struct BucketTree::Folder {
  // Held while it is listed, so that other threads wait for that.
  std::mutex listing_mutex;
  std::unique_ptr<const FolderListing> owned;
  std::atomic<const FolderListing*> listing = nullptr;
  // The keys may allow reading objects, and not listing them.
  std::atomic<bool> is_unlistable = false;
  std::atomic<int> lookups = 0;
  std::atomic<int> inner_visits = 0;

  std::mutex mutex;
  // Those that were asked for one by one, by name.
  std::map<std::string, std::optional<ObjectInfo>, std::less<>> objects;
  std::optional<bool> exists;
};

BucketTree::BucketTree(std::vector<BucketUri> roots) : roots_(std::move(roots)) {}
BucketTree::~BucketTree() = default;

bool BucketTree::is_inside(const BucketUri& uri) const {
  return std::ranges::any_of(roots_, [&](const BucketUri& root) { return root.holds(uri); });
}

BucketUri BucketTree::locate(const std::string& path) const {
  BucketUri uri = BucketUri::parse(path);
  if (is_inside(uri)) return uri;
  std::vector<std::string> roots;
  std::ranges::transform(roots_, std::back_inserter(roots), &BucketUri::text);
  fail(ErrorCode::kPermissionDenied,
       "{} lies outside the data roots ({}); start traind with a --data-root that holds it", uri.text(),
       fmt::join(roots, ", "));
}

ObjectStore& BucketTree::store_of(const BucketUri& uri) {
  const std::scoped_lock lock(stores_mutex_);
  std::shared_ptr<ObjectStore>& store = stores_[uri.scheme];
  if (!store) store = std::make_shared<ObjectStore>(uri, store_patience());
  return *store;
}

BucketTree::Folder& BucketTree::folder_at(const BucketUri& uri) {
  const std::string path = uri.text();
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = folders_.find(path); found != folders_.end()) return *found->second;
  }
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = folders_.try_emplace(path, std::make_unique<Folder>());
  if (is_new) bytes_ += kBytesPerFolder + 2 * std::ssize(path);
  return *entry->second;
}

const FolderListing* BucketTree::listing_above(const BucketUri& uri) {
  return uri.key.empty() ? nullptr : folder_at(uri.parent()).listing.load();
}

const FolderListing& BucketTree::listing(const BucketUri& uri) {
  Folder& folder = folder_at(uri);
  const std::scoped_lock lock(folder.listing_mutex);
  if (folder.owned) return *folder.owned;
  const FolderListing* above = listing_above(uri);
  const auto list = [&](const std::string& prefix, const auto& take) {
    store_of(uri).list(uri, prefix, kPageEntries, [&](const ListingPage& page) { return take(page), true; });
  };
  folder.owned = std::make_unique<FolderListing>(
      uri.text(), above != nullptr ? above->prefixes_of(uri.name()) : std::vector{prefix_of(uri)}, list);
  folder.listing = folder.owned.get();
  bytes_ += folder.owned->bytes();
  return *folder.owned;
}

std::optional<ObjectInfo> BucketTree::find_object(const BucketUri& uri) {
  if (uri.key.empty()) return std::nullopt;
  const BucketUri parent = uri.parent();
  Folder& folder = folder_at(parent);
  const auto remembered = [&]() -> const std::optional<ObjectInfo>* {
    const std::scoped_lock lock(folder.mutex);
    const auto found = folder.objects.find(uri.name());
    return found == folder.objects.end() ? nullptr : &found->second;
  };
  // A listing may know more, as it finds "a//b" too.
  const std::optional<ObjectInfo>* known = remembered();
  if (known != nullptr && (*known || folder.listing == nullptr)) return *known;

  const auto list_parent = [&] {
    if (folder.listing != nullptr || folder.is_unlistable || !is_inside(parent)) return;
    try {
      listing(parent);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kPermissionDenied) throw;
      folder.is_unlistable = true;
    }
  };
  const bool is_many = folder.listing == nullptr && ++folder.lookups > kLookupsBeforeListing;
  if (is_many) list_parent();
  if (const FolderListing* listed = folder.listing) {
    known = remembered();
    return known != nullptr && *known ? *known : listed->find(uri.name());
  }
  std::optional<ObjectInfo> found = store_of(uri).describe(uri);
  if (is_many) bytes_ += kBytesPerLookup;
  const std::scoped_lock lock(folder.mutex);
  return folder.objects.try_emplace(std::string(uri.name()), std::move(found)).first->second;
}

bool BucketTree::has_folder(const BucketUri& uri) {
  if (const FolderListing* above = listing_above(uri)) return !above->prefixes_of(uri.name()).empty();
  Folder& folder = folder_at(uri);
  if (const FolderListing* own = folder.listing) return own->exists() || uri.key.empty();
  if (const std::scoped_lock lock(folder.mutex); folder.exists) return *folder.exists;
  bool exists = uri.key.empty();
  store_of(uri).list(uri, prefix_of(uri), 1, [&](const ListingPage& page) {
    exists = exists || !page.objects.empty() || !page.prefixes.empty();
    return !exists;
  });
  const std::scoped_lock lock(folder.mutex);
  folder.exists = exists;
  return exists;
}

void BucketTree::note_visit(const BucketUri& uri) {
  const FolderListing* above = listing_above(uri);
  if (above == nullptr || folder_at(uri).listing != nullptr) return;
  const BucketUri parent = uri.parent();
  if (++folder_at(parent).inner_visits != kVisitsBeforeListingAll) return;
  std::vector<std::string> names;
  above->visit([&](Source::Entry entry) {
    if (entry.kind == Source::Kind::kFolder) names.push_back(std::move(entry.name));
  });
  for_each_index(std::ssize(names), kListingsAtOnce, [&](int64_t index) {
    try {
      listing({parent.scheme, parent.bucket, prefix_of(parent) + names[index]});
    } catch (const Error&) {
      throw_if_store_away();  // Anything else is for whoever visits that folder.
    }
  });
}

}  // namespace traind
