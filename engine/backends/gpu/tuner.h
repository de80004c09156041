#pragma once

#include "engine/backends/gpu/exclusions.h"
#include "engine/backends/gpu/test_bench.h"

namespace traind::gpu {

// Chooses between our kernel and the vendor's libraries'. A launch gets the pinned choice, else the cached one, else
// the fastest candidate that agrees with our kernel. State is only ever read, so where it is all zero nothing can be
// checked, and our kernel is used. All that a tuner is given must outlive it.
//
// A candidate that fails or disagrees is excluded from that launch. One that hangs, crashes or spoils the context is
// excluded from its whole op, and the process must end: see RestartNeeded.
class Tuner {
 public:
  Tuner(BenchTools tools, const BackendOptions& options);

  // By launch, and ready to be captured; null for a collective. Overwrites any of the program's buffers but its state.
  std::vector<std::shared_ptr<Kernel>> choose(const Program& program, const std::vector<Addresses>& addresses);

  const Choices& choices() const { return choices_; }
  void pin(const Choices& choices) { choices_.insert(choices.begin(), choices.end()); }
  int64_t tuned_count() const { return tuned_count_; }
  int64_t wrong_count() const { return wrong_count_; }

 private:
  struct Contest;

  bool recall(Contest& contest);
  bool adopt(Contest& contest, const std::string& name);
  void race(Contest& contest, const Program& program);
  std::vector<Candidate> ask_libraries(Contest& contest, const Wanted& wanted);
  std::unique_ptr<Kernel> start(const Contest& contest, const Candidate& candidate);

  std::optional<Error> attempt(const Contest& contest, const std::string& suspect, const std::function<void()>& work);
  std::string exclude_from_op(const Contest& contest, const std::string& suspect, std::string_view reason) const;
  void exclude(Contest& contest, const std::string& name, const Error& error);
  bool is_excluded(Contest& contest, const std::string& name);
  void report(Contest& contest, const std::string& dropout);

  BenchTools tools_;
  const BackendOptions& options_;
  std::string identity_;
  DiskCache cache_;
  Exclusions exclusions_;
  Choices choices_;
  std::set<std::string> warned_of_;
  int64_t tuned_count_ = 0;
  int64_t wrong_count_ = 0;
};

}  // namespace traind::gpu
