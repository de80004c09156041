#include "server/uploads/upload_catalogue.h"

#include <fcntl.h>
#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <condition_variable>
#include <limits>

#include "base/text.h"
#include "base/upload_listing.h"
#include "base/upload_uri.h"
#include "server/log.h"
#include "server/store/recovery.h"
#include "server/store/upload_owners.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using google::protobuf::util::TimeUtil;

constexpr std::chrono::days kLifetime{7};
constexpr std::chrono::hours kExpiryInterval{1};
constexpr size_t kJobsShown = 10;
constexpr std::string_view kJobScheme = "job://";

std::set<std::string> uploads_named_by(const v1::JobSpec& spec) {
  std::set<std::string> names;
  const auto add = [&](const std::string& path) { names.emplace(upload_name(path)); };
  const auto add_data = [&](const v1::DataSpec& data) {
    for (const std::string& path : {data.train(), data.validation(), data.root()}) add(path);
    std::ranges::for_each(data.validation_list(), add);
  };
  add(spec.model().weights());
  add(spec.model().onnx());
  add_data(spec.data());
  for (const v1::PhaseSpec& phase : spec.phases()) add_data(phase.data());
  names.erase("");
  return names;
}

// Every owner's record of one name.
std::vector<UploadRecord> records_of(const fs::path& uploads, const std::string& name) {
  std::vector<UploadRecord> records;
  for (const std::string& key : UploadRecord::owner_keys(uploads)) {
    if (UploadRecord record(uploads, key, name); record.exists()) records.push_back(std::move(record));
  }
  return records;
}

bool has_owner(const fs::path& uploads, const std::string& name) {
  return std::ranges::any_of(records_of(uploads, name), &UploadRecord::is_finished);
}

fs::path place_in(const fs::path& bin, const UploadRecord& record) { return bin / (record.key() + record.name()); }

}  // namespace

UploadCatalogue::UploadCatalogue(const StateFolder& folder, const Store& store)
    : folder_(folder), store_(store), blobs_(folder.uploads() / ".blobs") {
  expirer_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex unshared;
    std::unique_lock lock(unshared);
    while (!stop.stop_requested()) {
      try {
        remove_expired(stop);
      } catch (const std::exception& error) {
        log_warning("cannot remove the expired uploads: {}", error.what());
      }
      std::condition_variable_any().wait_for(lock, stop, kExpiryInterval, [] { return false; });
    }
  });
}

std::optional<v1::Upload> UploadCatalogue::reuse(const UploadRecord& record) {
  const std::lock_guard lock(mutex_);
  return record.is_finished() && touch(record.folder()) ? record.describe() : std::nullopt;
}

void UploadCatalogue::begin(const UploadRecord& record, v1::Upload description, std::span<const fs::path> pages) {
  const Workspace workspace(folder_);
  const std::lock_guard lock(mutex_);
  const std::optional<v1::Upload> earlier = record.describe();
  if (earlier && earlier->finished()) return;
  *description.mutable_create_time() = earlier ? earlier->create_time() : TimeUtil::GetCurrentTime();
  record.write(description, pages, workspace.path());
}

bool UploadCatalogue::finish(const UploadRecord& record, const fs::path& draft) {
  const std::lock_guard lock(mutex_);
  if (!touch(record.folder())) fail(ErrorCode::kFailedPrecondition, "the upload was deleted meanwhile; send it again");
  const bool is_new = !fs::exists(record.files());
  if (is_new) {
    fs::rename(draft, record.files());
    sync_folder(folder_.uploads());
  }
  if (!record.is_finished()) record.finish();
  return is_new;
}

UploadCatalogue::Users UploadCatalogue::find_users() const {
  Users users;
  for (int64_t before = std::numeric_limits<int64_t>::max(); before > 0;) {
    const v1::ListJobsResponse page = store_.list({}, before, /*limit=*/1000, /*max_bytes=*/4 << 20);
    for (const v1::Job& job : page.jobs()) {
      for (const std::string& name : uploads_named_by(job.spec())) {
        std::vector<std::string>& ids = users[{owner_key(job.owner()), name}];
        if (ids.size() < kJobsShown) ids.push_back(job.id());
      }
    }
    before = parse_count(page.next_page_token()).value_or(0);
  }
  return users;
}

v1::ListUploadsResponse UploadCatalogue::list(const v1::ListUploadsRequest& request, int limit) const {
  const Users users = find_users();
  const std::string wanted = request.owner().empty() ? "" : owner_key(request.owner());
  v1::ListUploadsResponse page;
  std::string last;
  for (const UploadRecord& record : UploadRecord::all(folder_.uploads())) {
    const std::string position = record.key() + record.name();
    if (position <= request.page_token() || !position.starts_with(wanted)) continue;
    std::optional<v1::Upload> upload = record.describe();
    const std::optional<BlobStore::Time> used = modification_time(record.folder());
    if (!upload || !used) continue;
    if (page.uploads_size() == limit) {
      page.set_next_page_token(last);
      break;
    }
    if (const auto jobs = users.find({record.key(), record.name()}); jobs != users.end()) {
      upload->mutable_jobs()->Assign(jobs->second.begin(), jobs->second.end());
    } else {
      *upload->mutable_expire_time() =
          TimeUtil::TimeTToTimestamp(std::chrono::system_clock::to_time_t(*used + kLifetime));
    }
    *page.add_uploads() = std::move(*upload);
    last = position;
  }
  return page;
}

void UploadCatalogue::remove(const v1::DeleteUploadRequest& request, const Caller& caller) {
  const std::string uri = std::string(kUploadScheme) + request.id();
  if (request.id().empty() || upload_name(uri) != request.id() || request.id().size() > 64) {
    refuse("{:?} is not the NAME of an upload://NAME", request.id().substr(0, 200));
  }
  const std::string& owner = request.owner().empty() ? caller.name : request.owner();
  const Workspace bin(folder_);
  std::vector<UploadRecord> records;
  {
    const std::lock_guard lock(mutex_);
    records = records_of(folder_.uploads(), request.id());
    if (records.empty()) fail(ErrorCode::kNotFound, "there is no {}", uri);
    const auto own = std::ranges::find(records, owner_key(owner), &UploadRecord::key);
    if (!caller.acts_for(owner) || (own == records.end() && !caller.is_admin())) {
      fail(ErrorCode::kPermissionDenied, "{} is another's, and only its owner or an admin can delete it", uri);
    }
    if (own != records.end()) {
      records = std::vector{*own};
    } else if (!request.owner().empty()) {
      fail(ErrorCode::kNotFound, "{:?} has no {}", owner.substr(0, 200), uri);
    }
    const Users users = find_users();
    for (const UploadRecord& record : records) {
      const Key key(record.key(), record.name());
      if (users.contains(key)) {
        fail(ErrorCode::kFailedPrecondition, "job {} names {}; delete the job first", users.at(key).front(), uri);
      }
      if (held_.contains(key)) fail(ErrorCode::kFailedPrecondition, "{} is being read; try again later", uri);
    }
    take_out(records, bin.path());
  }
  caller.record("", uri);
  empty(records, bin.path());
}

UploadStore::Hold UploadCatalogue::use(const v1::JobSpec& spec, const std::string& owner, bool adopts) {
  std::set<std::string> names = uploads_named_by(spec);
  // A job takes what its spec leaves out from the job that it goes on from.
  if (const std::string& from = spec.resume_from(); from.starts_with(kJobScheme)) {
    const auto earlier = store_.find(from.substr(kJobScheme.size(), from.find('@') - kJobScheme.size()));
    if (earlier) names.merge(uploads_named_by(earlier->job.spec()));
  }
  std::vector<Key> keys;
  keys.reserve(names.size());
  for (const std::string& name : names) keys.emplace_back(owner_key(owner), name);
  if (keys.empty()) return nullptr;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, name] : keys) {
    const UploadRecord record(folder_.uploads(), key, name);
    if (adopts && name.size() <= 64 && !record.is_finished()) adopt(record, owner);
    touch(record.folder());
  }
  held_.insert(keys.begin(), keys.end());
  return {this, [this, keys](const void*) {
            const std::lock_guard release(mutex_);
            for (const Key& key : keys) held_.erase(held_.find(key));
          }};
}

void UploadCatalogue::adopt(const UploadRecord& record, const std::string& owner) const {
  for (const UploadRecord& other : records_of(folder_.uploads(), record.name())) {
    std::optional<v1::Upload> description = other.describe();
    if (!description || !description->finished()) continue;
    description->set_owner(owner);
    record.write(*description, UploadRecord::pages_in(other.folder()), Workspace(folder_).path());
    return record.finish();
  }
}

// A removal that is cut short must not leave a part of an upload under its name.
void UploadCatalogue::take_out(std::span<const UploadRecord> records, const fs::path& bin) const {
  for (const UploadRecord& record : records) {
    fs::remove(record.link());
    fs::rename(record.folder(), place_in(bin, record));
    sync_folder(record.link().parent_path());
    if (fs::exists(record.files()) && !has_owner(folder_.uploads(), record.name())) {
      fs::rename(record.files(), bin / record.name());
    }
  }
}

void UploadCatalogue::empty(std::span<const UploadRecord> records, const fs::path& bin) const {
  const std::vector<std::string> owners = UploadRecord::owner_keys(folder_.uploads());
  for (const UploadRecord& record : records) {
    discard_folder(bin / record.name());
    const auto release = [&](const std::string& sha256) { blobs_.release({record.key(), sha256}, owners); };
    try {
      Listing listing;
      for (const fs::path& place : UploadRecord::pages_in(place_in(bin, record))) {
        const std::string page = File::open(place, O_RDONLY).read_all();
        fs::remove(place);
        listing.add_page(page, [&](const ListedFile& file) { release(file.sha256); });
        release(Sha256::of(page));
      }
    } catch (const std::exception& error) {
      log_warning("some blobs of upload {} stay until they expire: {}", record.name(), error.what());
    }
  }
}

void UploadCatalogue::remove_expired(const std::stop_token& stop) {
  const BlobStore::Time before = std::chrono::system_clock::now() - kLifetime;
  std::vector<UploadRecord> expired;
  std::optional<Workspace> bin;
  {
    const std::lock_guard lock(mutex_);
    expired = UploadRecord::all(folder_.uploads());
    std::erase_if(expired, [&](const UploadRecord& record) {
      return held_.contains({record.key(), record.name()}) || modification_time(record.folder()) >= before;
    });
    // A kill can come between the files and their link.
    std::vector<fs::path> ownerless = entries_of(folder_.uploads());
    std::erase_if(ownerless, [&](const fs::path& files) {
      return files.filename().native().starts_with('.') || has_owner(folder_.uploads(), files.filename());
    });
    // Jobs that a rebuilt index would bring back may name any of them.
    if ((!expired.empty() || !ownerless.empty()) && unindexed_ids(folder_, store_).empty()) {
      const Users users = find_users();
      std::erase_if(expired, [&](const UploadRecord& record) { return users.contains({record.key(), record.name()}); });
      for (const auto& [key, ids] : users) std::erase(ownerless, folder_.uploads() / key.second);
      bin.emplace(folder_);
      for (const fs::path& files : ownerless) fs::rename(files, bin->path() / files.filename());
      take_out(expired, bin->path());
    }
  }
  if (bin) empty(expired, bin->path());
  bin.reset();
  blobs_.remove_unused(before, stop);
}

}  // namespace traind
