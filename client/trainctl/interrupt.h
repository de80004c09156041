#pragma once

#include <stop_token>
#include <thread>

namespace traind::trainctl {

// While one exists, the first SIGINT or SIGTERM triggers token() instead of ending the process; a second one ends it.
// At most one may exist at a time.
class Interrupt {
 public:
  Interrupt();
  ~Interrupt();

  std::stop_token token() const { return source_.get_token(); }

 private:
  std::stop_source source_;
  std::thread relay_;
};

// Ends the process by the signal that an Interrupt caught, so that a calling shell script stops too.
[[noreturn]] void exit_as_interrupted();

}  // namespace traind::trainctl
