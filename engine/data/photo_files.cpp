#include "engine/data/photo_files.h"

#include "base/error.h"
#include "base/upload_uri.h"
#include "engine/data/parallel.h"
#include "engine/data/row_converter.h"

namespace traind {

std::filesystem::path PhotoFiles::path_of(int64_t index) const { return path_from(folder_, relative_path(index)); }

File PhotoFiles::open(int64_t index) const {
  try {
    return source_->open(path_of(index));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    const Source::Absence absence = source_->why_absent(path_of(index), common_folder());
    if (absence == Source::Absence::kOutOfReach) {
      fail(ErrorCode::kUnavailable, "{} is out of reach; resume the job once it is back", common_folder().string());
    }
    fail(ErrorCode::kDataLoss, "it is {}", absence == Source::Absence::kBrokenLink ? "a broken link" : "gone");
  }
}

uint64_t PhotoFiles::copy_key(int64_t index, Effort effort) const {
  if (effort == Effort::kSize) return fingerprints().get(index).stamp.bytes;
  if (small_keys_[index] != 0) return small_keys_[index];
  const File file = open(index);
  return copy_key_of(file, 0, file.size(), effort);
}

PhotoFiles::Damage PhotoFiles::read_headers(int64_t count, const ScanRequest& request,
                                            const std::function<void(int64_t, const Image::Header&)>& keep) {
  constexpr int64_t kPhotosPerTask = 256;
  constexpr int64_t kPageBytes = 4096;  // A probe reads all of such a file, so its key is the same at both efforts.
  Damage damage;
  std::mutex mutex;
  fingerprints().reset(count);
  small_keys_.assign(count, 0);
  for_each_index((count + kPhotosPerTask - 1) / kPhotosPerTask, request.threads, [&](int64_t task) {
    std::unique_ptr<Source::Folder> parent;
    std::string parent_name;
    const auto read_header = [&](int64_t index) {
      const std::string path = relative_path(index);
      const size_t start = path.rfind('/') + 1;  // 0 if there is no slash.
      if (!parent || path.compare(0, start, parent_name) != 0) {
        parent_name = path.substr(0, start);
        parent = source_->open_folder(path_from(folder_, parent_name));
      }
      std::optional<File> file = parent->open(&path[start]);
      if (!file) file = open_listed(index);
      const Stamp stamp = stamp_of(*file);
      fingerprints().set(index, {stamp});
      if (stamp.bytes <= kPageBytes) small_keys_[index] = copy_key_of(*file, 0, stamp.bytes, Effort::kWhole);
      const Image::Header header = open_image(std::move(*file))->header();
      RowConverter::check(header, request.decoding);
      plan_for(header);
      keep(index, header);
    };
    for (int64_t index = task * kPhotosPerTask; index < std::min(count, (task + 1) * kPhotosPerTask); ++index) {
      std::optional<SkippedFile> skipped = damage_in({}, [&] { read_header(index); });
      if (!skipped) continue;
      const std::scoped_lock lock(mutex);
      damage.emplace(index, SkippedFile{path_of(index), std::move(skipped->reason)});
    }
  });
  return damage;
}

void PhotoFiles::leave_out(Damage damage, const std::function<bool(int64_t)>& stays,
                           const std::function<void(int64_t from, int64_t to)>& move) {
  const int64_t count = fingerprints().size();
  for (int64_t index = 0; index < count; ++index) {
    Fingerprint fingerprint = fingerprints().get(index);
    if (const auto found = damage.find(index); found != damage.end()) {
      info_.skipped.push_back(std::move(found->second));
      if (!stays(index)) continue;
      fingerprint = {};
      small_keys_[index] = 0;
    }
    fingerprints().set(info_.samples, fingerprint);
    small_keys_[info_.samples] = small_keys_[index];
    move(index, info_.samples++);
  }
  fingerprints().truncate(info_.samples);
  if (info_.samples == 0 && !info_.skipped.empty()) {
    refuse("{} has 0 readable images of {}; for {}, {}", folder_.string(), info_.skipped.size(),
           info_.skipped.front().path, info_.skipped.front().reason);
  }
}

}  // namespace traind
