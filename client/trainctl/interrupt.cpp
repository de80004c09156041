#include "client/trainctl/interrupt.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>

namespace traind::trainctl {
namespace {

// A signal handler may post a semaphore but not run stop callbacks, so a thread relays the one to the other.
sem_t wake_relay;
std::atomic<int> caught_signal = 0;

void handle_with(void (*handler)(int)) {
  std::signal(SIGINT, handler);
  std::signal(SIGTERM, handler);
}

void on_signal(int signal) {
  handle_with(SIG_DFL);
  caught_signal = signal;
  sem_post(&wake_relay);
}

}  // namespace

Interrupt::Interrupt() {
  sem_init(&wake_relay, 0, 0);
  relay_ = std::thread([this] {
    TEMP_FAILURE_RETRY(sem_wait(&wake_relay));
    source_.request_stop();
  });
  handle_with(on_signal);
}

Interrupt::~Interrupt() {
  handle_with(SIG_DFL);
  sem_post(&wake_relay);
  relay_.join();
}

void exit_as_interrupted() {
  std::raise(caught_signal);
  std::_Exit(128 + caught_signal);
}

}  // namespace traind::trainctl
