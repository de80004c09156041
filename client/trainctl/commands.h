#pragma once

#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "client/trainctl/connection.h"

namespace traind::trainctl {

// In order of severity: a command that acts on several jobs exits with the worst.
enum ExitStatus { kDone = 0, kFailed = 1, kRefused = 2, kNoDaemon = 3 };

// The parsed command line. Each command reads the members that it declares.
struct Arguments {
  Location location;
  bool json = false;
  std::string job_file;
  std::vector<std::string> assignments;
  std::vector<std::string> grid;
  std::optional<int> folds;
  std::string id;
  std::vector<std::string> ids;
  std::vector<std::string> labels;
  std::string state;
  std::string owner;
  std::string action;
  std::string name;
  std::string role;
  std::string search;
  std::string path;
  std::vector<std::string> paths;
  std::string output;
  std::string checkpoint;
  std::string annotations;
  std::string for_device;
  std::string shell;
  std::string cache_action;
  std::vector<std::string> cache_kinds;
  int points = 0;
  int phase = 0;
  std::optional<int> mistakes;
  bool embeddings = false;
  std::optional<double> min_score;
  bool wait = false;
  bool follow = false;
  bool csv = false;
  bool overlay = false;
  bool upload = false;
  std::optional<bool> unpack;
  bool hidden_links = false;
};

// The commands. Each throws an Error if it cannot go on, or Stopped after Ctrl-C.
ExitStatus submit(const Arguments& arguments);
ExitStatus run(const Arguments& arguments);
ExitStatus plan(const Arguments& arguments);
ExitStatus status(const Arguments& arguments);
ExitStatus logs(const Arguments& arguments);
ExitStatus history(const Arguments& arguments);
ExitStatus checkpoints(const Arguments& arguments);
ExitStatus devices(const Arguments& arguments);
ExitStatus schema(const Arguments& arguments);
// Follows the jobs to their ends, one after another, and prints each. Ctrl-C only detaches.
ExitStatus wait_for(Connection& connection, const Arguments& arguments, const std::vector<std::string>& ids);
// Throws if the plan warns that the daemon would refuse the job.
void check_accepted(const v1::Plan& plan);

// What submit does with --grid or --folds, in grid_command.cpp.
ExitStatus submit_grid(const Arguments& arguments);

// The commands in init.cpp and completion.cpp.
ExitStatus init(const Arguments& arguments);
ExitStatus completion(const Arguments& arguments);

// The commands in bulk_commands.cpp, which can choose jobs by their labels.
ExitStatus list(const Arguments& arguments);
ExitStatus compare(const Arguments& arguments);
ExitStatus wait(const Arguments& arguments);
ExitStatus pause(const Arguments& arguments);
ExitStatus resume(const Arguments& arguments);
ExitStatus cancel(const Arguments& arguments);
ExitStatus delete_jobs(const Arguments& arguments);

// The commands in model_commands.cpp, which use a job's model.
ExitStatus export_weights(const Arguments& arguments);
ExitStatus evaluate(const Arguments& arguments);
ExitStatus profile(const Arguments& arguments);
// "safetensors" or "onnx", by the path's ending. Refuses an ending that promises another format.
std::string export_format(const std::string& path);
// Writes the job's weights to `arguments.output`, and returns the file's size.
int64_t download_weights(Connection& connection, const std::string& id, const Arguments& arguments);
// Warns if one of the job's checkpoints was found damaged when it was used, so that another was used instead.
void warn_of_damage(const v1::Job& job);

// The commands in account_commands.cpp.
ExitStatus token(const Arguments& arguments);
ExitStatus whoami(const Arguments& arguments);
ExitStatus events(const Arguments& arguments);

// The command in cache_command.cpp.
ExitStatus cache(const Arguments& arguments);

// The command in predict_command.cpp.
ExitStatus predict(const Arguments& arguments);

// The commands in upload_command.cpp.
ExitStatus upload(const Arguments& arguments);
ExitStatus uploads(const Arguments& arguments);

// Prints the error, and returns the exit status that it stands for.
ExitStatus report(const std::exception& error);

}  // namespace traind::trainctl
