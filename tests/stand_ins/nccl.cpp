// NCCL's all-reduce between processes, through files in the stand-ins' folder.

#include <fcntl.h>
#include <nccl.h>
#include <sys/file.h>

#include <atomic>
#include <fstream>
#include <random>
#include <span>
#include <thread>

#include "tests/stand_ins/context.h"
#include "tests/stand_ins/settings.h"

namespace traind::stand_ins::nccl {
namespace {

namespace fs = std::filesystem;

class Communicator {
 public:
  Communicator(const std::string& id, int rank, int ranks) : folder_(folder() / id), rank_(rank), ranks_(ranks) {
    require(id.starts_with("nccl-") && fs::exists(folder_), "the id did not come from ncclGetUniqueId");
    require(rank >= 0 && rank < ranks && !fs::exists(sign_of(rank)), "rank {} of {} is taken, or cannot be", rank,
            ranks);
    const fs::path draft = sign_of(rank).string() + ".draft";
    sign_ = File::open(draft, O_RDWR | O_CREAT);
    ::flock(sign_.descriptor(), LOCK_EX);
    fs::rename(draft, sign_of(rank));
  }

  // Each call that does not block is in progress until it has been asked about twice, and connecting until all ranks
  // have come.
  ncclResult_t state() {
    if (has_lost_peer_) return ncclRemoteError;
    for (int rank = 0; rank < ranks_ && !is_connected_; ++rank) {
      if (!fs::exists(sign_of(rank))) return ncclInProgress;
    }
    is_connected_ = true;
    if (polls_left_ > 0) --polls_left_;
    return polls_left_ == 0 ? ncclSuccess : ncclInProgress;
  }

  void start_call() {
    expect_idle();
    polls_left_ = 2;
  }

  void expect_idle() const { require(is_connected_ && polls_left_ == 0, "an earlier call is still in progress"); }

  int64_t next_turn() { return turn_++; }

  void send(int64_t turn, std::span<const float> values, float weight) const {
    std::vector<float> weighted(values.size());
    std::ranges::transform(values, weighted.begin(), [&](float value) { return value * weight; });
    const fs::path draft = folder_ / fmt::format("draft-{}", rank_);
    for (int rank = 0; rank < ranks_; ++rank) {
      File::open(draft, O_WRONLY | O_CREAT | O_TRUNC).write(std::as_bytes(std::span(weighted)));
      fs::rename(draft, message(turn, rank_, rank));
    }
  }

  // As NCCL's kernel does, it waits for a lost peer until the communicator is aborted.
  void receive(int64_t turn, std::span<float> sums) {
    std::ranges::fill(sums, 0);
    for (int rank = 0; rank < ranks_; ++rank) {
      const fs::path path = message(turn, rank, rank_);
      for (bool had_gone = false; !fs::exists(path); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        if (is_aborted_) return;
        if (had_gone) has_lost_peer_ = true;
        had_gone = ::flock(File::open(sign_of(rank), O_RDONLY).descriptor(), LOCK_EX | LOCK_NB) == 0;
      }
      std::vector<float> values(sums.size());
      require(fs::file_size(path) == sums.size_bytes(), "the ranks give different counts");
      std::ifstream(path).read(reinterpret_cast<char*>(values.data()), std::ssize(values) * 4);
      std::ranges::transform(sums, values, sums.begin(), std::plus());
      fs::remove(path);
    }
  }

  void abort() {
    is_aborted_ = true;
    sign_ = {};
  }

  std::map<int, float> weights{{ncclSum, 1}};  // By operation.

 private:
  fs::path sign_of(int rank) const { return folder_ / fmt::format("rank-{}", rank); }
  fs::path message(int64_t turn, int from, int to) const { return folder_ / fmt::format("{}-{}-{}", turn, from, to); }

  fs::path folder_;
  int rank_;
  int ranks_;
  File sign_;  // Locked while this rank is there.
  int64_t turn_ = 0;
  int polls_left_ = 0;
  bool is_connected_ = false;
  std::atomic<bool> has_lost_peer_ = false;
  std::atomic<bool> is_aborted_ = false;
};

Handles<Communicator> communicators("communicator");

ncclResult_t answer(const char* function, const std::function<void()>& body, ncclResult_t success = ncclSuccess) {
  const std::optional<Failure> failure = attempt(function, body);
  if (!failure) return success;
  if (failure->cause == Cause::kMisuse) return ncclInvalidUsage;
  return failure->cause == Cause::kInjected ? ncclSystemError : ncclUnhandledCudaError;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "a peer has gone";
  return result == ncclInvalidUsage ? "invalid usage" : "unhandled error";
}

ncclResult_t ncclGetVersion(int* version) {
  return answer(__func__, [&] { *version = NCCL_VERSION_CODE; });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return answer(__func__, [&] {
    *id = {};
    fmt::format_to(id->internal, "nccl-{:x}", std::random_device()());
    fs::create_directory(folder() / id->internal);
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  const auto connect = [&] {
    require(config->size == sizeof *config, "the configuration did not come from NCCL_CONFIG_INITIALIZER");
    require(config->blocking == 0, "only communicators that do not block are modelled");
    current(Vendor::kNvidia).load_kernels_of("NCCL");
    communicators.add(handle, std::make_shared<Communicator>(id.internal, rank, ranks));
  };
  return answer(__func__, connect, ncclInProgress);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return answer(__func__, [&] { *state = communicators.find(handle)->state(); });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return answer(__func__, [&] { communicators.release(handle)->abort(); });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* operation, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t handle) {
  return answer(__func__, [&] {
    require(type == ncclFloat32 && residence == ncclScalarHostImmediate, "only a float on the host is modelled");
    const auto communicator = communicators.find(handle);
    communicator->expect_idle();
    *operation = static_cast<ncclRedOp_t>(ncclNumOps + communicator->weights.size());
    communicator->weights[*operation] = *static_cast<float*>(scalar);
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t handle, cudaStream_t stream_handle) {
  const auto queue = [&] {
    const auto communicator = communicators.find(handle);
    const auto stream = streams().find(stream_handle);
    require(type == ncclFloat32 && communicator->weights.contains(operation), "only sums of floats are modelled");
    communicator->start_call();
    const int64_t turn = communicator->next_turn();
    const auto bytes = static_cast<int64_t>(count * sizeof(float));
    const auto send = [=, weight = communicator->weights[operation]] {
      communicator->send(turn, {static_cast<const float*>(from), count}, weight);
    };
    const auto receive = [=] { communicator->receive(turn, {static_cast<float*>(to), count}); };
    // A GPU sends without its host's waiting for it, so a peer must not depend on that.
    Context& context = stream->context;
    context.queues().run_until(context.launch(*stream, {"an all-reduce", {{from, bytes, false}}, send}));
    context.launch(*stream, {"an all-reduce", {{to, bytes, true}}, receive});
  };
  return answer(__func__, queue, ncclInProgress);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace traind::stand_ins::nccl
