#include <fmt/format.h>
#include <google/protobuf/struct.pb.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "client/trainctl/terminal.h"
#include "client/trainctl/views.h"
#include "proto/json.h"

namespace traind::trainctl {
namespace {

constexpr size_t kMostOpColumns = 48;

struct Cost {
  double seconds = 0;
  double flops = 0;
  int64_t bytes = 0;
  int kernels = 0;

  void add(const v1::KernelProfile& kernel) {
    seconds += kernel.seconds();
    flops += kernel.flops();
    bytes += kernel.bytes();
    ++kernels;
  }
};

std::vector<std::string> heading(const char* first, const char* second) {
  return {first, second, "MS", "SHARE", "GFLOP/S", "BYTES", "GB/S"};
}

std::vector<std::string> row(const std::string& first, const std::string& second, const Cost& cost, const Cost& whole) {
  const auto billions_a_second = [&](double amount) {
    return amount > 0 && cost.seconds > 0 ? fmt::format("{:.1f}", amount / cost.seconds / 1e9) : "-";
  };
  return {fit(printable(first), kMostOpColumns),
          fit(printable(second), kMostOpColumns),
          fmt::format("{:.3f}", cost.seconds * 1e3),
          fmt::format("{:.1f}%", whole.seconds > 0 ? 100 * cost.seconds / whole.seconds : 0),
          billions_a_second(cost.flops),
          format_bytes(cost.bytes),
          billions_a_second(static_cast<double>(cost.bytes))};
}

}  // namespace

std::string describe(const v1::Profile& profile) {
  Cost whole;
  std::map<std::string, Cost> by_op;
  for (const v1::KernelProfile& kernel : profile.kernels()) {
    whole.add(kernel);
    by_op[kernel.op()].add(kernel);
  }
  Table kernels;
  kernels.add(heading("LAYER", "OP"));
  for (const v1::KernelProfile& kernel : profile.kernels()) {
    Cost cost;
    cost.add(kernel);
    kernels.add(row(kernel.layer().empty() ? "-" : kernel.layer(), kernel.op(), cost, whole));
  }
  std::vector<std::pair<std::string, Cost>> ranked(by_op.begin(), by_op.end());
  std::ranges::sort(ranked, std::greater(), [](const auto& entry) { return entry.second.seconds; });
  Table ops;
  ops.add(heading("OP", "KERNELS"));
  for (const auto& [op, cost] : ranked) ops.add(row(op, std::to_string(cost.kernels), cost, whole));
  ops.add(row("all", std::to_string(whole.kernels), whole, whole));
  const std::string size = profile.shape().empty() ? "" : fmt::format("size {}, ", fmt::join(profile.shape(), "x"));
  return fmt::format("{}\n{}\nA step of phase {} ({}batch {}) took {:.1f} ms on {}.\n", kernels.to_string(),
                     ops.to_string(), profile.phase(), size, profile.batch(), profile.step_seconds() * 1e3,
                     printable(profile.device()));
}

std::string chrome_trace(const v1::Profile& profile) {
  google::protobuf::Struct frame;
  (*frame.mutable_fields())["traceEvents"].mutable_list_value();
  std::string text;
  JsonStream trace(frame, [&](std::string_view piece) { text += piece; });
  double microseconds = 0;
  for (const v1::KernelProfile& kernel : profile.kernels()) {
    google::protobuf::Struct object;
    auto& event = *object.mutable_fields();
    event["name"].set_string_value(kernel.layer().empty() ? kernel.op() : kernel.layer() + " " + kernel.op());
    event["cat"].set_string_value(kernel.op());
    event["ph"].set_string_value("X");
    event["pid"].set_number_value(1);
    event["tid"].set_number_value(1);
    event["ts"].set_number_value(microseconds);
    event["dur"].set_number_value(kernel.seconds() * 1e6);
    auto& details = *event["args"].mutable_struct_value()->mutable_fields();
    details["flops"].set_number_value(kernel.flops());
    details["bytes"].set_number_value(static_cast<double>(kernel.bytes()));
    trace.add("traceEvents", object);
    microseconds += kernel.seconds() * 1e6;
  }
  trace.finish();
  return text;
}

}  // namespace traind::trainctl
