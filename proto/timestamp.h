#pragma once

#include <google/protobuf/util/time_util.h>

#include <chrono>

namespace traind {

inline google::protobuf::Timestamp to_timestamp(std::chrono::sys_time<std::chrono::nanoseconds> time) {
  return google::protobuf::util::TimeUtil::NanosecondsToTimestamp(time.time_since_epoch().count());
}

// Protobuf's GetCurrentTime has whole seconds, which cannot put short jobs in order.
inline google::protobuf::Timestamp timestamp_now() { return to_timestamp(std::chrono::system_clock::now()); }

}  // namespace traind
