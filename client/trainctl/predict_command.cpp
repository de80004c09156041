#include <algorithm>
#include <cctype>
#include <optional>
#include <ranges>

#include "base/channel_files.h"
#include "base/utf8.h"
#include "client/trainctl/coco_results.h"
#include "client/trainctl/commands.h"
#include "client/trainctl/inputs.h"
#include "client/trainctl/interrupt.h"
#include "client/trainctl/mask_paths.h"
#include "client/trainctl/output_file.h"
#include "client/trainctl/prediction_output.h"
#include "proto/uploads.h"

namespace traind::trainctl {
namespace {

namespace fs = std::filesystem;

// The daemon keeps a call's files on its disk until the call ends, and to average masks, also their probabilities.
constexpr int64_t kBytesPerCall = 256 << 20;
constexpr int64_t kBytesPerCallOfAveragedMasks = 32 << 20;

// Of "ID" or "ID@CHECKPOINT".
std::string id_in(const std::string& named) { return named.substr(0, named.find('@')); }

v1::Job fetch_job(Connection& connection, const std::string& named) {
  return connection.call([&](const Client& client) { return client.job(id_in(named)); });
}

bool names_job(Connection& connection, const std::string& word) {
  const std::string id = id_in(word);
  if (id.empty() || !std::ranges::all_of(id, [](unsigned char letter) { return std::isalnum(letter); })) return false;
  try {
    fetch_job(connection, id);
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    return false;
  }
}

// Those of "ID,ID,...", and the first of `paths` as far as they are jobs' ids. Takes those off `paths`.
std::vector<std::string> take_jobs(Connection& connection, const std::string& list, std::vector<std::string>& paths) {
  std::vector<std::string> jobs;
  for (const auto part : std::views::split(list, ',')) {
    if (!part.empty()) jobs.emplace_back(part.begin(), part.end());
  }
  if (jobs.empty()) refuse("{:?} names no job", list);
  while (paths.size() > 1 && names_job(connection, paths.front())) {
    if (fs::exists(paths.front())) {
      refuse("{0} is both a job and a path; write {1},{0} for the job, or ./{0} for the path", paths.front(), list);
    }
    jobs.push_back(paths.front());
    paths.erase(paths.begin());
  }
  return jobs;
}

v1::PredictRequest request_for(std::span<const std::string> jobs, const Arguments& arguments) {
  const auto checkpoint_in = [&](const std::string& named) {
    return named == id_in(named) ? arguments.checkpoint : named.substr(named.find('@') + 1);
  };
  v1::PredictRequest request;
  request.set_id(id_in(jobs.front()));
  request.set_checkpoint(checkpoint_in(jobs.front()));
  for (const std::string& named : jobs.subspan(1)) request.add_average_with(id_in(named) + '@' + checkpoint_in(named));
  request.set_overlay(arguments.overlay);
  request.set_embeddings(arguments.embeddings);
  if (arguments.min_score) request.set_min_score(*arguments.min_score);
  return request;
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse("cannot make the folder {}: {}", folder.string(), error.message());
}

// The files that a call must take together.
struct Grouping {
  // Those of one scan.
  int64_t channels = 0;
  // Whether a folder's arrays are the inputs of one graph.
  bool has_several_inputs = false;
  // The tables of the photos' further inputs, which every call takes.
  std::vector<Input> tables;
};

// Takes the tables out of `inputs`, and moves each folder's arrays next to each other.
Grouping group_inputs(const v1::Job& job, std::vector<Input>& inputs) {
  Grouping grouping{job.spec().model().in_channels(), job.input_names_size() > 1};
  if (!grouping.has_several_inputs) return grouping;
  const auto is_table = [&](const Input& input) {
    const fs::path ending = fs::path(lower_name(input.upload.file)).extension();
    return job.spec().data().has_image_column() && (ending == ".csv" || ending == ".tsv" || ending == ".tab");
  };
  if (!std::ranges::all_of(inputs, is_table)) {
    std::ranges::copy_if(inputs, std::back_inserter(grouping.tables), is_table);
    std::erase_if(inputs, is_table);
  }
  const auto is_array = [](const Input& input) { return input.upload.file.extension() == ".npy"; };
  if (std::ranges::all_of(inputs, is_array)) {
    std::ranges::stable_sort(inputs, {}, [](const Input& input) { return input.upload.file.parent_path(); });
  }
  return grouping;
}

// As many of the first inputs as one call should take.
std::span<const Input> next_call(std::span<const Input> inputs, const Grouping& grouping, int64_t enough_bytes) {
  const size_t most = kMaxUploads - std::min<size_t>(grouping.tables.size(), kMaxUploads - 1);
  const auto arrays_beside = [&](size_t first) {
    const auto is_beside = [&](const Input& input) {
      return grouping.has_several_inputs && input.upload.file.extension() == ".npy" &&
             input.upload.file.parent_path() == inputs[first].upload.file.parent_path();
    };
    return static_cast<size_t>(std::ranges::find_if_not(inputs.subspan(first), is_beside) - inputs.begin()) - first;
  };
  size_t count = 0;
  for (int64_t bytes = 0; count < std::min(inputs.size(), most); bytes += inputs[count++].bytes) {
    const std::optional<ChannelFile> part = as_channel_file(inputs[count].upload.name);
    const bool goes_on =
        (part && part->channel > 0 && part->channel < grouping.channels) || (count > 0 && arrays_beside(count - 1) > 1);
    const size_t files = part && part->channel == 0 ? grouping.channels : std::max<size_t>(arrays_beside(count), 1);
    if (count > 0 && !goes_on && (bytes >= enough_bytes || count + files > most)) break;
  }
  return inputs.first(count);
}

// Uploads the inputs in as many calls as they take, and passes the answers on as they come.
class Predictor {
 public:
  Predictor(Connection& connection, v1::PredictRequest request, std::span<const Input> inputs, Grouping grouping,
            PredictionOutput::Options options, const std::optional<CocoListing>& annotations)
      : connection_(connection),
        request_(std::move(request)),
        inputs_(inputs),
        grouping_(std::move(grouping)),
        options_(std::move(options)) {
    if (options_.has_masks || (options_.has_boxes && request_.overlay())) paths();
    if (options_.has_boxes && !options_.folder.empty()) results_.emplace(options_.folder, inputs_, annotations);
  }

  // Returns false if some input could not be read.
  bool run() {
    const Interrupt interrupt;
    const bool averages_masks = options_.has_masks && !request_.average_with().empty();
    for (size_t done = 0; done < inputs_.size();) {
      const std::span<const Input> some =
          next_call(inputs_.subspan(done), grouping_, averages_masks ? kBytesPerCallOfAveragedMasks : kBytesPerCall);
      if (status_columns()) print_status(fmt::format("{}/{} files", done, inputs_.size()));
      passed_on_ = 0;
      connection_.call([&](const Client& client) { call(client, some, interrupt.token()); });
      done += some.size();
    }
    output_.value().finish();
    if (results_) results_->finish();
    if (constexpr double kScoredFrom = 0.001;
        results_ && (!request_.has_min_score() || request_.min_score() > kScoredFrom)) {
      print_note("it lacks the boxes with low scores; to compute mAP from it, predict with --min-score {}",
                 kScoredFrom);
    }
    return !output_->has_errors();
  }

 private:
  // A job from an old state directory may not have said that it predicts masks.
  const MaskPaths& paths() {
    if (!paths_) paths_.emplace(inputs_, grouping_.channels, options_.folder, !options_.has_boxes, request_.overlay());
    return *paths_;
  }

  // The jobs may make better checkpoints before the next call.
  void keep_checkpoints(const v1::PredictResponse& first) {
    request_.set_checkpoint(std::to_string(first.step()));
    for (int index = 0; const int32_t step : first.averaged_steps()) {
      std::string& named = *request_.mutable_average_with(index++);
      named = fmt::format("{}@{}", id_in(named), step);
    }
  }

  void call(const Client& client, std::span<const Input> inputs, const std::stop_token& stop) {
    std::vector<Upload> uploads(inputs.size());
    std::ranges::transform(inputs, uploads.begin(), &Input::upload);
    std::ranges::transform(grouping_.tables, std::back_inserter(uploads), &Input::upload);
    int64_t received = 0;
    std::optional<OutputFile> file;
    const auto write = [&](const v1::FilePart& part, const fs::path& path) {
      if (part.offset() == 0) {
        if (file) file->commit();
        make_folder(path.parent_path());
        file.emplace(path);
      }
      file.value().write(part.data());
    };
    const auto take = [&](v1::PredictResponse answer) {
      if (!output_) {
        output_.emplace(without_lists(answer), options_);
        if (results_) results_->begin(answer);
        keep_checkpoints(answer);
      }
      for (v1::Prediction& prediction : *answer.mutable_predictions()) {
        if (!prediction.mask().empty()) prediction.set_mask(valid_utf8(paths().mask(prediction.path())));
        if (!prediction.overlay().empty()) prediction.set_overlay(valid_utf8(paths().overlay(prediction.path())));
        if (++received <= passed_on_) continue;
        output_->add(prediction);
        if (results_) results_->add(prediction);
        ++passed_on_;
      }
      for (const v1::FilePart& part : answer.masks()) write(part, paths().mask(part.path()));
      for (const v1::FilePart& part : answer.overlays()) write(part, paths().overlay(part.path()));
    };
    client.predict(v1::PredictRequest(request_), uploads, take, stop);
    if (file) file->commit();
  }

  Connection& connection_;
  v1::PredictRequest request_;
  const std::span<const Input> inputs_;
  const Grouping grouping_;
  const PredictionOutput::Options options_;
  std::optional<MaskPaths> paths_;
  std::optional<PredictionOutput> output_;
  std::optional<CocoResults> results_;
  // How many of the current call's predictions have been passed on. A retried call sends these again.
  int64_t passed_on_ = 0;
};

// The COCO file that the results go with, if one is named. If it is a detector's only path, its photos take its place.
std::optional<CocoListing> take_annotations(const Arguments& arguments, const v1::Job& job,
                                            std::vector<std::string>& paths) {
  std::optional<CocoListing> listing;
  if (job.predicts_boxes() && paths.size() == 1 && lower_name(paths.front()).ends_with(".json")) {
    listing = CocoListing::require(paths.front());
    paths = listing->find_photos();
  }
  if (arguments.annotations.empty()) return listing;
  if (!job.predicts_boxes()) refuse("--annotations is for a detector, and the job's task is {}", job.spec().task());
  if (arguments.output.empty()) refuse("--annotations gives its ids to predictions.json; name a folder with -o");
  return CocoListing::require(arguments.annotations);
}

}  // namespace

ExitStatus predict(const Arguments& arguments) {
  if (arguments.csv && arguments.json && arguments.output.empty()) refuse("give --csv or --json, not both");
  Connection connection(arguments.location, Purpose::kCompute);
  std::vector<std::string> paths = arguments.paths;
  const std::vector<std::string> jobs = take_jobs(connection, arguments.id, paths);
  const v1::Job job = fetch_job(connection, jobs.front());
  const std::vector<std::string> extensions(job.input_extensions().begin(), job.input_extensions().end());
  const std::optional<CocoListing> annotations = take_annotations(arguments, job, paths);
  const std::vector<std::string> input_names(job.input_names().begin(), job.input_names().end());
  std::vector<Input> inputs = job.predicts_boxes() ? find_photos(paths, extensions)
                                                   : find_inputs(paths, extensions, job.predicts_masks(), input_names);
  Grouping grouping = group_inputs(job, inputs);

  const std::string& separator = job.spec().data().label_separator();
  Predictor predictor(connection, request_for(jobs, arguments), inputs, std::move(grouping),
                      {.prints_json = arguments.json,
                       .writes_csv = arguments.csv,
                       .folder = arguments.output,
                       .has_masks = job.predicts_masks(),
                       .has_boxes = job.predicts_boxes(),
                       .label_separator = separator.empty() ? ";" : separator},
                      annotations);
  if (!arguments.output.empty()) make_folder(arguments.output);
  const bool read_all = predictor.run();
  for (const std::string& named : jobs) {
    if (names_job(connection, named)) warn_of_damage(fetch_job(connection, named));  // It may have been deleted.
  }
  return read_all ? kDone : kRefused;
}

}  // namespace traind::trainctl
