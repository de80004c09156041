#pragma once

#include "server/launcher/launcher.h"
#include "server/launcher/switchboard.h"

namespace traind {

// The processes of one launch, wherever they run. Destroying it ends them.
class Processes {
 public:
  virtual ~Processes() = default;

  // Why they have not been started yet, if they have not.
  virtual std::optional<std::string> delay() { return std::nullopt; }

  // Thread-safe, and does not wait.
  virtual void kill() = 0;

  // As in Worker.
  virtual int64_t resident_bytes() const { return 0; }
  virtual void set_stopped(bool /*stopped*/) {}

  struct Fate {
    std::string end;  // "exited with status 1".
    std::string last_words;
  };

  // Gives them a moment to exit, then kills them. Returns how that rank went. Throws what another attempt would not
  // mend.
  virtual Fate wait(int rank) = 0;
};

// Makes one Worker of all ranks. When one fails, dies or hangs, all are ended, and the one that is to blame is named.
// `hang_timeout` is a Watchdog's.
std::unique_ptr<Worker> make_gang(std::shared_ptr<Switchboard> board, std::unique_ptr<Processes> processes,
                                  std::chrono::milliseconds hang_timeout);

// Keeps the end of what a process prints, in whole lines if it can.
void keep_last_words(std::string& words, std::string_view printed);

}  // namespace traind
