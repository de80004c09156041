#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "base/channel_files.h"
#include "base/utf8.h"
#include "client/trainctl/commands.h"
#include "client/trainctl/inputs.h"
#include "client/trainctl/interrupt.h"
#include "client/trainctl/job_source.h"
#include "client/trainctl/output_file.h"
#include "client/trainctl/prediction_output.h"
#include "client/trainctl/results.h"
#include "proto/uploads.h"
#include "proto/warnings.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

// The daemon keeps a call's files on its disk until the call ends.
constexpr int64_t kBytesPerCall = 256 << 20;

// The programs that open such files read neither safetensors nor ONNX. The Python client has the same list.
constexpr std::array kEndingsOfOtherFormats{
    ".pt",       ".pth",     ".pt2",    ".ptl",    ".pte", ".jit",    ".ts",   ".torchscript", ".torch",   ".bin",
    ".ckpt",     ".pkl",     ".pickle", ".joblib", ".npy", ".npz",    ".h5",   ".hdf5",        ".keras",   ".pb",
    ".tflite",   ".msgpack", ".gguf",   ".ggml",   ".ort", ".engine", ".plan", ".trt",         ".mlmodel", ".mlpackage",
    ".pdparams", ".json",    ".tar",    ".zip",    ".gz",  ".xz",     ".zst",  ".bz2"};

v1::Job fetch_job(Connection& connection, const std::string& id) {
  return connection.call([&](const Client& client) { return client.job(id); });
}

// A damaged checkpoint is found when it is used, and another is used instead.
void warn_of_damage(const v1::Job& job) {
  for (const std::string& warning : job.warnings()) {
    if (warning.starts_with(kDamageWarning)) print_warning(warning);
  }
}

void write_text(const fs::path& path, std::string_view text) {
  OutputFile file(path);
  file.write(text);
  print_note_text(describe_file(path, file.commit()));
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse("cannot make the folder {}: {}", folder.string(), error.message());
}

void check_room_for_masks(std::span<const Input> inputs, const fs::path& folder) {
  if (folder.empty()) refuse("this job's prediction is a file of labels; name a folder for them with -o");
  for (const Input& input : inputs) {
    std::error_code absent;
    if (fs::equivalent(folder / input.mask_name, input.upload.file, absent)) {
      refuse("the labels of {} would replace it; give another -o", input.upload.name);
    }
  }
}

// As many of the first inputs as one call should take. The files of one scan's `channels` stay together.
std::span<const Input> next_call(std::span<const Input> inputs, int64_t channels) {
  size_t count = 0;
  for (int64_t bytes = 0; count < std::min<size_t>(inputs.size(), kMaxUploads); bytes += inputs[count++].bytes) {
    const std::optional<ChannelFile> part = as_channel_file(inputs[count].upload.name);
    const bool is_further_channel = part && part->channel > 0 && part->channel < channels;
    const size_t files = part && part->channel == 0 ? channels : 1;
    if (count > 0 && !is_further_channel && (bytes >= kBytesPerCall || count + files > kMaxUploads)) break;
  }
  return inputs.first(count);
}

// Uploads the inputs in as many calls as they take, and passes the answers on as they come.
class Predictor {
 public:
  Predictor(Connection& connection, const Arguments& arguments, PredictionOutput::Options options)
      : connection_(connection),
        arguments_(arguments),
        options_(std::move(options)),
        checkpoint_(arguments.checkpoint) {}

  // Returns false if some input could not be read.
  bool run(std::span<const Input> inputs, int64_t channels) {
    const Interrupt interrupt;
    for (size_t done = 0; done < inputs.size();) {
      const std::span<const Input> some = next_call(inputs.subspan(done), channels);
      if (status_columns()) print_status(fmt::format("{}/{} files", done, inputs.size()));
      passed_on_ = 0;
      connection_.call([&](const Client& client) { call(client, some, interrupt.token()); });
      done += some.size();
    }
    output_.value().finish();
    return !output_->has_errors();
  }

 private:
  void call(const Client& client, std::span<const Input> inputs, const std::stop_token& stop) {
    std::vector<Upload> uploads;
    std::map<std::string, fs::path> mask_paths;
    for (const Input& input : inputs) {
      uploads.push_back(input.upload);
      mask_paths[input.upload.name] = arguments_.output / input.mask_name;
      // The answer for a scan with a file for each channel has the scan's name.
      if (const std::optional<ChannelFile> part = as_channel_file(input.upload.name)) {
        mask_paths.emplace(part->whole,
                           fs::path(arguments_.output) / as_channel_file(input.mask_name.native()).value().whole);
      }
    }
    int64_t received = 0;
    bool has_room_for_masks = false;
    std::optional<OutputFile> mask;
    const auto take = [&](v1::PredictResponse answer) {
      if (!output_) {
        output_.emplace(without_lists(answer), options_);
        checkpoint_ = std::to_string(answer.step());  // The job may make a better one meanwhile.
      }
      for (v1::Prediction& prediction : *answer.mutable_predictions()) {
        if (!prediction.mask().empty()) {
          if (!std::exchange(has_room_for_masks, true)) check_room_for_masks(inputs, arguments_.output);
          prediction.set_mask(valid_utf8(mask_paths.at(prediction.path())));
        }
        if (++received <= passed_on_) continue;
        output_->add(prediction);
        ++passed_on_;
      }
      for (const v1::FilePart& part : answer.masks()) {
        if (part.offset() == 0) {
          if (mask) mask->commit();
          make_folder(mask_paths.at(part.path()).parent_path());
          mask.emplace(mask_paths.at(part.path()));
        }
        mask.value().write(part.data());
      }
    };
    client.predict(arguments_.id, std::string(checkpoint_), uploads, take, stop);
    if (mask) mask->commit();
  }

  Connection& connection_;
  const Arguments& arguments_;
  const PredictionOutput::Options options_;
  std::string checkpoint_;
  std::optional<PredictionOutput> output_;
  // How many of the current call's predictions have been passed on. A retried call sends these again.
  int64_t passed_on_ = 0;
};

}  // namespace

std::string export_format(const std::string& path) {
  const std::string ending = fs::path(lower_name(path)).extension();
  if (std::ranges::find(kEndingsOfOtherFormats, ending) != kEndingsOfOtherFormats.end()) {
    refuse(
        "-o {}: weights are written as safetensors or ONNX, so name a .safetensors or .onnx file; "
        "safetensors.torch.load_file reads the former into a state_dict",
        path);
  }
  return ending == ".onnx" ? "onnx" : "safetensors";
}

int64_t download_weights(Connection& connection, const std::string& id, const Arguments& arguments) {
  const Interrupt interrupt;
  v1::ExportWeightsRequest request;
  request.set_id(id);
  request.set_checkpoint(arguments.checkpoint);
  request.set_format(export_format(arguments.output));
  const int64_t size = connection.call([&](const Client& client) {
    OutputFile file(arguments.output);
    client.export_weights(request, [&](std::string_view bytes) { file.write(bytes); }, interrupt.token());
    return file.commit();
  });
  warn_of_damage(fetch_job(connection, id));
  return size;
}

ExitStatus export_weights(const Arguments& arguments) {
  Connection connection(arguments.location,
                        export_format(arguments.output) == "onnx" ? Purpose::kCompute : Purpose::kQuery);
  const int64_t bytes = download_weights(connection, arguments.id, arguments);
  arguments.json ? print_json({{"id", arguments.id}, {"path", arguments.output}, {"bytes", std::to_string(bytes)}})
                 : print_result(describe_file(arguments.output, bytes) + '\n');
  return kDone;
}

ExitStatus evaluate(const Arguments& arguments) {
  if (valid_utf8(arguments.path) != arguments.path) refuse("{}: the path is not UTF-8", arguments.path);
  if (!arguments.output.empty()) {
    const std::string ending = fs::path(lower_name(arguments.output)).extension();
    if (ending != ".html" && ending != ".htm") {
      refuse("-o {}: the report is HTML, so name a .html file; --json prints the numbers", arguments.output);
    }
    const OutputFile trial(arguments.output);  // A bad path is found now, not after the evaluation.
  }
  v1::EvaluateJobRequest request;
  if (arguments.mistakes) request.set_mistakes(*arguments.mistakes);
  request.set_report(!arguments.output.empty());
  request.set_id(arguments.id);
  request.set_checkpoint(arguments.checkpoint);
  request.set_path(arguments.path);
  request.set_working_folder(valid_utf8(fs::current_path()));
  Connection connection(arguments.location, Purpose::kCompute, data_roots_for(fs::path(arguments.path)));
  v1::Validation result = connection.call([&](const Client& client) { return client.evaluate(request); });
  const v1::Job job = fetch_job(connection, arguments.id);
  warn_of_damage(job);
  if (request.report()) write_text(arguments.output, result.report());
  result.clear_report();
  arguments.json ? print_json(result) : print_result(describe_evaluation(result, job));
  return kDone;
}

ExitStatus predict(const Arguments& arguments) {
  if (arguments.csv && arguments.json && arguments.output.empty()) refuse("give --csv or --json, not both");
  Connection connection(arguments.location, Purpose::kCompute);
  const v1::Job job = fetch_job(connection, arguments.id);
  const std::vector<std::string> extensions(job.input_extensions().begin(), job.input_extensions().end());
  const std::vector<Input> inputs = find_inputs(arguments.paths, extensions);
  if (job.predicts_masks()) check_room_for_masks(inputs, arguments.output);
  if (!arguments.output.empty()) make_folder(arguments.output);

  const std::string& separator = job.spec().data().label_separator();
  Predictor predictor(connection, arguments,
                      {.prints_json = arguments.json,
                       .writes_csv = arguments.csv,
                       .folder = arguments.output,
                       .has_masks = job.predicts_masks(),
                       .label_separator = separator.empty() ? ";" : separator});
  const bool read_all = predictor.run(inputs, job.spec().model().in_channels());
  warn_of_damage(fetch_job(connection, arguments.id));
  return read_all ? kDone : kRefused;
}

ExitStatus profile(const Arguments& arguments) {
  if (!arguments.output.empty()) {
    const OutputFile trial(arguments.output);  // A bad path is found now, not after the step.
  }
  v1::ProfileJobRequest request;
  request.set_id(arguments.id);
  request.set_phase(arguments.phase);
  Connection connection(arguments.location, Purpose::kCompute);
  const v1::Profile profile = connection.call([&](const Client& client) { return client.profile(request); });
  for (const std::string& warning : profile.warnings()) print_warning(warning);
  if (!arguments.output.empty()) write_text(arguments.output, chrome_trace(profile));
  print_reply(arguments, profile);
  return kDone;
}

}  // namespace traind::trainctl
