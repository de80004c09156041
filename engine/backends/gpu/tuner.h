#pragma once

#include "engine/backends/gpu/exclusions.h"
#include "engine/backends/gpu/test_bench.h"

namespace traind::gpu {

// Chooses between our plain kernel and the candidates: our kernel on matrix instructions, and the vendor's libraries'.
// A launch gets the pinned choice, else the cached one, else the fastest candidate that agrees with the plain kernel.
// State ends as it began. All that a tuner is given must outlive it.
//
// A product with fused passes has two choices. Its product is tuned as a launch of its own. The winner of that, with a
// kernel for each pass, is then raced against our kernel that carries the passes.
//
// A candidate that fails or disagrees is excluded from that launch. One that hangs, crashes or corrupts the context is
// excluded from its whole op, and the process must end: see RestartNeeded.
class Tuner {
 public:
  Tuner(BenchTools tools, const Target& target, const BackendOptions& options);

  // Returns a kernel for each launch, ready to be captured; null for a collective. May overwrite any of the program's
  // buffers but its state.
  std::vector<std::shared_ptr<Kernel>> choose(const Program& program, const std::vector<Addresses>& addresses);

  // Compiles the launches' kernels on matrix instructions in batches, as choose() would for one program.
  void compile_matrix_kernels(std::span<const Launch* const> launches);

  const Choices& choices() const { return choices_; }
  void pin(const Choices& choices) { choices_.insert(choices.begin(), choices.end()); }
  int64_t tuned_count() const { return tuned_count_; }
  int64_t wrong_count() const { return wrong_count_; }

 private:
  struct Tuning;
  using Tunings = std::map<std::string, Tuning>;  // By signature.

  Tuning& tuning_for(Tunings& tunings, const Launch& launch, const Addresses& addresses, int64_t workspace_bytes);
  void decide(Tunings& tunings, const Program& program);
  std::unique_ptr<Kernel> default_kernel(const Tuning& tuning);
  std::optional<Recipe> matrix_recipe_for(const Launch& launch) const;
  void compile_in_batches(const std::vector<const Recipe*>& recipes);
  bool recall(Tuning& tuning);
  void give_up_pinned(Tuning& tuning);
  bool adopt(Tuning& tuning, const std::string& name);
  void benchmark(Tuning& tuning, const Program& program);
  void confirm_pinned(Tuning& tuning, TestBench& bench);
  void race(Tuning& tuning, TestBench& bench);
  std::unique_ptr<Kernel> start_checked(const Tuning& tuning, TestBench& bench, const Candidate& candidate);
  std::vector<Candidate> candidates_for(Tuning& tuning, const Wanted& wanted);
  std::unique_ptr<Kernel> start(const Tuning& tuning, const Candidate& candidate);

  std::optional<Error> attempt(const Tuning& tuning, const std::string& suspect, const std::function<void()>& work);
  std::string exclude_from_op(const Tuning& tuning, const std::string& suspect, std::string_view reason) const;
  void exclude(Tuning& tuning, const std::string& name, const Error& error);
  bool is_excluded(Tuning& tuning, const std::string& name);
  void report(Tuning& tuning, const std::string& rejection);

  BenchTools tools_;
  const Target& target_;
  const BackendOptions& options_;
  std::string identity_;
  std::string matrix_name_;  // Names the architecture, as the bits depend on it.
  DiskCache cache_;
  Exclusions exclusions_;
  Choices choices_;
  std::set<std::string> checked_;  // The signatures whose matrix kernel has passed its check in this process.
  std::set<std::string> warned_of_;
  int64_t tuned_count_ = 0;
  int64_t wrong_count_ = 0;
};

}  // namespace traind::gpu
