#include "worker/spec/catalog.h"

#include "engine/data/formats.h"
#include "worker/spec/fields.h"

namespace traind {
namespace {

constexpr int64_t kSyntheticClasses = 1000;

}  // namespace

std::shared_ptr<const Dataset> Catalog::open_once(const std::string& path, int64_t samples) {
  if (const auto known = sets_.find({path, samples}); known != sets_.end()) return known->second;
  const std::string& format = job_.data().format();
  std::shared_ptr<const Dataset> set;
  if (format == "idx") {
    set = open_idx(roots_, path);
  } else if (format == "npy") {
    set = open_npy(roots_, path);
  } else if (format == "synthetic") {
    const v1::ModelSpec& model = job_.model();
    set = make_synthetic(samples, model.has_num_classes() ? model.num_classes() : kSyntheticClasses, job_.seed());
  } else {
    set = open_image_folder(roots_, path, classes_);
    classes_ = set->info().classes;
  }
  return sets_[{path, samples}] = set;
}

Catalog::Sets Catalog::open(const v1::DataSpec& data, const std::string& prefix) {
  const auto train = about(prefix + "train", [&] { return open_once(data.train(), data.samples()); });
  if (data.has_validation()) {
    return {Subset(train), Subset(about(prefix + "validation", [&] { return open_once(data.validation(), 0); }))};
  }
  if (data.validation_fraction() == 0) return {Subset(train), std::nullopt};
  const std::tuple key(train.get(), data.validation_fraction(), data.split_seed());
  if (!splits_.contains(key)) splits_.emplace(key, Subset::split(train, data.validation_fraction(), data.split_seed()));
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
