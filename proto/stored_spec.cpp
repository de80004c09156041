#include "proto/stored_spec.h"

#include <cstdint>

namespace traind {

void upgrade_stored_spec(v1::JobSpec& spec) {
  if (spec.optimizer().ema() > 0 && !spec.optimizer().has_ema_warmup()) spec.mutable_optimizer()->set_ema_warmup(false);
  if (spec.validation().has_metric() && !spec.validation().has_mode()) {
    spec.mutable_validation()->set_mode(spec.validation().metric() == "loss" ? "min" : "max");
  }
  if (!spec.has_data()) return;
  v1::DataSpec& data = *spec.mutable_data();
  // Only a job that splits by a fraction, in any phase, has a seed for it.
  if (data.has_split_seed() && !data.has_split_by()) data.set_split_by("position");
  if (data.format() == "image_folder" && !data.has_alpha()) {
    data.set_alpha("drop");
    data.set_crop_mode("center");
    data.add_pixel_range(0);
    data.add_pixel_range(UINT16_MAX);
  }
  if (data.format() == "volumes" && !data.has_orientation()) data.set_orientation("stored");
  // Masks held the classes' numbers, whichever of them occurred.
  const bool has_masks = data.format() == "volumes" || (data.format() == "npy" && spec.loss().name() == "dice_ce");
  if (has_masks && data.label_values().empty()) {
    for (int32_t value = 0; value < spec.model().num_classes(); ++value) data.add_label_values(value);
  }
}

void upgrade_stored_validation(v1::Validation& validation) {
  if (!validation.scores().empty()) return;
  if (validation.has_top1()) (*validation.mutable_scores())["top1"] = validation.top1();
  if (validation.has_top5()) (*validation.mutable_scores())["top5"] = validation.top5();
  if (validation.has_dice()) (*validation.mutable_scores())["dice"] = validation.dice();
}

}  // namespace traind
