#pragma once

#include <chrono>
#include <set>
#include <string>

#include "traind/v1/job.pb.h"

namespace traind::trainctl {

// The job's progress as one printable line of at most `columns`. To fit, it drops the bar first and then details.
std::string progress_bar(const v1::Job& job, size_t columns);

// Shows one job's changes on standard error: a bar on a terminal, else a line now and then. Each warning and validation
// is shown once.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void update(const v1::Job& job);

 private:
  void note_news(const v1::Job& job);

  std::set<std::string> warnings_;
  std::string waiting_note_;
  bool has_noted_data_wait_ = false;
  int validated_step_ = -1;
  std::chrono::steady_clock::time_point next_line_;
};

}  // namespace traind::trainctl
