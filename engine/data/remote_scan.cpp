#include "engine/data/remote_scan.h"

#include "engine/data/buckets/outage.h"
#include "engine/data/parallel.h"

namespace traind {

bool is_remote(const Dataset& dataset) {
  const Source* source = dataset.source();
  return source != nullptr && dataset.info().samples > 0 &&
         source->is_remote(dataset.path_of_file(dataset.range_of(0).file));
}

void FilesAhead::reach(int64_t index) {
  constexpr int64_t kMostBytesEach = 64 << 10;
  const std::scoped_lock lock(mutex_);
  if (index < end_) return;
  end_ = std::min(index + kRemoteReaders, count_);
  std::vector<std::filesystem::path> paths;
  for (; index < end_; ++index) {
    if (std::filesystem::path path = path_of_(index); source_.is_remote(path)) paths.push_back(std::move(path));
  }
  earlier_ = std::exchange(held_, std::vector<std::shared_ptr<const void>>(paths.size()));
  for_each_index(std::ssize(paths), static_cast<int>(paths.size()), [&](int64_t one) {
    try {
      held_[one] = source_.prefetch(paths[one], 0, std::min(source_.open(paths[one]).size(), kMostBytesEach));
    } catch (const Error&) {
      throw_if_store_away();
    }
  });
}

}  // namespace traind
