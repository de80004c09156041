#include "worker/artifacts/lineage.h"

#include <algorithm>

#include "base/error.h"
#include "worker/artifacts/manifest.h"

namespace traind {
namespace {

// Empty for a file that is to be skipped.
std::optional<uint64_t> hash_if_readable(const Dataset& dataset, int64_t chunk) {
  try {
    return dataset.hash_chunk(chunk);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDataLoss) throw;
    return std::nullopt;
  }
}

// Whether a set at another path is this one, moved or copied: then one of its first chunks is the same.
bool looks_the_same(const Inventory::Match& match, const Dataset& dataset, int& tries_left) {
  if (!match.now || *match.now >= dataset.fingerprints().size() || match.chunk.xxh3() == 0) return false;
  return dataset.fingerprints().get(*match.now).stamp.bytes == match.chunk.bytes() && tries_left-- > 0 &&
         hash_if_readable(dataset, *match.now) == match.chunk.xxh3();
}

}  // namespace

Lineage::Lineage(const std::filesystem::path& checkpoint, const UsedSet& set)
    : dataset_(*set.dataset), is_known_(dataset_.info().samples), is_trained_(dataset_.info().samples) {
  const internal::Manifest manifest = read_manifest(checkpoint);
  // A job of no steps has held out only what its own weights had not seen.
  if (manifest.cursor().step() == 0 && !manifest.spec().model().weights().starts_with("job://")) return;
  if (const std::optional<Inventory> inventory = Inventory::of(checkpoint)) {
    read(*inventory, set.path);
  } else if (manifest.spec().data().train() == set.path) {
    infer(checkpoint, manifest.spec().data());
  }
}

void Lineage::read(const Inventory& inventory, const std::string& path) {
  const auto has_trained = [](const internal::InventorySet& set) { return !set.trained().empty(); };
  std::set<std::string> same_sets{path};
  int tries_left = 16;
  inventory.match(dataset_, has_trained, [&](const Inventory::Match& match) {
    if (!same_sets.contains(match.set.path()) && looks_the_same(match, dataset_, tries_left)) {
      same_sets.insert(match.set.path());
    }
  });
  inventory.match(dataset_, has_trained, [&](const Inventory::Match& match) {
    if (match.now && same_sets.contains(match.set.path())) {
      match.copy_bits(match.set.trained(), dataset_, is_trained_);
      is_known_[*match.now * dataset_.info().samples_per_chunk] = true;
    }
    if (match.set.samples_per_chunk() == 1 && match.chunk.xxh3() != 0 && match.has_bit(match.set.trained())) {
      contents_.emplace_back(match.chunk.bytes(), match.chunk.xxh3());
    }
  });
  std::ranges::sort(contents_);
}

// Without an inventory, the split was by position. That can be made again while the samples are the same; once they are
// not, any of them may have been trained on.
void Lineage::infer(const std::filesystem::path& checkpoint, const v1::DataSpec& earlier) {
  if (earlier.validation_fraction() > 0 && had_same_names(checkpoint, dataset_)) {
    is_trained_ = hold_out_by_position(dataset_.info().samples, earlier.validation_fraction(), earlier.split_seed());
  }
  is_trained_.flip();
}

bool Lineage::was_trained_on(int64_t index) const {
  if (is_trained_[index]) return true;
  if (is_known_[index] || dataset_.info().samples_per_chunk > 1 || index >= dataset_.fingerprints().size())
    return false;
  const auto same_size = std::ranges::equal_range(contents_, dataset_.fingerprints().get(index).stamp.bytes, {},
                                                  &std::pair<int64_t, uint64_t>::first);
  return !same_size.empty() && std::ranges::binary_search(same_size, hash_if_readable(dataset_, index).value_or(0), {},
                                                          &std::pair<int64_t, uint64_t>::second);
}

// As the list grew, its old copy was held too.
int64_t Lineage::bytes() const { return 2 * contents_.size() * sizeof(contents_[0]); }

}  // namespace traind
