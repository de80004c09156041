#include "engine/backends/gpu/unit.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <set>

#include "embedded/fused.h"
#include "embedded/passes.h"
#include "embedded/prelude.h"
#include "embedded/radix.h"
#include "engine/backends/gpu/fused/pass_code.h"

namespace traind::gpu {

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string entry_name(std::string_view source) { return "kernel_" + digest(source); }

std::string assemble_unit(std::span<const std::string> sources, const DeviceInfo& device) {
  std::string unit = fmt::format("constexpr int kLanes = {}, kTickets = {};\n{}{}{}{}", device.lanes, kTickets,
                                 embedded::prelude, embedded::radix, embedded::fused, embedded::passes);
  for (const std::string_view source : std::set<std::string_view>(sources.begin(), sources.end())) {
    unit += fmt::format("#define KERNEL_NAME {0}\nnamespace in_{0} {{\n{1}\nEND_KERNEL\n}}\n#undef KERNEL_NAME\n",
                        entry_name(source), source);
  }
  return unit;
}

}  // namespace traind::gpu
