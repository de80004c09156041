#include "engine/backends/gpu/transfers.h"

#include <cstring>

namespace traind::gpu {

void Transfers::upload(std::span<const std::byte> from, std::byte* to) {
  for (int64_t begin = 0; begin < std::ssize(from); begin += kTransferBytes) {
    const int64_t bytes = std::min(kTransferBytes, std::ssize(from) - begin);
    std::memcpy(pinned_.get(), &from[begin], bytes);
    driver_.copy(Stream::kCompute, pinned_.get(), to + begin, bytes);
    finish();
  }
}

void Transfers::download(const std::byte* from, std::span<std::byte> to) {
  for (int64_t begin = 0; begin < std::ssize(to); begin += kTransferBytes) {
    const int64_t bytes = std::min(kTransferBytes, std::ssize(to) - begin);
    driver_.copy(Stream::kCompute, from + begin, pinned_.get(), bytes);
    finish();
    std::memcpy(&to[begin], pinned_.get(), bytes);
  }
}

void Transfers::finish() {
  done_->record(Stream::kCompute);
  done_->wait();
}

}  // namespace traind::gpu
