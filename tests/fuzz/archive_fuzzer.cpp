// An input is a zip or a tar archive. If it is accepted, it must give the same bytes again, under plain paths.

#include "client/trainctl/upload/archive_contents.h"
#include "tests/fuzz/fuzzer.h"

namespace traind {

void fuzz::parse(std::string_view input) {
  const File file = file_of("archive", input);
  trainctl::is_shard(file);
  const auto contents = trainctl::archive_contents(file.share(), [](int64_t, int64_t) {});
  require([&] {
    trainctl::Contents::Wanted wanted;
    for (const ListedFile& listed : contents->files()) {
      const std::string path = "/" + listed.path;
      if (path.find("/.") != std::string::npos || path.find("//") != std::string::npos) return false;
      if (listed.bytes > 0) wanted.emplace(listed.sha256, 0);
    }
    std::unordered_map<std::string, Sha256> hashes;
    contents->read(
        wanted, [&](const ListedFile& listed, int64_t, std::string_view piece) { hashes[listed.sha256].add(piece); });
    for (auto& [sha256, hash] : hashes) {
      if (hash.finish() == sha256) wanted.erase(sha256);
    }
    return wanted.empty();
  });
}

}  // namespace traind
