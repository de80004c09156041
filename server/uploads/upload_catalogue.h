#pragma once

#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "server/uploads/blob_store.h"
#include "server/uploads/upload_records.h"
#include "server/uploads/upload_store.h"

namespace traind {

// Who has which upload, and for how long. Every change to the records goes through it. Thread-safe.
class UploadCatalogue {
 public:
  UploadCatalogue(const StateFolder& folder, const Store& store);

  const StateFolder& folder() const { return folder_; }
  const Store& store() const { return store_; }
  BlobStore& blobs() { return blobs_; }

  // The upload if it is finished, which counts as a use.
  std::optional<v1::Upload> reuse(const UploadRecord& record);
  // Records an unfinished upload.
  void begin(const UploadRecord& record, v1::Upload description, std::span<const std::filesystem::path> pages);
  // Moves `draft`, which must be on disk, into place. Returns false, and leaves it, if its files are there already.
  bool finish(const UploadRecord& record, const std::filesystem::path& draft);

  v1::ListUploadsResponse list(const v1::ListUploadsRequest& request, int limit) const;
  void remove(const v1::DeleteUploadRequest& request, const Caller& caller);
  UploadStore::Hold use(const v1::JobSpec& spec, const std::string& owner, bool adopts);

 private:
  // An owner's key, and an upload's name.
  using Key = std::pair<std::string, std::string>;
  // The latest stored jobs that name each upload.
  using Users = std::map<Key, std::vector<std::string>>;

  Users find_users() const;
  void adopt(const UploadRecord& record, const std::string& owner) const;
  // Moves records into `bin`, with the files that no other owner has. The lock must be held.
  void take_out(std::span<const UploadRecord> records, const std::filesystem::path& bin) const;
  // Frees what take_out() has moved. That takes long, and needs no lock.
  void empty(std::span<const UploadRecord> records, const std::filesystem::path& bin) const;
  void remove_expired(const std::stop_token& stop);

  const StateFolder& folder_;
  const Store& store_;
  BlobStore blobs_;
  std::mutex mutex_;
  std::multiset<Key> held_;
  std::jthread expirer_;
};

}  // namespace traind
