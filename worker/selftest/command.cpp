#include "worker/selftest/command.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "base/device_name.h"
#include "base/error.h"
#include "base/scratch_folder.h"
#include "base/text.h"
#include "engine/backends/gpu/platform.h"
#include "worker/config/records.h"
#include "worker/device/probe.h"
#include "worker/selftest/checks.h"

namespace traind::selftest {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBadUsage = 2;

struct Flags {
  Suite::Options suite;
  std::string described;
  std::string held;
  std::vector<std::string> disabled;
  std::vector<std::string> filters;
  int timeout_seconds = 300;
  bool no_fork = false;
  bool prints_records = false;
};

void declare_flags(CLI::App& app, Flags& flags) {
  app.set_version_flag("--version", "traind-worker " TRAIND_VERSION);
  CLI::App& modes = *app.add_option_group("Modes")->require_option(1);
  modes.add_option("--selftest", flags.suite.device, "Check this device: cpu, cuda:N or hip:N")->type_name("DEVICE");
  modes.add_option("--describe", flags.described, "Print this GPU's properties as JSON")->type_name("DEVICE");
  modes.add_flag("--records", flags.prints_records, "Print the tasks and the data formats as JSON");
  modes.add_option("--hold", flags.held)->group("");
  app.add_option("--gpu-disable", flags.disabled, "Do without these, to find which is at fault")
      ->type_name("WHAT,...")
      ->delimiter(',')
      ->check(CLI::IsMember(kGpuFeatures));
  app.add_option("--filter", flags.filters,
                 "Run only the checks whose names contain one of these, and a GPU's libraries");
  app.add_flag("--small", flags.suite.small, "For a memory checker: one model, and one allocation for each tensor");
  CLI::Option* no_fork =
      app.add_flag("--no-fork", flags.no_fork, "For a debugger or a memory checker: a crash then ends the run");
  app.add_option("--timeout", flags.timeout_seconds, "Fail a check that takes longer")
      ->type_name("SECONDS")
      ->check(CLI::Range(1, 86400))
      ->capture_default_str()
      ->excludes(no_fork);
  app.footer(
      "The exit status is 0 if no check failed, 1 if one did or the device is not there, and 2 for bad usage.\n\n"
      "Examples:\n"
      "  traind-worker --selftest cuda:0\n"
      "  traind-worker --selftest cuda:0 --filter 'bf16 op conv'\n"
      "  compute-sanitizer traind-worker --selftest cuda:0 --small --no-fork");
}

std::vector<Check> filtered(std::vector<Check> checks, const std::vector<std::string>& filters) {
  const auto matches = [](const Check& check, const std::string& filter) {
    return check.name.find(filter) != std::string::npos;
  };
  for (const std::string& filter : filters) {
    if (std::ranges::none_of(checks, [&](const Check& check) { return matches(check, filter); })) {
      refuse("no check's name contains {:?}; names are like {:?} and {:?}", filter, checks.front().name,
             checks.back().name);
    }
  }
  // Without its library, a layer's check would pass on our own kernel alone.
  std::erase_if(checks, [&](const Check& check) {
    return !filters.empty() && check.name != "libraries" &&
           std::ranges::none_of(filters, std::bind_front(matches, check));
  });
  return checks;
}

// Prints each row as soon as it is known.
class Table {
 public:
  void add(const Check& check, const Outcome& outcome) {
    constexpr std::array kWords{"ok", "skipped", "FAILED"};
    ++counts_[outcome.verdict];
    print(fmt::format("{:<8} {:<44} {:>6.1f} s  {}", kWords[static_cast<int>(outcome.verdict)], check.name,
                      seconds_since(std::exchange(last_row_, Clock::now())), outcome.detail));
  }

  bool conclude() {
    print(fmt::format("{} passed, {} failed and {} skipped in {:.0f} s", counts_[Verdict::kPassed],
                      counts_[Verdict::kFailed], counts_[Verdict::kSkipped], seconds_since(start_)));
    return counts_[Verdict::kFailed] == 0;
  }

  static void print(std::string line) {
    fmt::print("{}\n", trimmed(std::move(line)));
    std::fflush(stdout);
  }

 private:
  static double seconds_since(Clock::time_point time) {
    return std::chrono::duration<double>(Clock::now() - time).count();
  }

  Clock::time_point start_ = Clock::now();
  Clock::time_point last_row_ = start_;
  std::map<Verdict, int> counts_;
};

void describe_gpu(std::string_view device, const GpuFeatures& disabled) {
  const DeviceName name = DeviceName::parse(device);
  if (name.is_cpu()) refuse("--describe is for a GPU, such as cuda:0");
  std::vector<std::string> fields;
  for (const auto& [key, json] : gpu::load_platform(name.platform).open(name.index, disabled)->properties()) {
    fields.push_back(fmt::format("  {:?}: {}", key, json));
  }
  fmt::print("{{\n{}\n}}\n", fmt::join(fields, ",\n"));
}

bool test_device(Flags flags) {
  const auto run = [&](std::span<const Check> checks, const Listener& listener) {
    if (flags.no_fork) return run_in_this_process(checks, listener);
    run_in_children(checks, std::chrono::seconds(flags.timeout_seconds), listener);
  };
  const ScratchFolder cache("traind-selftest");
  flags.suite.cache_folder = cache.path();
  Suite suite(flags.suite);
  const std::vector<Check> checks = filtered(suite.checks(), flags.filters);

  run(std::array{suite.opening()}, [](const Check& check, const Outcome& outcome) {
    if (outcome.verdict != Verdict::kPassed) {
      fail(ErrorCode::kUnavailable, "cannot open {}: {}", check.name, outcome.detail);
    }
    Table::print(fmt::format("traind " TRAIND_VERSION " on {}: {}", check.name, outcome.detail));
  });
  Table table;
  run(checks, std::bind_front(&Table::add, &table));
  return table.conclude();
}

}  // namespace

int run_command(int argc, char** argv) {
  CLI::App app(
      "traind starts this program for each job; to train, use trainctl run JOB.json.\n"
      "By hand, it checks a device: every op, graph replay, and a few training steps of each model.",
      "traind-worker");
  Flags flags;
  declare_flags(app, flags);
  try {
    if (argc == 1) {
      fmt::print(stderr, "{}", app.help());
      return kBadUsage;
    }
    app.parse(argc, argv);
    flags.suite.disabled.insert(flags.disabled.begin(), flags.disabled.end());
    if (!flags.held.empty()) hold_gpu(flags.held, flags.suite.disabled);
    if (!flags.described.empty()) describe_gpu(flags.described, flags.suite.disabled);
    if (flags.prints_records) fmt::print("{}\n", records_as_json());
    if (!flags.held.empty() || !flags.described.empty() || flags.prints_records) return EXIT_SUCCESS;
    return test_device(std::move(flags)) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kBadUsage;
  } catch (const std::exception& error) {
    fmt::print(stderr, "traind-worker: {}\n", error.what());
    const auto* const ours = dynamic_cast<const Error*>(&error);
    return ours && ours->code() == ErrorCode::kInvalidArgument ? kBadUsage : EXIT_FAILURE;
  }
}

}  // namespace traind::selftest
