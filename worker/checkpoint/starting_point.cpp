#include "worker/checkpoint/starting_point.h"

#include "worker/checkpoint/checkpoint.h"
#include "worker/link/reporter.h"

namespace traind {
namespace {

template <typename Read>
void read_own(const std::filesystem::path& folder, Read read) {
  try {
    about(fmt::format("cannot go on from {}", folder.string()), read);
  } catch (const Error& error) {
    const bool is_damaged = error.code() == ErrorCode::kInvalidArgument || error.code() == ErrorCode::kDataLoss;
    if (!is_damaged) throw;
    throw RemediableError(error, internal::Failure::CAUSE_DAMAGED_CHECKPOINT);
  }
}

}  // namespace

void check_own_checkpoint(const std::filesystem::path& folder) {
  read_own(folder, [&] {
    read_manifest(folder);
    open_checkpoint_weights(kModelFile, folder);
  });
}

void check_same_data(const std::filesystem::path& folder, const Recipe& recipe) {
  check_classes(read_manifest(folder), recipe);
  read_own(folder, [&] { check_samples(folder, recipe); });
}

StartingPoint::StartingPoint(const Recipe& recipe, const Locations& locations, const StateTable& table)
    : recipe_(recipe), own_checkpoint_(locations.own_checkpoint) {
  if (!own_checkpoint_.empty()) {
    const internal::Manifest manifest = read_manifest(own_checkpoint_);
    cursor_ = manifest.cursor();
    kernel_choices_.insert(manifest.kernel_choices().begin(), manifest.kernel_choices().end());
  } else if (recipe.spec.has_resume_from()) {
    other_checkpoint_ = locations.folders.resume_from();
    cursor_ = resume_from_cursor(other_checkpoint_, recipe, table, warnings_);
    const internal::Manifest manifest = read_manifest(other_checkpoint_);
    kernel_choices_.insert(manifest.kernel_choices().begin(), manifest.kernel_choices().end());
  } else if (recipe.spec.model().has_weights()) {
    warnings_ = weights_.emplace(recipe, table).warnings();
  }
}

void StartingPoint::load(State& state) const {
  if (!own_checkpoint_.empty()) return read_own(own_checkpoint_, [&] { read_state(own_checkpoint_, state); });
  state.initialize(recipe_.spec.seed());
  if (weights_) weights_->load(state);
  if (!other_checkpoint_.empty()) about("resume_from", [&] { read_state(other_checkpoint_, state); });
}

}  // namespace traind
