#pragma once

#include <filesystem>

#include "base/file.h"
#include "server/service/caller.h"
#include "traind/internal/worker.pb.h"
#include "traind/v1/job_service.pb.h"

namespace traind {

// Keeps a worker's predictions in a file until the worker has exited. So they take none of the daemon's memory, and a
// slow client does not keep a device's memory reserved.
class PredictionSpool {
 public:
  // Creates the file.
  explicit PredictionSpool(const std::filesystem::path& path);

  // Only one message may have classes.
  void add(internal::Predictions some);
  void clear();
  // Sends `first` with the classes, then the predictions, their masks and their overlays, in messages of about 1 MiB.
  // Call it once.
  void send_all(const v1::PredictResponse& first, const Sink<v1::PredictResponse>& send);

 private:
  // The message at `offset`, which is moved past it.
  internal::Predictions read(int64_t& offset) const;

  File file_;
  v1::PredictResponse classes_;
};

}  // namespace traind
