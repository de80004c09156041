#include <nlohmann/json.hpp>

#include "engine/data/boxes/box_renderer.h"
#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "proto/json.h"
#include "worker/config/loss_defaults.h"
#include "worker/config/step_config.h"
#include "worker/inference/queries.h"
#include "worker/inference/saved_model.h"
#include "worker/onnx/export/translation.h"
#include "worker/onnx/user_graph.h"
#include "worker/plan/footprint.h"

namespace traind {
namespace {

// Its keys are sorted, so the order of a protobuf map does not reach the file.
using Json = nlohmann::json;

// What `predict` does to a photo. A checkpoint leaves out the keys that it had no say in.
void describe_photos(const PhaseSettings& phase, Json& preprocessing) {
  const Transform transform = plain_transform(phase);
  preprocessing["mean"] = preprocessing["std"] = Json::array();
  for (int64_t channel = 0; channel < transform.channels; ++channel) {
    preprocessing["mean"].push_back(transform.mean_of(channel));
    preprocessing["std"].push_back(transform.std_of(channel));
  }
  preprocessing["interpolation"] = transform.interpolation == Interpolation::kBicubic ? "bicubic" : "bilinear";
  preprocessing["alpha"] = phase.data.has_alpha() ? phase.data.alpha() : "white";
  preprocessing["crop_mode"] = phase.data.has_crop_mode() ? phase.data.crop_mode() : "center";
  preprocessing["crop_pct"] = transform.crop_pct;
  if (transform.boxes) preprocessing.update({{"crop_mode", "letterbox"}, {"crop_pct", 1.0}, {"fill", kPaddingLevel}});
}

// What `predict` does to a volume, or to an image that gets a mask.
void describe_cases(const SavedModel& model, Json& preprocessing) {
  preprocessing["overlap"] = sliding_windows(model.phase()).overlap;
  const internal::Preprocessing& recorded = model.manifest().preprocessing();
  if (!model.knows_preprocessing() || recorded.interpolation().empty() || !recorded.normalization().empty()) return;
  // "case" does not clip, so a case that is clipped and then standardised by itself has no name.
  if (!recorded.mean().empty() || recorded.clip().empty()) {
    preprocessing["normalization"].push_back(recorded.mean().empty() ? "case" : "fixed");
  }
}

Metadata metadata_of(const SavedModel& model, Metadata metadata) {
  const PhaseSettings& phase = model.phase();
  const auto& size = model.manifest().preprocessing().input_size();
  Json preprocessing = Json::parse(to_json(model.manifest().preprocessing()));
  if (phase.task.has_masks()) {
    if (phase.model.spatial_axes == 3 || phase.format.resamples()) describe_cases(model, preprocessing);
  } else if (model.knows_preprocessing() && size.size() == 3 && (size[0] == 1 || size[0] == 3)) {
    describe_photos(model.photo_phase(), preprocessing);
  }
  if (phase.data.has_input_columns()) preprocessing["input_columns"] = Json::parse(to_json(phase.data.input_columns()));
  metadata["preprocessing"] = preprocessing.dump();
  metadata["task"] = phase.task.name;
  metadata.erase("format");  // It is that of the tensors' file.
  return metadata;
}

// Location::decode() for all locations at once, to each box's left, top, right and bottom.
Value decoded_boxes(Value numbers, const Pyramid& pyramid, StateTable& state) {
  const auto per_location = [&](const char* name, std::vector<double Location::*> fields) {
    const Shape shape{pyramid.locations(), std::ssize(fields)};
    const auto contents = [pyramid, fields = std::move(fields)] {
      std::vector<float> values;
      for (int64_t number = 0; number < pyramid.locations(); ++number) {
        for (const auto field : fields) values.push_back(static_cast<float>(pyramid.at(number).*field));
      }
      return values;
    };
    return state.declare(numbers.graph(),
                         {.name = name, .shape = shape, .role = StateRole::kConstant, .contents = contents});
  };
  numbers.graph().set_label("decode");
  const Value strides = per_location("decode.strides", {&Location::stride});
  const Value centres =
      per_location("decode.locations", {&Location::x, &Location::y}) + slice(numbers, 2, 0, 2) * strides;
  const Value log_sides = slice(numbers, 2, 2, 2);
  const Value most = constant_like(numbers, kMostLogSide);
  const Value half_sides = exp(select(greater(log_sides, most), most, log_sides)) * (strides * (kUsualSide / 2));
  return concat({centres - half_sides, centres + half_sides}, 2);
}

Value output_of(Graph& graph, std::string_view name) {
  const auto found = std::ranges::find_if(graph.nodes(), [&](const Node& node) {
    return node.op == &kOutput && std::any_cast<const Port&>(node.attributes).name == name;
  });
  return {graph, found->inputs[0]};
}

onnx::Export export_built_in(const PhaseSettings& phase, const SafetensorsReader& trained, const Metadata& metadata) {
  std::vector<std::string> outputs{phase.task.has_values() ? "values" : "logits"};
  TaskDef task = phase.task;
  if (task.has_boxes()) {
    outputs = {"boxes", "scores"};
  } else {
    task.predict = [](Value logits) { return logits; };
  }
  const auto build = [&](int64_t batch, StateTable& state) {
    StepConfig config = step_config(phase);
    config.task = &task;
    config.batch = config.batch.with_batch_size(batch);
    config.target_scale = {};  // The model file's head has it folded in.
    Graph graph = prediction_graph(config, state);
    const Value rows = output_of(graph, ports::kPredictions);
    if (task.has_boxes()) {
      output(outputs[0], decoded_boxes(slice(rows, 2, 0, kBoxNumbers), plain_transform(phase).pyramid(), state));
      output(outputs[1], slice(rows, 2, kBoxNumbers, rows.shape()[2] - kBoxNumbers));
    } else {
      output(outputs[0], rows);
    }
    return graph;
  };
  return onnx::translate(phase.model.name, build, outputs, trained, metadata);
}

// The classes' names and the metadata, as the checkpoint's files and the copies that are made of them hold them.
int64_t description_bytes(const SavedModel& model, const Metadata& metadata) {
  constexpr int64_t kCopies = 16;
  int64_t bytes = std::ssize(model.output_names()) * int64_t{sizeof(std::string)};
  for (const auto& [key, value] : metadata) bytes += std::ssize(value);
  return kCopies * bytes + output_list_bytes(model.phase().job);
}

// Opening an imported segmenter tries it out at the job's size, and the matrices of its resizes grow with that.
int64_t trial_bytes(const PhaseSettings& phase) {
  if (!phase.job.model().has_onnx() || !phase.model.segments) return 0;
  StateTable table;
  prediction_graph(step_config(phase), table);
  int64_t numbers = 0;
  for (const StateSpec& spec : table.specs()) numbers += spec.role == StateRole::kConstant ? spec.shape.count() : 0;
  constexpr int64_t kBytesEach = 24;  // The importer's double, and the copies that declaring it makes as a float.
  return numbers * kBytesEach;
}

}  // namespace

void export_graph(const internal::ExportTask& task, Reporter& reporter) {
  internal::Query query = task.query();
  query.mutable_device()->clear_gpu();  // Nothing is computed, so no GPU's libraries are loaded.
  const SavedModel model(query, 1, reporter);
  const std::shared_ptr trained = open_checkpoint_weights("the checkpoint", query.checkpoint_folder());
  const Metadata metadata = metadata_of(model, trained->reader.metadata());
  const onnx::Export file =
      query.spec().model().has_onnx()
          ? onnx::UserGraph::open_kept(query.folders().model()).exported(trained->reader, metadata)
          : export_built_in(model.phase(), trained->reader, metadata);

  constexpr int64_t kCodeBytes = 4 << 20;  // The pages of the program that an idle worker has not touched.
  const int64_t bytes = kProcessBytes + kCodeBytes + model.phase().model.host_bytes + trial_bytes(model.phase()) +
                        description_bytes(model, metadata) + file.bytes;
  internal::Need need;
  task.query().device().has_gpu() ? need.set_host_bytes(bytes) : need.set_bytes(bytes);
  reporter.reserve(need);
  file.write(task.file());
}

}  // namespace traind
