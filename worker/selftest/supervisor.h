#pragma once

// Runs checks so that one that crashes, hangs or ruins the device's context fails alone.

#include <chrono>
#include <functional>
#include <span>
#include <string>

namespace traind::selftest {

enum class Verdict : char { kPassed, kSkipped, kFailed };

struct Outcome {
  Verdict verdict = Verdict::kPassed;
  std::string detail;
};

// A check fails by returning kFailed or by throwing.
struct Check {
  std::string name;
  std::function<Outcome()> run;
};

using Listener = std::function<void(const Check& check, const Outcome& outcome)>;

// Runs the checks in order in a forked child, which is replaced after each failure. So the calling process must have
// started no thread and opened no device. `listener` is called in the calling process.
void run_in_children(std::span<const Check> checks, std::chrono::seconds limit_each, const Listener& listener);

void run_in_this_process(std::span<const Check> checks, const Listener& listener);

}  // namespace traind::selftest
