#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "client/trainctl/commands.h"
#include "client/trainctl/completion.h"
#include "client/trainctl/interrupt.h"
#include "client/trainctl/terminal.h"

namespace traind::trainctl {
namespace {

constexpr const char* kOverview = R"(Examples:
  trainctl init photos                          write job.json for a folder of data
  trainctl run job.json -o model.safetensors    train with no set-up, and keep the weights
  trainctl predict ID photo.jpg                 use the trained model
  trainctl submit job.json                      queue a job on a running traind
  trainctl COMMAND --help                       a command's options and examples

A job file:
  {"model": {"name": "resnet18"}, "data": {"train": "photos"}, "epochs": 5}

With no daemon running, every command but submit and resume starts a private one while it lasts.
The token is $TRAIND_TOKEN, else the one in the state directory.
Exit status: 0 done; 1 the job failed or was cancelled; 2 bad usage or a refused job; 3 no daemon.)";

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
    add_bulk_commands();
    add_model_commands();
    add_account_commands();
    add_set_up_commands();
  }

  ExitStatus execute(int argc, char** argv) {
    if (argc > 1 && std::string_view(argv[1]) == "__complete") {
      print_completions(grammar(), std::vector<std::string>(argv + 2, argv + argc));
      return kDone;
    }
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
    app.add_flag("--tls", arguments_.location.uses_tls, "Use TLS for --address, and trust the system's issuers");
    app.add_option("--tls-ca", arguments_.location.issuers_file,
                   "Use TLS, and trust these issuers; default $TRAIND_TLS_CA")
        ->type_name("FILE")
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
    CLI::Option* uploading =
        command.add_flag("--upload", arguments_.upload, "First send the local data and weights that the job names");
    add_hidden_links(command)->needs(uploading);
    return with_assignments(command);
  }

  CLI::Option* add_hidden_links(CLI::App& command) {
    return command.add_flag("--hidden-links", arguments_.hidden_links, "Also follow links into hidden folders");
  }

  CLI::App& with_assignments(CLI::App& command) {
    command.add_option("--set", arguments_.assignments, "Override a field of the job file; may be repeated")
        ->type_name("FIELD=VALUE")
        ->allow_extra_args(false);
    return command;
  }

  CLI::App& with_id(CLI::App& command) {
    command.add_option("ID", arguments_.id, "The job's id")->required()->type_name("");
    return command;
  }

  CLI::App& with_filter(CLI::App& command) {
    command.add_option("--label", arguments_.labels, "Only jobs with this label; may be repeated")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false)
        ->check(unless_empty);
    command.add_option("--state", arguments_.state, "Only jobs in this state, such as failed")
        ->type_name("STATE")
        ->check(unless_empty);
    command.add_option("--owner", arguments_.owner, "Only the jobs of this token's name")
        ->type_name("NAME")
        ->check(unless_empty);
    return command;
  }

  CLI::App& with_ids_or_filter(CLI::App& command) {
    with_filter(command)
        .add_option("ID", arguments_.ids, "One or more jobs' ids, instead of --label, --state and --owner")
        ->type_name("");
    return command;
  }

  CLI::App& with_search(CLI::App& command) {
    command.add_option("--search", arguments_.search, "Only jobs with these words in id, name, owner, model or labels")
        ->type_name("WORDS")
        ->check(unless_empty);
    return command;
  }

  void add_grid_options(CLI::App& command) {
    command.add_option("--grid", arguments_.grid, "Queue a job for each of these values; may be repeated")
        ->type_name("FIELD=VALUE,...")
        ->allow_extra_args(false);
    command.add_option("--folds", arguments_.folds, "Cross-validate: queue a job for each of this many folds")
        ->option_text("N")
        ->check(unless_empty);
  }

  CLI::App& with_checkpoint(CLI::App& command) {
    with_id(command)
        .add_option("--checkpoint", arguments_.checkpoint, "Default best, or latest if none was validated")
        ->type_name("best|latest|STEP");
    return command;
  }

  CLI::Option* add_output(CLI::App& command, const std::string& description, const char* names = "-o,--output") {
    return command.add_option(names, arguments_.output, description)->type_name("FILE")->check(unless_empty);
  }

  void add_job_file_commands() {
    with_job_file(add_command("submit", submit, "Queue a job on a running daemon and print its id",
                              {"trainctl submit job.json --set optimizer.lr=0.1 --set labels.sweep=a",
                               "trainctl submit job.json --grid optimizer.lr=1e-3,1e-4 --folds 5",
                               "trainctl submit job.json --wait --json"}))
        .add_flag("--wait", arguments_.wait, "Follow the job to its end; Ctrl-C only detaches");
    add_grid_options(*app_.get_subcommand("submit"));
    add_output(with_job_file(add_command("run", run, "Train a job, with a progress bar; Ctrl-C cancels it",
                                         {"trainctl run job.json -o model.safetensors",
                                          "trainctl run job.json --set phases.0.size=64 --set max_steps=100"})),
               "Export the weights to this safetensors or .onnx file");
    CLI::App& planning = with_job_file(add_command(
        "plan", plan, "Show the memory and work of every phase; train nothing",
        {"trainctl plan job.json -o plan.svg", "trainctl plan job.json --for h100 --set batch=256 --json"}));
    planning.add_option("--for", arguments_.for_device, "Estimate for a GPU that need not be here, such as h100")
        ->type_name("GPU")
        ->check(unless_empty);
    CLI::Option* picture = add_output(planning, "Also draw the buffers of a step, into this SVG file");
    planning.add_option("--phase", arguments_.phase, "The phase to draw, from 1; default the largest")
        ->option_text("N")
        ->check(CLI::PositiveNumber)
        ->needs(picture);
  }

  void add_job_commands() {
    with_search(with_filter(add_command("list", list, "List jobs, newest first",
                                        {"trainctl list", "trainctl list --label sweep=a --state failed --json"})));
    with_search(with_ids_or_filter(add_command(
                    "compare", compare, "Rank jobs by their best scores, averaged over folds, and show how they differ",
                    {"trainctl compare ID1 ID2", "trainctl compare --label sweep=a --csv > sweep.csv"})))
        .add_flag("--csv", arguments_.csv, "Print a row for each job, for spreadsheets and pandas");
    with_id(
        add_command("status", status, "Show a job", {"trainctl status ID", "trainctl status ID --json | jq .spec"}));
    with_ids_or_filter(
        add_command("wait", wait, "Follow jobs to their end; Ctrl-C only detaches",
                    {"trainctl wait \"$(trainctl submit job.json)\"", "trainctl wait --label sweep=a --json"}));
    with_id(add_command("logs", logs, "Print a job's log", {"trainctl logs ID", "trainctl logs ID -f"}))
        .add_flag("-f,--follow", arguments_.follow, "Keep printing until the job has ended");
    CLI::App& histories =
        with_id(add_command("history", history, "Print the loss and rate of every step, and every validation",
                            {"trainctl history ID | tail", "trainctl history ID --json | jq '.steps[].loss'"}));
    histories.add_option("--points", arguments_.points, "At most this many steps, evenly spaced")
        ->option_text("N")
        ->check(CLI::PositiveNumber);
    CLI::Option* csv = histories.add_flag("--csv", arguments_.csv, "Print a table for spreadsheets and pandas");
    histories.add_option("--tensorboard", arguments_.path, "Write it into this folder instead, as a TensorBoard run")
        ->type_name("DIR")
        ->check(unless_empty)
        ->excludes(csv);
    with_id(
        add_command("checkpoints", checkpoints, "List a job's checkpoints, oldest first", {"trainctl checkpoints ID"}));
    add_command("devices", devices, "List the devices and their reserved memory", {"trainctl devices"});
  }

  void add_bulk_commands() {
    with_ids_or_filter(add_command("pause", pause, "Have jobs checkpoint and give back their memory",
                                   {"trainctl pause ID1 ID2", "trainctl pause --label sweep=a"}));
    with_ids_or_filter(add_command("resume", resume, "Queue paused or failed jobs again",
                                   {"trainctl resume ID1 ID2", "trainctl resume --state paused"}));
    with_ids_or_filter(add_command("cancel", cancel, "End unfinished jobs; their checkpoints stay",
                                   {"trainctl cancel ID1 ID2", "trainctl cancel --label sweep=a --state queued"}));
    with_ids_or_filter(
        add_command("delete", delete_jobs, "Remove jobs with their history, logs and checkpoints",
                    {"trainctl delete ID1 ID2", "trainctl delete --label sweep=a    # those that have ended"}));
  }

  void add_model_commands() {
    add_output(with_checkpoint(add_command(
                   "export", export_weights, "Write a job's weights as safetensors, or its model as ONNX",
                   {"trainctl export ID -o model.onnx", "trainctl export ID -o early.safetensors --checkpoint 500"})),
               "The file to write; one that ends in .onnx gets the graph")
        ->required();
    CLI::App& evaluating = with_checkpoint(
        add_command("evaluate", evaluate, "Score a job's weights on labelled data, and show what they get wrong",
                    {"trainctl evaluate ID pets/test", "trainctl evaluate ID --mistakes 100 -o report.html",
                     "trainctl evaluate ID --checkpoint latest --json"}));
    evaluating
        .add_option("PATH", arguments_.path,
                    "The daemon's path to data in the job's format; default its validation set")
        ->type_name("");
    evaluating.add_option("--mistakes", arguments_.mistakes, "List this many of the worst; default 20, at most 1000")
        ->option_text("N")
        ->check(unless_empty);
    add_output(evaluating, "Also write a report, with pictures of the mistakes, into this HTML file");
    CLI::App& predicting = with_checkpoint(
        add_command("predict", predict, "Upload photos or volumes, and label them with a job's weights",
                    {"trainctl predict ID photo.jpg more-photos/", "trainctl predict ID photos/ --csv > labels.csv",
                     "trainctl predict ID scans/ -o labels/ --overlay", "trainctl predict ID,ID,ID scans/ -o labels/",
                     "trainctl predict ID valid/_annotations.coco.json -o results/ --min-score 0.001"}));
    predicting.get_option("ID")->description("The job's id, or several with commas between them to average");
    predicting
        .add_option("PATH", arguments_.paths, "Files, and folders to search; for a detector, also a COCO JSON file")
        ->required()
        ->type_name("");
    add_output(predicting, "The folder for masks, overlays or predictions.json")->type_name("DIR");
    predicting.add_flag("--csv", arguments_.csv,
                        "Print a row for each sample or box or, with -o, write predictions.csv");
    predicting.add_flag("--overlay", arguments_.overlay,
                        "Also draw the mask or boxes over each input, into NAME.overlay.png");
    predicting.add_flag("--embeddings", arguments_.embeddings, "Also give each sample what the model's head sees");
    predicting.add_option("--min-score", arguments_.min_score, "The least score of a detector's boxes; default 0.25")
        ->type_name("SCORE")
        ->check(unless_empty);
    predicting.add_option("--annotations", arguments_.annotations, "The COCO file whose ids predictions.json gets")
        ->type_name("FILE")
        ->check(unless_empty);
    CLI::App& profiling =
        with_id(add_command("profile", profile, "Time each kernel of one training step",
                            {"trainctl profile ID", "trainctl profile ID --phase 2 --trace step.json"}));
    profiling.add_option("--phase", arguments_.phase, "From 1; default the first")
        ->option_text("N")
        ->check(CLI::PositiveNumber);
    add_output(profiling, "Also write a Chrome trace, which Perfetto opens", "-o,--trace");
  }

  void add_account_commands() {
    CLI::App& tokens = add_command("token", token, "Create, list or revoke the named tokens; for admins",
                                   {"trainctl token create ada    # prints the token, once",
                                    "trainctl token create dashboard --role viewer", "trainctl token revoke ada"});
    tokens.add_option("create|list|revoke", arguments_.action, "What to do")
        ->required()
        ->type_name("")
        ->check(CLI::IsMember({"create", "list", "revoke"}).description(""));
    tokens.add_option("NAME", arguments_.name, "The token's name, which owns its jobs")->type_name("");
    tokens.add_option("--role", arguments_.role, "The new token's role; default member")
        ->type_name("viewer|member|admin")
        ->check(unless_empty);
    add_command("whoami", whoami, "Show the name and the role of the token in use", {"trainctl whoami"});
    CLI::App& logged =
        add_command("events", events, "List who did what and who was refused, newest first",
                    {"trainctl events | head", "trainctl events ID", "trainctl events --actor ada --json"});
    logged.add_option("ID", arguments_.id, "Only this job's events")->type_name("");
    logged.add_option("--actor", arguments_.name, "Only the calls of this token's name")
        ->type_name("NAME")
        ->check(unless_empty);
  }

  void add_upload_commands() {
    CLI::App& sending =
        add_command("upload", upload, "Send a file, a folder or an archive to the daemon, and print its upload://NAME",
                    {"trainctl upload photos", "trainctl upload pets.zip",
                     "trainctl submit job.json --set data.train=\"$(trainctl upload photos)\""});
    sending.add_option("PATH", arguments_.path, "A zip or tar archive is sent as its unpacked folder")
        ->required()
        ->type_name("")
        ->check(unless_empty);
    CLI::Option* unpacking = sending.add_flag_callback(
        "--unpack", [this] { arguments_.unpack = true; }, "Unpack it, even if it looks like a WebDataset shard");
    sending.add_flag_callback(
               "--no-unpack", [this] { arguments_.unpack = false; }, "Send an archive as it is")
        ->excludes(unpacking);
    add_hidden_links(sending);
    CLI::App& listing = add_command("uploads", uploads, "List the uploads, newest first, or delete some",
                                    {"trainctl uploads", "trainctl uploads delete upload://NAME"});
    listing.add_option("list|delete", arguments_.action, "What to do; default list")
        ->type_name("")
        ->check(CLI::IsMember({"list", "delete"}).description(""));
    listing.add_option("UPLOAD", arguments_.ids, "The uploads to delete")->type_name("");
    listing.add_option("--owner", arguments_.owner, "Only this owner's")->type_name("NAME")->check(unless_empty);
  }

  void add_set_up_commands() {
    CLI::App& drafting = with_assignments(
        add_command("init", init, "Look at a folder or a table, and write a job file that trains on it",
                    {"trainctl init photos", "trainctl init counts.csv --set task=regress",
                     "trainctl init scans -o scans.json --set epochs=100"}));
    drafting.add_option("PATH", arguments_.path, "Photos, a table of them, arrays, idx files or volumes")
        ->required()
        ->type_name("");
    add_output(drafting, "The job file, which must not exist yet; default job.json, and - prints it");
    add_upload_commands();
    CLI::App& caching = add_command("cache", cache, "Show the cache of data, or clear what no running job holds of it",
                                    {"trainctl cache", "trainctl cache clear", "trainctl cache clear photos volumes"});
    caching.add_option("clear", arguments_.cache_action, "Remove entries, which needs an admin")
        ->type_name("")
        ->check(CLI::IsMember({"clear"}).description(""));
    caching.add_option("objects|indexes|volumes|photos", arguments_.cache_kinds, "The kinds to clear; default all")
        ->type_name("");
    add_command("schema", schema, "Print the job file's JSON Schema, for editors",
                {"trainctl schema > job.schema.json"});
    add_command("completion", completion, "Print a shell's script for completing trainctl's words",
                {"trainctl completion bash > ~/.local/share/bash-completion/completions/trainctl",
                 "source <(trainctl completion zsh)"})
        .add_option("bash|zsh|fish", arguments_.shell, "The shell")
        ->required()
        ->type_name("")
        ->check(CLI::IsMember({"bash", "zsh", "fish"}).description(""));
  }

  static Syntax syntax_of(const CLI::App& command) {
    Syntax syntax;
    for (const CLI::Option* option : command.get_options()) {
      const std::string value = option->get_items_expected_max() == 0 ? "" : option->get_type_name();
      for (const std::string& name : option->get_snames()) syntax.options["-" + name] = value;
      for (const std::string& name : option->get_lnames()) syntax.options["--" + name] = value;
      if (!option->get_positional()) continue;
      syntax.arguments.push_back(option->get_name());
      syntax.repeats = option->get_items_expected_max() > 1;
    }
    return syntax;
  }

  Grammar grammar() const {
    Grammar grammar{{"", syntax_of(app_)}};
    for (const auto& [name, handler] : handlers_) grammar[name] = syntax_of(*app_.get_subcommand(name));
    return grammar;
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
