#include "engine/tasks/running_mean.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kValueBytes = sizeof(float);
// Of the disk's free space. Jobs keep their checkpoints there.
constexpr double kMostShare = 0.9;

}  // namespace

RunningMean::RunningMean(fs::path file, const Weights& weights, int64_t count)
    : path_(std::move(file)), weights_(weights), count_(count) {
  if (weights.is_alone()) return;
  if (!weights.is_first()) {
    std::error_code absent;
    if (std::cmp_equal(fs::file_size(path_, absent), count * kValueBytes)) return;
    refuse("the jobs read it as different samples, so their answers cannot be averaged");
  }
  File::open(path_, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  if (const auto free = static_cast<int64_t>(fs::space(path_).available); count * kValueBytes > kMostShare * free) {
    fail(ErrorCode::kResourceExhausted,
         "averaging takes {} of the daemon's disk for one input, and {} is free; make room, or predict with one job",
         format_bytes(count * kValueBytes), format_bytes(free));
  }
}

// The file is not kept open, because a batch may hold samples of more inputs than a process has descriptors.
void RunningMean::add(std::span<float> values) {
  if (weights_.is_alone()) return;
  File file = File::open(path_, O_RDWR);
  const auto own = static_cast<float>(weights_.own);
  const auto divisor = static_cast<float>(weights_.is_last() ? weights_.total : 1);
  std::array<float, kBytes / kValueBytes> buffer;  // NOLINT(*-member-init): clearing it would cost more than a row.
  while (!values.empty()) {
    const std::span earlier = std::span<float>(buffer).first(std::min(values.size(), buffer.size()));
    const std::span sums = values.first(earlier.size());
    if (weights_.is_first()) {
      std::ranges::fill(earlier, 0);
    } else {
      file.read_at(next_ * kValueBytes, std::as_writable_bytes(earlier));
    }
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = (earlier[i] + own * sums[i]) / divisor;
    if (!weights_.is_last()) file.write_at(next_ * kValueBytes, std::as_bytes(sums));
    next_ += std::ssize(sums);
    values = values.subspan(sums.size());
  }
  if (weights_.is_last() && next_ == count_) fs::remove(path_);
}

}  // namespace traind
