#include <algorithm>
#include <array>

#include "base/utf8.h"
#include "client/trainctl/commands.h"
#include "client/trainctl/inputs.h"
#include "client/trainctl/interrupt.h"
#include "client/trainctl/job_source.h"
#include "client/trainctl/output_file.h"
#include "client/trainctl/results.h"
#include "proto/warnings.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

// The programs that open such files read neither safetensors nor ONNX. The Python client has the same list.
constexpr std::array kEndingsOfOtherFormats{
    ".pt",       ".pth",     ".pt2",    ".ptl",    ".pte", ".jit",    ".ts",   ".torchscript", ".torch",   ".bin",
    ".ckpt",     ".pkl",     ".pickle", ".joblib", ".npy", ".npz",    ".h5",   ".hdf5",        ".keras",   ".pb",
    ".tflite",   ".msgpack", ".gguf",   ".ggml",   ".ort", ".engine", ".plan", ".trt",         ".mlmodel", ".mlpackage",
    ".pdparams", ".json",    ".tar",    ".zip",    ".gz",  ".xz",     ".zst",  ".bz2"};

v1::Job fetch_job(Connection& connection, const std::string& id) {
  return connection.call([&](const Client& client) { return client.job(id); });
}

void write_text(const fs::path& path, std::string_view text) {
  OutputFile file(path);
  file.write(text);
  print_note_text(describe_file(path, file.commit()));
}

}  // namespace

void warn_of_damage(const v1::Job& job) {
  for (const std::string& warning : job.warnings()) {
    if (warning.starts_with(kDamageWarning)) print_warning(warning);
  }
}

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
