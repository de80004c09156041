#pragma once

#include <functional>
#include <mutex>

#include "server/service/caller.h"
#include "server/store/state_folder.h"
#include "server/store/store.h"

namespace traind {

// The uploaded folders of data. Each is named by its contents, and never changes. It stays while a stored job names it,
// and otherwise for a day after it was last sent or named. Thread-safe.
class UploadStore {
 public:
  UploadStore(const StateFolder& folder, const Store& store) : folder_(folder), store_(store) {}

  // The folder is on disk when this returns. If it throws, nothing is left behind.
  v1::Upload add(const Source<v1::UploadDataRequest>& receive, const std::function<void()>& check_wanted);
  // Gives the uploads that `spec` names another day, so that none goes before the job is stored.
  void renew(const v1::JobSpec& spec);
  // A failure is only logged.
  void remove_expired();

 private:
  const StateFolder& folder_;
  const Store& store_;
  std::mutex mutex_;
};

}  // namespace traind
