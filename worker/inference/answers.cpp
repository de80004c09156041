#include "worker/inference/answers.h"

#include "base/utf8.h"

namespace traind {
namespace {

constexpr int64_t kMessageBytes = 256 << 10;

}  // namespace

Answers::Answers(const std::vector<std::string>& classes, Reporter& reporter) : reporter_(reporter) {
  message_.mutable_predictions()->mutable_classes()->Assign(classes.begin(), classes.end());
  flush();
}

void Answers::add(v1::Prediction prediction) {
  bytes_ += prediction.SpaceUsedLong();
  *message_.mutable_predictions()->add_predictions() = std::move(prediction);
  if (bytes_ >= kMessageBytes) flush();
}

void Answers::flush() {
  if (message_.has_predictions()) reporter_.send(std::exchange(message_, {}));
  bytes_ = 0;
}

std::optional<v1::Prediction> fault_in(const internal::Input& input, const std::function<void()>& read) {
  try {
    read();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalidArgument && error.code() != ErrorCode::kDataLoss) throw;
    std::string reason = error.what();
    // The caller knows nothing of the uploaded copy.
    if (const size_t at = reason.find(input.file()); at != std::string::npos)
      reason.replace(at, input.file().size(), input.name());
    v1::Prediction prediction;
    prediction.set_path(input.name());
    prediction.set_error(valid_utf8(reason));
    return prediction;
  }
}

}  // namespace traind
