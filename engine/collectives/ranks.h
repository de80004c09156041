#pragma once

#include <span>
#include <string>
#include <vector>

namespace traind {

// The processes that train one job together, as one of them sees them. All must make the same calls in the same order,
// one at a time, and each call waits for the others. Losing one of them throws kUnavailable.
class Ranks {
 public:
  virtual ~Ranks() = default;

  // From 0.
  virtual int rank() const = 0;
  virtual int count() const = 0;

  // How many ranks with the same values each one stands for in a sum. The self-test has two, so that a sum changes
  // something even on a machine with one device.
  virtual int weight() const { return 1; }

  // Replaces each value by its sum over the ranks. All get the same bits, which depend only on the ranks' values.
  virtual void sum(std::span<float> values) = 0;

  // Every rank's bytes, by rank.
  virtual std::vector<std::string> gather(const std::string& own) = 0;
};

}  // namespace traind
