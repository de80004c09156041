#include "worker/spec/catalog.h"

#include <fmt/format.h>

#include "engine/data/formats.h"
#include "worker/spec/array_defaults.h"
#include "worker/spec/feeds.h"
#include "worker/spec/fields.h"
#include "worker/spec/stand_in.h"
#include "worker/spec/task.h"
#include "worker/spec/volume_defaults.h"

namespace traind {
namespace {

constexpr int64_t kSyntheticClasses = 1000;
constexpr int64_t kSyntheticVoxelClasses = 3;

std::shared_ptr<const Dataset> synthetic_set(const v1::JobSpec& job, const Model& model, int64_t samples) {
  int64_t classes = model.fixed.classes > 0 ? model.fixed.classes : job.model().num_classes();
  if (classes == 0) classes = model.segments ? kSyntheticVoxelClasses : kSyntheticClasses;
  return make_synthetic(samples, classes, job.seed(), model.spatial_axes, model.segments);
}

Subset::Split split_by_name(const std::shared_ptr<const Dataset>& set, const v1::DataSpec& data) {
  std::vector<std::string> names(data.validation_list().begin(), data.validation_list().end());
  if (const auto* volumes = dynamic_cast<const VolumeSet*>(set.get())) {
    for (std::string& name : names) {
      if (const std::optional<int64_t> index = volumes->find(name)) name = set->name(*index);
    }
  }
  return about("data.validation_list", [&] { return Subset::split(set, names); });
}

}  // namespace

std::shared_ptr<const Dataset> Catalog::open_anew(const v1::DataSpec& data, const std::string& path) {
  const std::string& format = job_.data().format();
  if (format == "synthetic") return synthetic_set(job_, model_, data.samples());
  if (sources_.stand_in_data) return make_stand_in(job_, model_);
  if (format == "idx") return open_idx(sources_.roots, path);
  if (format == "npy") return open_npy(sources_.roots, path, npy_options(job_, model_));
  if (format == "image_folder") return open_image_folder(sources_.roots, path, classes_);
  VolumeOptions options = volume_options(job_, model_, data);
  options.cache = std::filesystem::path(sources_.folders.cache()) / "volumes";
  options.threads = cores_;
  options.class_names = classes_;
  return volumes_.emplace_back(open_volumes(sources_.roots, path, options));
}

std::shared_ptr<const Dataset> Catalog::open(const v1::DataSpec& data, const std::string& path) {
  std::string key = fmt::format("{:?} {}", path, data.samples());
  if (data.format() == "volumes") {
    for (const auto* numbers : {&data.spacing(), &data.clip(), &data.mean(), &data.std()}) {
      key += fmt::format(" [{}]", fmt::join(*numbers, " "));
    }
  }
  if (!sets_.contains(key)) sets_.emplace(key, open_anew(data, path));
  if (classes_.empty()) classes_ = sets_.at(key)->info().classes;
  return sets_.at(key);
}

Catalog::Sets Catalog::open(const v1::DataSpec& data) {
  const auto train = about("data.train", [&] { return open(data, data.train()); });
  if (data.has_validation()) {
    return {Subset(train), Subset(about("data.validation", [&] { return open(data, data.validation()); }))};
  }
  if (data.validation_fraction() == 0 && data.validation_list().empty()) return {Subset(train), std::nullopt};
  const std::string key = fmt::format("{} {} {} {:?}", fmt::ptr(train.get()), data.validation_fraction(),
                                      data.split_seed(), fmt::join(data.validation_list(), " "));
  if (!splits_.contains(key)) {
    splits_.emplace(key, data.validation_list().empty()
                             ? Subset::split(train, data.validation_fraction(), data.split_seed())
                             : split_by_name(train, data));
  }
  return {splits_.at(key).kept, splits_.at(key).held_out};
}

std::vector<const DatasetInfo*> Catalog::opened() const {
  std::vector<const DatasetInfo*> infos;
  infos.reserve(sets_.size());
  for (const auto& [key, set] : sets_) infos.push_back(&set->info());
  return infos;
}

int64_t Catalog::bytes() const {
  int64_t total = 0;
  for (const auto& [key, set] : sets_) total += set->bytes();
  for (const auto& [key, split] : splits_) total += split.kept.index_bytes() + split.held_out.index_bytes();
  return total;
}

}  // namespace traind
