#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/upload_listing.h"

namespace traind::trainctl {

// Hears how many of the bytes have been dealt with. It may throw, to end the work.
using Meter = std::function<void(int64_t done, int64_t total)>;

// The files of one upload, which have been hashed and checked.
class Contents {
 public:
  // The offset from which each blob is missing, by its hash.
  using Wanted = std::unordered_map<std::string, int64_t>;
  using Take = std::function<void(const ListedFile& file, int64_t offset, std::string_view piece)>;

  virtual ~Contents() = default;

  // Sorted by path.
  const std::vector<ListedFile>& files() const { return files_; }
  // Gives each wanted blob once, in one piece or more.
  virtual void read(Wanted wanted, const Take& take) const = 0;
  // Names the file on this machine.
  virtual std::string place_of(const ListedFile& file) const = 0;
  // The name of an archive's top folder that was dropped. Empty if there is none, or if it holds one of that name.
  virtual std::string dropped_folder() const { return ""; }

 protected:
  std::vector<ListedFile> files_;
};

// Sorts the files, drops the folders that are not empty, and refuses what no upload can hold.
void settle_listing(std::vector<ListedFile>& files);

[[noreturn]] void refuse_changed(const std::string& place);

// Hashes `files`, whose paths are `prefix` and then a path from `root`, and whose sizes are known.
std::unique_ptr<Contents> local_contents(std::filesystem::path root, std::string prefix, std::vector<ListedFile> files,
                                         const Meter& meter);

}  // namespace traind::trainctl
