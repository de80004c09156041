#include "server/store/stored_scores.h"

#include "proto/stored_spec.h"

namespace traind {

void mark_applicable_scores(v1::Validation& validation, const v1::JobSpec& spec, bool has_dice) {
  const v1::Validation stored = validation;
  validation.clear_top1();
  validation.clear_top5();
  validation.clear_dice();
  if (spec.loss().name() == "mse") return;
  if (has_dice || spec.validation().metric() == "dice" || spec.loss().name() == "dice_ce" ||
      spec.model().name() == "unet3d" || spec.data().format() == "volumes") {
    validation.set_dice(stored.dice());
  } else {
    validation.set_top1(stored.top1());
    if (spec.model().num_classes() > 5) validation.set_top5(stored.top5());
  }
  upgrade_stored_validation(validation);
}

}  // namespace traind
