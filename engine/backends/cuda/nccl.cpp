#include "engine/backends/cuda/nccl.h"

#include <dlfcn.h>
#include <nccl.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "engine/collectives/ranks.h"

namespace traind::gpu::cuda {
namespace {

using namespace std::chrono_literals;

// The library's functions. It is never unloaded.
class Library {
 private:
  static void* open() {
    // Otherwise it takes memory for each algorithm at its first use, in the middle of a step.
    ::setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe): no thread reads it now.
    void* handle = ::dlopen("libnccl.so.2", RTLD_NOW);
    if (handle != nullptr) return handle;
    fail(ErrorCode::kFailedPrecondition, "a job on several GPUs needs NCCL; install libnccl.so.2 ({})",
         ::dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps it for each thread.
  }

  template <typename Function>
  Function* find(const char* name) const {
    void* function = ::dlsym(handle_, name);
    if (function == nullptr) fail(ErrorCode::kFailedPrecondition, "libnccl.so.2 lacks {}; update it", name);
    return reinterpret_cast<Function*>(function);
  }

  void* handle_ = open();

 public:
#define TRAIND_NCCL(member, name) decltype(name)* const member = find<decltype(name)>(#name)
  TRAIND_NCCL(get_unique_id, ncclGetUniqueId);
  TRAIND_NCCL(init_rank, ncclCommInitRankConfig);
  TRAIND_NCCL(all_reduce, ncclAllReduce);
  TRAIND_NCCL(async_error, ncclCommGetAsyncError);
  TRAIND_NCCL(abort, ncclCommAbort);
  TRAIND_NCCL(error_string, ncclGetErrorString);
#undef TRAIND_NCCL
};

// NCCL's kernels wait for ever for a peer that has gone, and the host for them. So the communicator never blocks, and a
// thread watches it for errors and aborts it, which ends those kernels.
class Nccl final : public Communicator {
 public:
  Nccl(Ranks& ranks, cudaStream_t stream) : stream_(stream) {
    ncclUniqueId id{};
    if (ranks.rank() == 0) settle(library_.get_unique_id(&id));
    check();
    const std::vector<std::string> ids = ranks.gather({id.internal, sizeof id.internal});
    ids[0].copy(id.internal, sizeof id.internal);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    settle(library_.init_rank(&communicator_, ranks.count(), id, ranks.rank(), &config));
    check();
    watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }

  // Unlike destroying it, this waits for no peer.
  ~Nccl() override {
    watcher_ = {};
    if (communicator_ != nullptr) library_.abort(communicator_);
  }

  void sum(std::span<float> values) override {
    if (const std::scoped_lock lock(mutex_); failure_ == ncclSuccess) {
      settle(library_.all_reduce(values.data(), values.data(), values.size(), ncclFloat32, ncclSum, communicator_,
                                 stream_));
    }
    check();
  }

  void check() override {
    const std::scoped_lock lock(mutex_);
    if (failure_ == ncclSuccess) return;
    const bool may_pass = failure_ == ncclSystemError || failure_ == ncclRemoteError;
    fail(may_pass ? ErrorCode::kUnavailable : ErrorCode::kInternal,
         "NCCL failed: {}; with NCCL_DEBUG=WARN in the daemon's environment, the job's log says more",
         library_.error_string(failure_));
  }

 private:
  ncclResult_t state() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = library_.async_error(communicator_, &state);
    return asked == ncclSuccess ? state : asked;
  }

  // A call that is in progress has not yet put its work on the stream.
  void settle(ncclResult_t result) {
    for (; result == ncclInProgress; result = state()) std::this_thread::yield();
    failure_ = result;
    if (result != ncclSuccess && communicator_ != nullptr) library_.abort(std::exchange(communicator_, nullptr));
  }

  void watch(const std::stop_token& stop) {
    std::condition_variable_any never;
    std::unique_lock lock(mutex_);
    while (!never.wait_for(lock, stop, 100ms, [&] { return stop.stop_requested() || failure_ != ncclSuccess; })) {
      settle(state());
    }
  }

  const Library library_;
  cudaStream_t stream_;
  std::mutex mutex_;
  ncclComm_t communicator_ = nullptr;  // Null again once it has been aborted.
  ncclResult_t failure_ = ncclSuccess;
  std::jthread watcher_;
};

}  // namespace

std::unique_ptr<Communicator> connect_nccl(Ranks& ranks, cudaStream_t stream) {
  return std::make_unique<Nccl>(ranks, stream);
}

}  // namespace traind::gpu::cuda
