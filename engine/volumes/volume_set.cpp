#include "engine/volumes/volume_set.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "base/error.h"
#include "engine/volumes/cache.h"
#include "engine/volumes/cases.h"
#include "engine/volumes/patches.h"
#include "engine/volumes/prepared_case.h"
#include "engine/volumes/preprocess.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Where dataset.json names the classes, labels are checked on opening only up to this many: a second or two.
constexpr int64_t kMostVoxelsToCheck = int64_t{1} << 29;
// Smaller label files are scanned faster than the result could be saved.
constexpr int64_t kLeastVoxelsToRemember = int64_t{1} << 22;
constexpr double kMillimetresOff = 0.01;
constexpr int64_t kBytesPerCase = 2048;

// Calls `work` with each index, on this thread and others, and `on_progress` on this one alone.
void for_each_index(int64_t count, int threads, const std::function<void(int64_t)>& work,
                    const std::function<void(int64_t)>& on_progress = {}) {
  std::atomic<int64_t> next = 0;
  std::atomic<int64_t> done = 0;
  const auto take_turns = [&](bool reports) {
    try {
      for (int64_t index = next++; index < count; index = next++) {
        work(index);
        ++done;
        if (reports && on_progress) on_progress(done);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others;
  for (int i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, take_turns, false));
  take_turns(true);
  for (std::future<void>& other : others) other.get();
}

// Runs `read`, and gives what was wrong if that found `path` damaged.
std::optional<SkippedFile> damage_in(const fs::path& path, const std::function<void()>& read) {
  try {
    read();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDataLoss) throw;
    const std::string reason = error.what();
    const std::string& name = path.native();
    return SkippedFile{name, reason.starts_with(name) ? "it" + reason.substr(name.size()) : reason};
  }
}

bool lie_apart(const NiftiVolume& image, const NiftiVolume& labels) {
  const auto close = [](double a, double b) { return std::abs(a - b) <= kMillimetresOff; };
  return image.affine() && labels.affine() && !std::ranges::equal(*image.affine(), *labels.affine(), close);
}

struct Source {
  fs::path path;
  std::string identity;
};

struct Case {
  std::string name;
  Source image;
  Source labels;
  int64_t channels = 0;
  Extent source_extent{};
  VolumeLayout label_layout;
  bool misplaced_labels = false;
  LabelSet found_labels;
  mutable std::optional<SkippedFile> damage;
};

class Volumes final : public VolumeSet {
 public:
  Volumes(DataRoots roots, const fs::path& folder, VolumeOptions options)
      : roots_(std::move(roots)), options_(std::move(options)) {
    CaseListing listing = list_cases(roots_, folder);
    nifti_ = listing.nifti;
    info_ = {
        .target = {DType::kU8, {}}, .classes = std::move(listing.classes), .warnings = std::move(listing.warnings)};
    check_preprocessing(options_.preprocessing);
    for (CaseFiles& files : listing.cases) cases_.push_back(read_headers(std::move(files)));
    leave_out_damaged(folder);
    compare_cases();

    int64_t voxels = 0;
    for (const Case& one : cases_) voxels += voxels_in(one.source_extent);
    info_.outputs = std::ssize(info_.classes);
    if (info_.classes.empty() || voxels <= kMostVoxelsToCheck) count_classes(folder);
    if (info_.outputs < 2) refuse("{} names no class but the background", (folder / "dataset.json").string());
    info_.samples = std::ssize(cases_);
    info_.input = {DType::kF32, {0, 0, 0, cases_.front().channels}};
  }

  std::string name(int64_t index) const override { return cases_[index].name; }
  bool is_nifti() const override { return nifti_; }
  VolumeLayout label_layout(int64_t index) const override { return cases_[index].label_layout; }
  std::optional<SkippedFile> damage(int64_t index) const override { return cases_[index].damage; }

  std::optional<int64_t> find(std::string_view name) const override {
    const std::string stem(case_name_of(name));
    for (const std::string& wanted : {stem, "case_" + stem}) {
      const auto found = std::ranges::find(cases_, wanted, &Case::name);
      if (found != cases_.end()) return found - cases_.begin();
    }
    return std::nullopt;
  }

  std::unique_ptr<SampleReader> reader(const Transform& transform) const override {
    return make_patch_reader(*this, transform);
  }
  int64_t reader_bytes(const Transform& transform, int readers) const override {
    return readers * patch_reader_bytes(transform);
  }
  int64_t bytes() const override { return std::ssize(cases_) * kBytesPerCase; }

  int64_t preparation_bytes() const override {
    int64_t most = VolumeFile::kBytes + label_scan_bytes(info_.outputs);
    for (const Case& one : cases_) {
      if (nifti_) most = std::max(most, preprocessing_bytes(one.source_extent, one.label_layout.extent));
    }
    return most * options_.threads;
  }

  void prepare(const std::function<void(int64_t)>& on_progress) const override {
    if (options_.cache.empty()) fail(ErrorCode::kInternal, "volumes cannot be prepared without a cache folder");
    for_each_index(std::ssize(cases_), options_.threads, [&](int64_t i) { prepare_case(cases_[i]); }, on_progress);
    ::malloc_trim(0);
  }

  PreparedCase open(int64_t index) const override {
    const Case& one = cases_[index];
    return {nifti_ ? PreparedImage(File::open(image_entry(one), O_RDONLY), options_.preprocessing)
                   : PreparedImage(reopen(one.image)),
            open_labels(one), open_foreground(one)};
  }

 private:
  Case read_headers(CaseFiles files) const {
    Case one{.name = std::move(files.name), .image = {std::move(files.image)}, .labels = {std::move(files.labels)}};
    std::unique_ptr<VolumeFile> image;
    std::unique_ptr<VolumeFile> labels;
    for (const auto& [source, volume] : {std::pair(&one.image, &image), std::pair(&one.labels, &labels)}) {
      File file = roots_.open(source->path);
      source->identity = identity_of(file);
      one.damage = damage_in(source->path, [&, volume = volume] { *volume = open_source(std::move(file)); });
      if (one.damage) return one;
    }
    one.channels = image->layout().channels;
    one.source_extent = image->layout().extent;
    one.label_layout = labels->layout();
    if (one.label_layout.extent != one.source_extent) {
      refuse("{} has {} voxels, and its labels {} have {}", image->name(), format_extent(one.source_extent),
             labels->name(), format_extent(one.label_layout.extent));
    }
    if (one.label_layout.channels != 1) {
      refuse("{} has {} channels; labels must have one, with a class's number at each voxel", labels->name(),
             one.label_layout.channels);
    }
    if (const auto* nifti = dynamic_cast<const NiftiVolume*>(image.get())) {
      one.label_layout.extent = resampled_extent(*nifti, options_.preprocessing);
      one.misplaced_labels = lie_apart(*nifti, dynamic_cast<const NiftiVolume&>(*labels));
    }
    return one;
  }

  void leave_out_damaged(const fs::path& folder) {
    for (const Case& one : cases_) {
      if (one.damage) info_.skipped.push_back(*one.damage);
    }
    std::erase_if(cases_, [](const Case& one) { return one.damage.has_value(); });
    if (cases_.empty()) {
      refuse("none of the {} cases in {} can be read; for {}, {}", info_.skipped.size(), folder.string(),
             info_.skipped.front().path, info_.skipped.front().reason);
    }
  }

  void compare_cases() {
    const Case& first = cases_.front();
    for (const Case& one : cases_) {
      if (one.channels == first.channels) continue;
      refuse("{} has {} channels, and {} has {}", one.image.path.string(), one.channels, first.image.path.string(),
             first.channels);
    }
    check_channels(options_.preprocessing, first.channels);
    if (const auto found = std::ranges::find(cases_, true, &Case::misplaced_labels); found != cases_.end()) {
      info_.warnings.push_back(
          fmt::format("in {} cases, such as {}, the labels have another affine than the image; they are paired voxel "
                      "by voxel all the same",
                      std::ranges::count(cases_, true, &Case::misplaced_labels), found->name));
    }
  }

  LabelSet labels_in(const Case& one) const {
    const auto scan = [&] { return scan_labels(*open_source(reopen(one.labels))); };
    if (options_.cache.empty() || voxels_in(one.source_extent) < kLeastVoxelsToRemember) return scan();
    const fs::path entry = cache_entry(options_.cache, "classes", key_of(one.labels));
    fill_once(entry, [&](File& file) {
      const std::string bits = scan().to_string();
      file.write(std::as_bytes(std::span(bits)));
    });
    return LabelSet(File::open(entry, O_RDONLY).read_all());
  }

  void count_classes(const fs::path& folder) {
    for_each_index(std::ssize(cases_), options_.threads, [&](int64_t index) {
      Case& one = cases_[index];
      one.damage = damage_in(one.labels.path, [&] { one.found_labels = labels_in(one); });
    });
    leave_out_damaged(folder);
    LabelSet found;
    for (const Case& one : cases_) {
      if (!info_.classes.empty()) require_in_range(one, largest_label(one.found_labels));
      found |= one.found_labels;
    }
    const int largest = largest_label(found);
    if (info_.classes.empty()) info_.outputs = std::max(largest + 1, 2);
    if (found.none()) {
      info_.warnings.push_back(fmt::format("no case in {} has any foreground: every label is 0", folder.string()));
    } else if (info_.classes.empty() && std::cmp_less(found.count(), largest)) {
      info_.warnings.push_back(
          fmt::format("the labels in {} go up to {}, so there are {} classes, but {} of them never occur; number them "
                      "0, 1, 2 and so on",
                      folder.string(), largest, largest + 1, largest - found.count()));
    }
  }

  void require_in_range(const Case& one, int label) const {
    if (label < info_.outputs) return;
    refuse("{} has the label {}, out of the range 0 to {} that dataset.json names", one.labels.path.string(), label,
           info_.outputs - 1);
  }

  void prepare_case(const Case& one) const {
    if (nifti_) {
      const auto fill = [&](const Source& source, const fs::path& entry, const auto& write) {
        one.damage = damage_in(
            source.path, [&] { fill_once(entry, [&](File& file) { write(NiftiVolume(reopen(source)), file); }); });
        return !one.damage;
      };
      const Extent& extent = one.label_layout.extent;
      const auto image = [&](NiftiVolume&& from, File& to) { write_image(from, extent, options_.preprocessing, to); };
      const auto labels = [&](NiftiVolume&& from, File& to) { write_labels(from, extent, to); };
      if (!fill(one.image, image_entry(one), image) || !fill(one.labels, labels_entry(one, "labels"), labels)) return;
    }
    fill_once(labels_entry(one, "foreground"), [&](File& file) {
      ArrayVolume labels = open_labels(one);
      ForegroundIndex::write(labels, file);
    });
    require_in_range(one, open_foreground(one).largest_label());
  }

  static std::string key_of(const Source& source) { return source.path.filename().string() + '/' + source.identity; }

  fs::path image_entry(const Case& one) const {
    const auto clip = options_.preprocessing.clip.value_or(std::array{0.0, 0.0});
    return cache_entry(
        options_.cache, "image",
        fmt::format("{} {} {} {}", key_of(one.image), format_extent(one.label_layout.extent), clip[0], clip[1]));
  }
  fs::path labels_entry(const Case& one, std::string_view kind) const {
    return cache_entry(options_.cache, kind, key_of(one.labels) + ' ' + format_extent(one.label_layout.extent));
  }

  File reopen(const Source& source) const {
    File file = roots_.open(source.path);
    if (identity_of(file) != source.identity) {
      fail(ErrorCode::kFailedPrecondition, "{} has changed since the job read it; resume the job to read it anew",
           source.path.string());
    }
    return file;
  }
  std::unique_ptr<VolumeFile> open_source(File file) const {
    if (nifti_) return std::make_unique<NiftiVolume>(file);
    return std::make_unique<ArrayVolume>(std::move(file));
  }
  ArrayVolume open_labels(const Case& one) const {
    return ArrayVolume(nifti_ ? File::open(labels_entry(one, "labels"), O_RDONLY) : reopen(one.labels), nifti_);
  }
  ForegroundIndex open_foreground(const Case& one) const {
    return ForegroundIndex(File::open(labels_entry(one, "foreground"), O_RDONLY));
  }

  const DataRoots roots_;
  const VolumeOptions options_;
  bool nifti_ = true;
  std::vector<Case> cases_;
};

}  // namespace

std::shared_ptr<const VolumeSet> open_volumes(const DataRoots& roots, const fs::path& folder,
                                              const VolumeOptions& options) {
  return std::make_shared<Volumes>(roots, folder, options);
}

}  // namespace traind
