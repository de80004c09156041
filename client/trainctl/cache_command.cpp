#include <fmt/format.h>

#include "base/text.h"
#include "client/trainctl/results.h"

namespace traind::trainctl {
namespace {

std::string describe_cache(const v1::Cache& cache) {
  Table totals;
  totals.add_field("limit", format_bytes(cache.limit_bytes()));
  totals.add_field("size", format_bytes(cache.bytes()));
  totals.add_field("in use", format_bytes(cache.in_use_bytes()));
  totals.add_field("fetched", format_bytes(cache.fetched_bytes()) + " from buckets, since the daemon started");
  Table kinds;
  kinds.add({"KIND", "ENTRIES", "SIZE", "IN USE", "HITS", "MISSES", "HIT RATE"});
  for (const v1::CachePart& part : cache.kinds()) {
    kinds.add({part.kind(), fmt::to_string(part.entries()), format_bytes(part.bytes()),
               format_bytes(part.in_use_bytes()), fmt::to_string(part.hits()), fmt::to_string(part.misses()),
               part.has_hit_rate() ? fmt::format("{:.1f}%", 100 * part.hit_rate()) : "-"});
  }
  return totals.to_string() + '\n' + kinds.to_string();
}

std::string describe_clearing(const v1::ClearedCache& cleared) {
  std::string text =
      fmt::format("removed {} {}, {}", cleared.removed_entries(), cleared.removed_entries() == 1 ? "entry" : "entries",
                  format_bytes(cleared.removed_bytes()));
  if (const int64_t held = cleared.cache().in_use_bytes(); held > 0) {
    text += fmt::format("; running jobs hold {}", format_bytes(held));
  }
  return text + '\n';
}

}  // namespace

ExitStatus cache(const Arguments& arguments) {
  Connection connection(arguments.location, Purpose::kQuery);
  if (arguments.cache_action.empty()) {
    const v1::Cache cache = connection.call([](const Client& client) { return client.cache(); });
    arguments.json ? print_json(cache) : print_result(describe_cache(cache));
    return kDone;
  }
  v1::ClearCacheRequest request;
  request.mutable_kinds()->Assign(arguments.cache_kinds.begin(), arguments.cache_kinds.end());
  const v1::ClearedCache cleared = connection.call([&](const Client& client) { return client.clear_cache(request); });
  arguments.json ? print_json(cleared) : print_result(describe_clearing(cleared));
  return kDone;
}

}  // namespace traind::trainctl
