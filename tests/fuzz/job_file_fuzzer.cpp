// An input is a job file and, after a form feed, what `--set` is given.

#include "proto/job_file.h"
#include "proto/json.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  const size_t feed = input.find('\f');
  v1::JobSpec spec = parse_job_file(input.substr(0, feed));
  if (feed != std::string_view::npos) override_field(spec, input.substr(feed + 1));
  require([&] { return parse_job_file(to_json(spec)).DebugString() == spec.DebugString(); });
}
