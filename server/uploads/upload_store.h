#pragma once

#include <functional>
#include <memory>

#include "server/service/caller.h"
#include "server/store/state_folder.h"
#include "server/store/store.h"

namespace traind {

class UploadCatalogue;

// The uploads. Each is a folder that is named by its contents and never changes, and it belongs to all who have sent
// it. An owner keeps it while one of their stored jobs names it, and otherwise for a week after its last use.
// Thread-safe. `check_wanted` throws once a call should end.
class UploadStore {
 public:
  using Check = std::function<void()>;
  // While it lives, its uploads are neither deleted nor expired.
  using Hold = std::shared_ptr<const void>;

  // Starts a thread that removes what has expired, now and then each hour.
  UploadStore(const StateFolder& folder, const Store& store);
  ~UploadStore();

  // A finished upload is on disk before it is reported.
  void create(const v1::CreateUploadRequest& request, const Caller& caller, const Check& check_wanted,
              const Sink<v1::CreateUploadResponse>& send);
  v1::UploadBlobsResponse add_blobs(const Source<v1::UploadBlobsRequest>& receive, const Caller& caller,
                                    const Check& check_wanted);
  // A refusal leaves nothing behind.
  v1::Upload add_files(const Source<v1::UploadDataRequest>& receive, const Caller& caller, const Check& check_wanted);
  v1::UploadedModel add_model(const Source<v1::UploadModelRequest>& receive, const Caller& caller,
                              const Check& check_wanted);

  v1::ListUploadsResponse list(const v1::ListUploadsRequest& request, int limit) const;
  void remove(const v1::DeleteUploadRequest& request, const Caller& caller);

  // For a job that is planned, and may then be stored. An admin becomes an owner of those that only others have sent.
  [[nodiscard]] Hold claim(const v1::JobSpec& spec, const Caller& caller);
  // Counts as a use of the uploads of `owner` that the spec names.
  void renew(const v1::JobSpec& spec, const std::string& owner);

 private:
  std::unique_ptr<UploadCatalogue> catalogue_;
};

}  // namespace traind
