// Times the copies of objects on one thread, over a store that costs nothing, beside plain files of the same size.

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "base/cache_counts.h"
#include "base/cache_entries.h"
#include "base/cache_usage.h"
#include "base/scratch_folder.h"
#include "base/text.h"
#include "engine/data/object_cache.h"
#include "engine/data/object_copy.h"

namespace traind {
namespace {

constexpr int64_t kRangeBytes = 500'000;

class Ones final : public FileContents {
 public:
  explicit Ones(int64_t bytes) : bytes_(bytes) {}
  int64_t size() const override { return bytes_; }
  uint64_t version() const override { return 1; }
  void read_at(int64_t /*offset*/, std::span<std::byte> into) const override { std::ranges::fill(into, std::byte{1}); }

 private:
  int64_t bytes_;
};

void measure(int64_t objects, int64_t bytes) {
  const ScratchFolder scratch("cache-bench");
  std::vector<std::byte> buffer(kRangeBytes);
  const auto in_ranges = [&](const auto& use) {
    for (int64_t offset = 0; offset < bytes; offset += kRangeBytes) {
      use(offset, std::span(buffer).first(std::min(kRangeBytes, bytes - offset)));
    }
  };
  const auto report = [&](std::string_view what, const auto& run) {
    const auto start = std::chrono::steady_clock::now();
    run();
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    fmt::print("{:<28}{:>8.2f} s{:>10.1f} us an object   fetched {:.3f} of the set   peak resident {}\n", what, seconds,
               1e6 * seconds / objects, static_cast<double>(take_cache_counts().fetched_bytes) / (objects * bytes),
               format_bytes(usage.ru_maxrss << 10));
  };
  const std::filesystem::path plain = scratch.path() / "plain";
  std::filesystem::create_directory(plain);
  report("plain files: write", [&] {
    for (int64_t index = 0; index < objects; ++index) {
      File file = File::open(plain / std::to_string(index), O_WRONLY | O_CREAT);
      in_ranges([&](int64_t offset, std::span<std::byte> range) { file.write_at(offset, range); });
    }
  });
  report("plain files: read", [&] {
    for (int64_t index = 0; index < objects; ++index) {
      const File file = File::open(plain / std::to_string(index), O_RDONLY);
      in_ranges([&](int64_t offset, std::span<std::byte> range) { file.read_at(offset, range); });
    }
  });
  std::filesystem::remove_all(plain);

  const DataCache cache{scratch.path() / "cache", objects * disk_bytes(ObjectCopy::file_bytes(bytes)) / 30 * 31};
  const auto remote = std::make_shared<Ones>(bytes);
  auto job = std::make_shared<ObjectCache>(cache);
  const auto epoch = [&](std::string_view set) {
    return [&, set] {
      for (int64_t index = 0; index < objects; ++index) {
        const auto file = job->over(fmt::format("{}/{}", set, index), remote);
        in_ranges([&](int64_t offset, std::span<std::byte> range) { file->read_at(offset, range); });
      }
    };
  };
  report("fill", epoch("a"));
  report("hit", epoch("a"));
  report("no room", epoch("b"));
  job = std::make_shared<ObjectCache>(cache);
  report("fill, evicting another set", epoch("b"));
  job.reset();
  report("show", [&] { measure_cache(cache); });
  report("clear", [&] { clear_cache(cache, kCacheKinds); });
}

}  // namespace
}  // namespace traind

int main(int argc, char** argv) {
  if (argc != 3) {
    fmt::print(stderr, "usage: cache_bench OBJECTS BYTES, with room for them in $TMPDIR\n");
    return 2;
  }
  traind::measure(traind::parse_count(argv[1]).value(), traind::parse_bytes(argv[2]));
}
