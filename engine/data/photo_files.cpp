#include "engine/data/photo_files.h"

#include "base/bucket_uri.h"
#include "base/error.h"
#include "engine/data/known_headers.h"
#include "engine/data/parallel.h"
#include "engine/data/remote_scan.h"
#include "engine/data/row_converter.h"

namespace traind {
namespace {

// A probe reads all of such a file, so its key is the same at both efforts.
constexpr int64_t kPageBytes = 4096;
// In a larger set, the search for copies compares only within classes, and so wants few probes.
constexpr int64_t kMostPhotosProbed = 100'000;

// With `known`, a probe is taken now, as it too is then requested only once.
KnownHeaders::Photo scan_photo(File file, Stamp stamp, KnownHeaders* known, int64_t count) {
  std::optional<KnownHeaders::Photo> photo = known != nullptr ? known->find(stamp) : std::nullopt;
  if (!photo) {
    const bool probes = stamp.bytes <= kPageBytes || (known != nullptr && count <= kMostPhotosProbed);
    photo = {stamp, open_image(probes ? file.share() : std::exchange(file, File()))->header()};
    if (probes) photo->probe = copy_key_of(file, 0, stamp.bytes, Effort::kProbe);
  }
  if (known != nullptr) known->add(*photo);
  return *photo;
}

}  // namespace

std::filesystem::path PhotoFiles::path_of(int64_t index) const { return joined_path(folder_, relative_path(index)); }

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
  const int64_t bytes = fingerprints().get(index).stamp.bytes;
  if (effort == Effort::kSize) return bytes;
  if (probes_[index] != 0 && (effort == Effort::kProbe || bytes <= kPageBytes)) return probes_[index];
  const File file = open(index);
  return copy_key_of(file, 0, file.size(), effort);
}

PhotoFiles::Damage PhotoFiles::read_headers(int64_t count, const ScanRequest& request,
                                            const std::function<void(int64_t, const Image::Header&)>& keep) {
  std::optional<KnownHeaders> known;
  if (count > 0 && source_->is_remote(path_of(0))) {
    known.emplace(request, count);
    scan_bytes_ = count * KnownHeaders::bytes_each();
  }
  const int64_t per_task = known ? 1 : 256;
  Damage damage;
  std::mutex mutex;
  fingerprints().reset(count);
  probes_.assign(count, 0);
  const auto run_task = [&](int64_t task) {
    std::unique_ptr<Source::Folder> parent;
    std::string parent_name;
    const auto read_header = [&](int64_t index) {
      const std::string path = relative_path(index);
      const size_t start = path.rfind('/') + 1;  // 0 if there is no slash.
      if (!parent || path.compare(0, start, parent_name) != 0) {
        parent_name = path.substr(0, start);
        parent = source_->open_folder(joined_path(folder_, parent_name));
      }
      std::optional<File> file = parent->open(&path[start]);
      if (!file) file = open_listed(index);
      const Stamp stamp = stamp_of(*file);
      fingerprints().set(index, {stamp});
      // A local file's stamp could be another's on another disk.
      KnownHeaders* const headers = known && file->contents() ? &*known : nullptr;
      const KnownHeaders::Photo photo = scan_photo(std::move(*file), stamp, headers, count);
      probes_[index] = photo.probe;
      RowConverter::check(photo.header, request.decoding);
      plan_for(photo.header);
      keep(index, photo.header);
    };
    for (int64_t index = task * per_task; index < std::min(count, (task + 1) * per_task); ++index) {
      std::optional<SkippedFile> skipped = damage_in({}, [&] { read_header(index); });
      if (!skipped) continue;
      const std::scoped_lock lock(mutex);
      damage.emplace(index, SkippedFile{path_of(index), std::move(skipped->reason)});
    }
  };
  try {
    for_each_index((count + per_task - 1) / per_task, known ? kRemoteReaders : request.threads, run_task);
  } catch (const Error&) {
    if (known) known->save(/*is_complete=*/false);
    throw;
  }
  if (known) known->save(/*is_complete=*/true);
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
      probes_[index] = 0;
    }
    fingerprints().set(info_.samples, fingerprint);
    probes_[info_.samples] = probes_[index];
    move(index, info_.samples++);
  }
  fingerprints().truncate(info_.samples);
  if (info_.samples == 0 && !info_.skipped.empty()) {
    refuse("{} has 0 readable images of {}; for {}, {}", folder_.string(), info_.skipped.size(),
           info_.skipped.front().path, info_.skipped.front().reason);
  }
}

}  // namespace traind
