#include "worker/device/reserve.h"

#include <fmt/core.h>

#include "base/text.h"

namespace traind {
namespace {

constexpr int64_t kBytesPerKernel = 64 << 10;

std::string name_of(KeptReserve::Part part) { return part == &GpuReserve::library_bytes ? "libraries" : "exchange"; }

}  // namespace

int64_t GpuReserve::total(int64_t kernels, int ranks) const {
  return fixed_bytes.value_or(context_bytes + library_bytes + kernels * kBytesPerKernel +
                              (ranks > 1 ? exchange_bytes : 0));
}

std::filesystem::path gpu_cache_folder(const std::filesystem::path& cache) {
  return cache.empty() ? cache : cache / "gpu";
}

KeptReserve::KeptReserve(const v1::Gpu& gpu, const std::filesystem::path& cache)
    : cache_(gpu_cache_folder(cache), "reserves"), key_(gpu.model() + "\n" + gpu.driver()) {
  for (const v1::Library& library : gpu.libraries()) key_ += fmt::format("\n{} {}", library.name(), library.version());
  for (const std::string& feature : gpu.disabled()) key_ += "\nno " + feature;

  if (const int64_t context = gpu.context_bytes() > 0 ? gpu.context_bytes() : find("context"); context > 0) {
    reserve_.context_bytes = context;
  }
  for (const Part part : {&GpuReserve::library_bytes, &GpuReserve::exchange_bytes}) {
    reserve_.*part = std::max(reserve_.*part, find(name_of(part)));
  }
  if (gpu.has_reserve_bytes()) reserve_.fixed_bytes = gpu.reserve_bytes();
}

void KeptReserve::keep_context(int64_t bytes) const { store("context", bytes); }

bool KeptReserve::note_excess(Part part, std::string_view occasion, int64_t excess) const {
  const std::string unconfirmed = fmt::format("unconfirmed {} {}", name_of(part), occasion);
  const int64_t last = find(unconfirmed);
  const int64_t now = excess > 0 ? reserve_.*part + excess : 0;
  const int64_t agreed = std::min(last, now);
  if (last > 0 || now > 0) store(unconfirmed, agreed > 0 ? 0 : now);
  if (agreed > 0) store(name_of(part), agreed + agreed / 8);  // The next job's model loads other kernels.
  return agreed > 0;
}

int64_t KeptReserve::find(std::string_view name) const {
  return parse_count(cache_.find(fmt::format("{}\n{}", key_, name)).value_or("")).value_or(0);
}

void KeptReserve::store(std::string_view name, int64_t bytes) const {
  cache_.store(fmt::format("{}\n{}", key_, name), std::to_string(bytes));
}

}  // namespace traind
