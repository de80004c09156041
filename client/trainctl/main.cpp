#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "client/trainctl/commands.h"
#include "client/trainctl/interrupt.h"
#include "client/trainctl/terminal.h"

namespace traind::trainctl {
namespace {

constexpr const char* kOverview = R"(Examples:
  trainctl run job.json -o model.safetensors    train with no set-up, and keep the weights
  trainctl submit job.json                      queue a job on a running traind
  trainctl COMMAND --help                       a command's options and examples

A job file:
  {"model": {"name": "resnet18"}, "data": {"train": "photos"}, "epochs": 5}

With no daemon running, every command but submit starts a private one while it lasts.
The token is $TRAIND_TOKEN, else the one in the state directory.
Exit status: 0 done; 1 the job failed or was cancelled; 2 bad usage or a refused job; 3 no daemon.)";

constexpr std::array kUnsupported{"pause", "resume", "delete", "profile", "evaluate", "predict"};

std::string unless_empty(const std::string& value) { return value.empty() ? "it is empty" : ""; }

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "trainctl " TRAIND_VERSION);
    app_.footer(kOverview);
    app_.require_subcommand(0, 1);
    add_common_options(app_);
    add_job_file_commands();
    add_job_commands();
    for (const char* name : kUnsupported) {
      CLI::App* command = app_.add_subcommand(name)->group("");
      command->set_help_flag();
      command->preparse_callback([name](size_t) { refuse("`trainctl {}` is not supported yet", name); });
    }
  }

  ExitStatus execute(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return kDone;
    } catch (const CLI::ParseError& error) {
      refuse_usage(error.what());
    }
    if (app_.get_subcommands().empty()) refuse_usage("a command is required");
    return handlers_.at(app_.get_subcommands().front()->get_name())(arguments_);
  }

 private:
  using Handler = ExitStatus (*)(const Arguments&);

  // Every command has these too, so that they may stand anywhere on the line and show in its help.
  void add_common_options(CLI::App& app) {
    app.add_option("--address", arguments_.location.address,
                   "The daemon's gRPC address; default $TRAIND_ADDRESS, else the state directory's daemon")
        ->type_name("HOST:PORT")
        ->check(unless_empty);
    app.add_option("--state-dir", arguments_.location.state_directory, "Default $XDG_STATE_HOME/traind")
        ->type_name("DIR")
        ->check(unless_empty);
    app.add_flag("--json", arguments_.json, "Print results as JSON, one document a line");
  }

  CLI::App& add_command(const std::string& name, Handler handler, const std::string& summary,
                        std::initializer_list<const char*> examples) {
    CLI::App& command = *app_.add_subcommand(name, summary)->group("Commands");
    std::string footer = "Examples:";
    for (const char* example : examples) footer += fmt::format("\n  {}", example);
    command.footer(footer);
    add_common_options(command);
    handlers_[name] = handler;
    return command;
  }

  CLI::App& with_job_file(CLI::App& command) {
    command.add_option("JOB", arguments_.job_file, "The job file, or - for standard input")->required()->type_name("");
    command.add_option("--set", arguments_.assignments, "Override a field of the job file; may be repeated")
        ->type_name("FIELD=VALUE")
        ->allow_extra_args(false);
    return command;
  }

  CLI::App& with_id(CLI::App& command) {
    command.add_option("ID", arguments_.id, "The job's id")->required()->type_name("");
    return command;
  }

  void with_ids(CLI::App& command) {
    command.add_option("ID", arguments_.ids, "One or more jobs' ids")->required()->type_name("");
  }

  CLI::Option* add_output(CLI::App& command, const std::string& description) {
    return command.add_option("-o,--output", arguments_.output, description)->type_name("FILE")->check(unless_empty);
  }

  void add_job_file_commands() {
    with_job_file(add_command("submit", submit, "Queue a job on a running daemon and print its id",
                              {"trainctl submit job.json --set optimizer.lr=0.1 --set labels.sweep=a",
                               "trainctl submit job.json --wait --json"}))
        .add_flag("--wait", arguments_.wait, "Follow the job to its end; Ctrl-C only detaches");
    add_output(with_job_file(add_command("run", run, "Train a job, with a progress bar; Ctrl-C cancels it",
                                         {"trainctl run job.json -o model.safetensors",
                                          "trainctl run job.json --set phases.0.size=64 --set max_steps=100"})),
               "Export the weights to this safetensors file");
    with_job_file(add_command("plan", plan, "Show the memory and work of every phase; train nothing",
                              {"trainctl plan job.json", "trainctl plan job.json --for h100 --set batch=256 --json"}))
        .add_option("--for", arguments_.for_device, "Estimate for a GPU that need not be here, such as h100")
        ->type_name("GPU")
        ->check(unless_empty);
  }

  void add_job_commands() {
    add_command("list", list, "List jobs, newest first", {"trainctl list", "trainctl list --label sweep=a --json"})
        .add_option("--label", arguments_.labels, "Only jobs with this label; may be repeated")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    with_id(
        add_command("status", status, "Show a job", {"trainctl status ID", "trainctl status ID --json | jq .spec"}));
    with_ids(add_command("wait", wait, "Follow jobs to their end; Ctrl-C only detaches",
                         {"trainctl wait \"$(trainctl submit job.json)\"", "trainctl wait ID1 ID2 --json"}));
    with_id(add_command("logs", logs, "Print a job's log", {"trainctl logs ID", "trainctl logs ID -f"}))
        .add_flag("-f,--follow", arguments_.follow, "Keep printing until the job has ended");
    with_id(add_command("history", history, "Print the loss and rate of every step, and every validation",
                        {"trainctl history ID | tail", "trainctl history ID --json | jq '.steps[].loss'"}));
    with_ids(add_command("cancel", cancel, "End queued or running jobs; their checkpoints stay",
                         {"trainctl cancel ID1 ID2"}));
    with_id(
        add_command("checkpoints", checkpoints, "List a job's checkpoints, oldest first", {"trainctl checkpoints ID"}));
    CLI::App& exporting = with_id(add_command(
        "export", export_weights, "Write a job's weights to a safetensors file that timm loads",
        {"trainctl export ID -o model.safetensors", "trainctl export ID -o early.safetensors --checkpoint 500"}));
    add_output(exporting, "The file to write")->required();
    exporting.add_option("--checkpoint", arguments_.checkpoint, "Default best, or latest if none was validated")
        ->type_name("best|latest|STEP");
    add_command("devices", devices, "List the devices and their reserved memory", {"trainctl devices"});
  }

  [[noreturn]] void refuse_usage(std::string_view problem) const {
    if (const auto given = app_.get_subcommands(); !given.empty()) {
      refuse("{}; see `trainctl {} --help`", problem, given.front()->get_name());
    }
    if (const auto words = app_.remaining(); !words.empty() && !words.front().starts_with('-')) {
      std::vector<std::string> names(handlers_.size());
      std::ranges::transform(handlers_, names.begin(), [](const auto& handler) { return handler.first; });
      refuse("unknown command \"{}\"; did you mean \"{}\"? See `trainctl --help`", words.front(),
             nearest(words.front(), names));
    }
    refuse("{}; see `trainctl --help`", problem);
  }

  CLI::App app_{"Trains models through traind.", "trainctl"};
  Arguments arguments_;
  std::map<std::string, Handler> handlers_;
};

}  // namespace
}  // namespace traind::trainctl

int main(int argc, char** argv) {
  namespace trainctl = traind::trainctl;
  try {
    return trainctl::CommandLine().execute(argc, argv);
  } catch (const traind::Stopped&) {
    trainctl::exit_as_interrupted();
  } catch (const std::exception& error) {
    return trainctl::report(error);
  }
}
