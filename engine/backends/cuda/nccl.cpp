#include "engine/backends/cuda/nccl.h"

#include <nccl.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/backends/cuda/imports.h"
#include "engine/backends/gpu/library_timeout.h"
#include "engine/collectives/ranks.h"

namespace traind::gpu::cuda {
namespace {

using namespace std::chrono_literals;

// Calls one of NCCL's non-blocking functions, and polls until it has completed or failed.
#define SETTLE(function, ...) settle(IMPORTED(function)(__VA_ARGS__), #function)

// NCCL's kernels wait for ever for a peer that has died, and the host waits for those kernels. So the communicator is
// non-blocking, and a thread watches it for errors and aborts it, which ends the kernels.
class Nccl final : public Communicator {
 public:
  Nccl(Ranks& ranks, cudaStream_t stream) : stream_(stream) {
    ncclUniqueId id{};
    if (ranks.rank() == 0) SETTLE(ncclGetUniqueId, &id);
    check();
    const std::vector<std::string> ids = ranks.gather({id.internal, sizeof id.internal});
    ids[0].copy(id.internal, sizeof id.internal);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    SETTLE(ncclCommInitRankConfig, &communicator_, ranks.count(), id, ranks.rank(), &config);
    check();
    if (auto weight = static_cast<float>(ranks.weight()); weight != 1) {
      SETTLE(ncclRedOpCreatePreMulSum, &operation_, &weight, ncclFloat32, ncclScalarHostImmediate, communicator_);
      check();
    }
    watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }

  ~Nccl() override {
    watcher_ = {};
    abort();
  }

  void sum(std::span<float> values) override {
    if (const std::scoped_lock lock(mutex_); failure_.empty()) {
      SETTLE(ncclAllReduce, values.data(), values.data(), values.size(), ncclFloat32, operation_, communicator_,
             stream_);
    }
    check();
  }

  void check() override {
    const std::scoped_lock lock(mutex_);
    if (failure_.empty()) return;
    throw DeviceError(failure_ + "; with NCCL_DEBUG=WARN in the daemon's environment, the job's log says more");
  }

 private:
  ncclResult_t state() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = IMPORTED(ncclCommGetAsyncError)(communicator_, &state);
    return asked == ncclSuccess ? state : asked;
  }

  // A call that is in progress has not yet put its work on the stream.
  void settle(ncclResult_t result, std::string_view call) {
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    const bool is_polled = result == ncclInProgress;
    for (; result == ncclInProgress && std::chrono::steady_clock::now() < deadline; result = state()) {
      std::this_thread::yield();
    }
    if (result == ncclSuccess) return;
    failure_ = result == ncclInProgress
                   ? fmt::format("{} did not finish in {} s", call, timeout_.count())
                   : fmt::format("{} failed{}: {}", call, is_polled ? ", says ncclCommGetAsyncError" : "",
                                 IMPORTED(ncclGetErrorString)(result));
    abort();
  }

  // Unlike destroying the communicator, aborting it waits for no peer.
  void abort() { const OWNED_IMPORTED(ncclComm_t, ncclCommAbort) doomed(std::exchange(communicator_, nullptr)); }

  void watch(const std::stop_token& stop) {
    std::condition_variable_any never;
    std::unique_lock lock(mutex_);
    while (!never.wait_for(lock, stop, 100ms, [&] { return stop.stop_requested() || !failure_.empty(); })) {
      settle(state(), "ncclCommGetAsyncError");
    }
  }

  const std::chrono::seconds timeout_ = library_timeout();
  cudaStream_t stream_;
  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;  // Null again once it has been aborted.
  ncclRedOp_t operation_ = ncclSum;
  std::string failure_;
  std::jthread watcher_;
};

}  // namespace

std::string load_nccl() {
  // With run-time connection, NCCL takes memory for each algorithm at its first use, in the middle of a step.
  ::setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
  open_library("libnccl.so.2");
  int version = 0;
  if (IMPORTED(ncclGetVersion)(&version) != ncclSuccess) throw DeviceError("ncclGetVersion failed; install NCCL again");
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::unique_ptr<Communicator> connect_nccl(Ranks& ranks, cudaStream_t stream) {
  std::string own_problem;
  try {
    load_nccl();
  } catch (const Error& error) {
    own_problem = error.what();
  }
  for (const std::string& problem : ranks.gather(own_problem)) {
    if (!problem.empty()) fail(ErrorCode::kUnimplemented, "NCCL cannot be used: {}", problem);
  }
  return std::make_unique<Nccl>(ranks, stream);
}

}  // namespace traind::gpu::cuda
