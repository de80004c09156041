#pragma once

#include <span>
#include <string>

#include "server/store/store.h"

// The log of events in the database. It outlasts the jobs and tokens that it names.
namespace traind {

// For each actor and action, this many calls are kept, and as many refusals. So nobody can push out another's events.
inline constexpr int kKeptEvents = 10'000;

struct EventRecord {
  v1::Event event;
  // Empty if the event has no job.
  std::string job_owner;
};

// Adds the events of one call, in one transaction.
void store_events(Store& store, std::span<const EventRecord> records, int kept = kKeptEvents);

// The filter's events with a sequence below `before`, newest first. Unless `reader` is empty, they are only that name's
// own and those of its jobs. The page token is the last one's sequence, if more follow.
v1::ListEventsResponse stored_events(const Store& store, const v1::ListEventsRequest& filter, const std::string& reader,
                                     int64_t before, int limit);

}  // namespace traind
