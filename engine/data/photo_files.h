#pragma once

#include <functional>
#include <map>

#include "engine/data/format.h"
#include "engine/data/photo_set.h"

namespace traind {

// Photos that are one file each. A format lists them, and this reads their headers, fingerprints them and leaves
// out the damaged ones.
class PhotoFiles : public PhotoSet {
 public:
  std::filesystem::path path_of(int64_t index) const final;
  // A photo that is gone is skipped, but not if its whole set was moved or unmounted, even for a moment.
  File open(int64_t index) const override;
  uint64_t copy_key(int64_t index, Effort effort) const final;
  uint64_t hash_chunk(int64_t chunk) const final { return hash_of(open(chunk)); }

  const Source* source() const final { return source_.get(); }
  StoredRange range_of(int64_t index) const final { return {index, 0, fingerprints().get(index).stamp.bytes}; }
  std::filesystem::path path_of_file(int64_t file) const final { return path_of(file); }

 protected:
  // By the photo's index in the listing.
  using Damage = std::map<int64_t, SkippedFile>;

  PhotoFiles(const Source& source, std::filesystem::path folder)
      : source_(source.share()), folder_(std::move(folder)) {}

  // Reads the header of each of the `count` photos that are listed, and gives it to `keep`, on several threads.
  // Any photo may be the costliest to decode, whatever the size of its file, and the plan must have room for it.
  Damage read_headers(int64_t count, const ScanRequest& request,
                      const std::function<void(int64_t, const Image::Header&)>& keep);

  // Numbers the samples, without the damaged photos but for those that `stay`, and refuses a set that has only such.
  // `move` must move a photo to an earlier place in the listing, or to its own.
  void leave_out(Damage damage, const std::function<bool(int64_t)>& stays,
                 const std::function<void(int64_t from, int64_t to)>& move);

  // The photo's path from the folder.
  virtual std::string relative_path(int64_t index) const { return name(index); }
  // For read_headers, where a photo does not simply open. It may refuse the set.
  virtual File open_listed(int64_t index) const { return open(index); }
  // The deepest folder that holds all the photos.
  virtual std::filesystem::path common_folder() const { return folder_; }

  // What this holds for each photo, which a format counts with its listing.
  int64_t key_bytes() const { return probes_.capacity() * sizeof(uint64_t) + scan_bytes_; }

  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::shared_ptr<const Source> source_;
  std::filesystem::path folder_;
  // The copy key at Effort::kProbe of each photo whose scan has given it; otherwise 0. A small photo is read whole with
  // its header, and such photos often have one size, so finding their copies would open each twice more.
  std::vector<uint64_t> probes_;
  // The heap may keep what the scan of a remote set has freed.
  int64_t scan_bytes_ = 0;
};

}  // namespace traind
