#pragma once

#include "worker/checkpoint/initial_weights.h"

namespace traind {

// Throws a RemediableError if the checkpoint cannot be read.
void check_own_checkpoint(const std::filesystem::path& folder);

// Refuses data whose classes or samples are not those that the job's own checkpoint was trained on.
void check_same_data(const std::filesystem::path& folder, const Recipe& recipe);

// What an attempt starts from: the job's own checkpoint, else resume_from, else model.weights, else its seed.
class StartingPoint {
 public:
  // Refuses what does not fit the job. Reads no tensor. `recipe` must outlive this.
  StartingPoint(const Recipe& recipe, const Locations& locations, const StateTable& table);

  const Warnings& warnings() const { return warnings_; }
  const internal::Cursor& cursor() const { return cursor_; }
  // Those that an earlier attempt's tuner made.
  const std::map<std::string, std::string>& kernel_choices() const { return kernel_choices_; }

  // Fills all of `state`, a tensor at a time.
  void load(State& state) const;

 private:
  const Recipe& recipe_;
  std::filesystem::path own_checkpoint_;
  std::filesystem::path other_checkpoint_;
  std::optional<InitialWeights> weights_;
  Warnings warnings_;
  internal::Cursor cursor_;
  std::map<std::string, std::string> kernel_choices_;
};

}  // namespace traind
