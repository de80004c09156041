#include "server/store/upgrade.h"

#include <vector>

#include "proto/stored_spec.h"

namespace traind {
namespace {

bool says_it_segments(const v1::JobSpec& spec) {
  return spec.validation().metric() == "dice" || spec.loss().name() == "dice_ce" || spec.model().name() == "unet3d" ||
         spec.data().format() == "volumes" || !spec.data().label_values().empty();
}

// Empty for an ONNX graph that may label samples or pixels. Its worker then tells by the graph.
std::string_view task_of(const v1::Job& job) {
  const v1::JobSpec& spec = job.spec();
  if (spec.loss().name() == "mse") return "regress";
  if (says_it_segments(spec) || job.validation().has_dice()) return "segment";
  const bool has_one_label = spec.data().format() == "image_folder" || spec.data().format() == "idx" ||
                             spec.validation().metric().starts_with("top") || job.validation().top1() > 0;
  return has_one_label || !spec.model().has_onnx() ? "classify" : "";
}

std::vector<std::string> input_extensions(const std::string& format) {
  if (format == "volumes") return {".nii", ".nii.gz", ".npy"};
  if (format == "npy") return {".npy"};
  return {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"};
}

}  // namespace

void mark_applicable_scores(v1::Validation& validation, const v1::JobSpec& spec, bool has_dice) {
  const v1::Validation stored = validation;
  validation.clear_top1();
  validation.clear_top5();
  validation.clear_dice();
  if (spec.loss().name() == "mse") return;
  if (has_dice || says_it_segments(spec)) {
    validation.set_dice(stored.dice());
  } else {
    validation.set_top1(stored.top1());
    if (spec.model().num_classes() > 5) validation.set_top5(stored.top5());
  }
  upgrade_stored_validation(validation);
}

void upgrade_manifest_validation(v1::Validation& validation, const v1::JobSpec& spec) {
  // No job has both. A manifest that does was written before a score could be absent.
  if (validation.has_top1() && validation.has_dice()) mark_applicable_scores(validation, spec, validation.dice() > 0);
  upgrade_stored_validation(validation);
}

void upgrade_stored_job(v1::Job& job) {
  upgrade_stored_spec(*job.mutable_spec());
  if (job.has_validation()) upgrade_stored_validation(*job.mutable_validation());
  if (const std::string_view task = task_of(job); !job.spec().has_task() && !task.empty()) {
    job.mutable_spec()->set_task(std::string(task));
  }
  const std::vector<std::string> extensions = input_extensions(job.spec().data().format());
  job.mutable_input_extensions()->Assign(extensions.begin(), extensions.end());
  job.set_predicts_masks(job.spec().task() == "segment");
}

bool has_redefined_score(const v1::Validation& validation) { return validation.has_dice(); }

}  // namespace traind
