#include "proto/field_rules.h"
#include "proto/json.h"
#include "tests/worker/jobs.h"

namespace traind {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Spec : public JobTest {
 protected:
  Spec() {
    write_photos(root / "photos/cat", 20);
    write_photos(root / "photos/dog", 20);
    write_file(root / "a-images-idx3-ubyte", idx_file({40, 4, 6}, std::string(480, '\0') + std::string(480, '\xff')));
    write_file(root / "a-labels-idx1-ubyte", idx_file({40}, std::string(40, '\4')));
  }

  Recipe resolved(const v1::JobSpec& spec) { return resolve(spec, {DataRoots({root}), root}, 2); }

  std::string refusal(const v1::JobSpec& spec, ErrorCode expected = ErrorCode::kInvalidArgument) {
    try {
      plan(spec);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), expected) << error.what();
      return error.what();
    }
    return "no error";
  }

  static v1::JobSpec with_model(const std::string& name, v1::JobSpec spec) {
    spec.mutable_model()->set_name(name);
    return spec;
  }

  const std::string idx = R"("format": "idx", "train": "a-images-idx3-ubyte")";
};

TEST(Tasks, HaveAllTheLossesThatAJobMayNameAndNoOthers) {
  std::set<std::string> losses;
  for (const TaskDef* task : all_tasks()) {
    for (const LossDef& loss : task->losses) losses.emplace(loss.name);
  }
  EXPECT_THAT(choices_of(*v1::LossSpec::descriptor()->FindFieldByName("name")),
              testing::UnorderedElementsAreArray(losses));
}

TEST_F(Spec, FillsInEveryDefault) {
  const v1::JobSpec expected = job(
      R"("tensorboard": false, "preemptible": true, "task": "classify",
         "priority": 0, "seed": 0, "epochs": 10, "size": 224, "batch": 32, "precision": "fp32", "devices": 1, "nodes": 1,
         "optimizer": {"name": "adamw", "lr": 0.001, "betas": [0.9, 0.999], "weight_decay": 0.01,
                       "decay_norm_and_bias": false, "layer_decay": 1, "clip_norm": 0, "ema": 0},
         "schedule": {"name": "cosine", "warmup_epochs": 0.5, "warmup_lr": 0, "min_lr": 0},
         "loss": {"name": "cross_entropy", "label_smoothing": 0}, "memory": {"empty_cache_on_set_data": true},
         "validation": {"every_epochs": 1, "skip_until_epoch": 0, "metric": "top1", "mode": "max"},
         "checkpoint": {"every_steps": 0, "every_seconds": 600, "keep_last": 2, "keep_best": 1})",
      R"("format": "image_folder", "validation_fraction": 0.1, "split_seed": 0, "split_by": "name", "shuffle": true,
         "alpha": "white", "crop_mode": "center", "crop_pct": 0.875,
         "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "interpolation": "bilinear",
         "augment": {"enabled": true, "crop_scale": [0.08, 1], "flip": 0, "rand_augment": 0, "erase": 0,
                     "brightness": 0, "noise": 0, "mixup": 0, "cutmix": 0, "mix_batches": 1}, "train": ")" +
          (root / "photos").string() + "\"",
      R"("num_classes": 2, "in_channels": 3, "global_pool": "avg", "zero_init_last": true, "drop_rate": 0,
         "drop_path_rate": 0, "freeze_norm": false)");
  const Recipe recipe = resolved(job("", R"("train": "./set/../photos/")"));
  EXPECT_EQ(to_json(recipe.spec), to_json(expected));
  EXPECT_THAT(recipe.classes, ElementsAre("cat", "dog"));
  EXPECT_EQ(recipe.phases[0].validation->samples.size(), 4);

  const v1::JobSpec measured = resolved(job("", idx)).spec;
  EXPECT_THAT(measured.shape(), ElementsAre(4, 6));
  EXPECT_THAT(measured.data().mean(), ElementsAre(0.5));
  EXPECT_THAT(measured.data().std(), ElementsAre(0.5));
  EXPECT_EQ(measured.model().num_classes(), 5);
}

TEST_F(Spec, ResolvingAgainChangesNothing) {
  for (const v1::JobSpec& spec :
       {job("", photos), job("", idx), with_model("unet3d", job("", synthetic)),
        with_model("vit_tiny_patch16_224", job(R"("micro_batch": 3, "phases": [{"epochs": 1}])", synthetic)),
        job(R"("batch": 4)",
            photos + R"(, "validation_list": ["cat/003.png"], "augment": {"mixup": 1, "mix_batches": 2})"),
        job(R"("precision": "bf16")", synthetic + R"(, "mean": [1])"),
        job(R"("batch": 4, "optimizer": {"name": "sgd"}, "schedule": {"name": "constant"})", npy),
        job(R"("phases": [{"epochs": 1, "size": 8, "lr": 1, "lr_end": 2, "data": {"validation": "photos", "std": [1]}},
                          {"epochs": 2, "batch": 2, "lr": 2, "lr_end": 0, "data": {"augment": {"enabled": false}}}])",
            photos)}) {
    const v1::JobSpec once = resolved(spec).spec;
    const Recipe twice = resolved(once);
    EXPECT_EQ(to_json(twice.spec), to_json(once));
    EXPECT_THAT(twice.warnings, ElementsAre());
  }
}

TEST_F(Spec, PhasesInheritWhatTheyLeaveOut) {
  const Recipe recipe = resolved(job(R"("size": 16, "batch": 4, "schedule": {"warmup_epochs": 2.5}, "phases": [
      {"epochs": 2, "data": {"augment": {"crop_scale": [0.5, 0.6]}}},
      {"epochs": 1, "size": 8, "batch": 10, "data": {"validation_fraction": 0, "augment": {"enabled": false}}}])",
                                     photos + R"(, "augment": {"flip": 0.5})"));
  const Transform& first = recipe.phases[0].train.options.transform;
  const Transform& second = recipe.phases[1].train.options.transform;
  EXPECT_THAT(*first.crop_scale, ElementsAre(0.5, 0.6));
  EXPECT_EQ(std::tuple(first.width, first.flip, second.width, second.flip), std::tuple(16, 0.5, 8, 0));
  EXPECT_FALSE(second.crop_scale || recipe.phases[1].validation);
  EXPECT_EQ(recipe.total_steps, 2 * 9 + 4);
  EXPECT_EQ(recipe.phases[1].schedule.warmup_steps, 2 * 9 + 2);

  const v1::JobSpec inexact =
      job(R"("batch": 1, "schedule": {"warmup_epochs": 0.29})", synthetic + R"(, "samples": 100)");
  EXPECT_EQ(resolved(inexact).phases[0].schedule.warmup_steps, 29);
}

TEST_F(Spec, RefusalsNameTheFieldAndTheCause) {
  std::filesystem::create_directory(root / "empty");
  std::string phases = R"({"epochs": 1})";
  for (int count = 1; count <= 256; ++count) phases += R"(,{"epochs": 1})";
  const std::vector<std::pair<v1::JobSpec, std::string>> cases{
      {with_model("resent50", job("", synthetic)), "did you mean \"resnet50\""},
      {job("", ""), "data.train is required"},
      {job("", R"("train": "absent")"), "data.train: cannot open " + (root / "absent").string()},
      {job("", R"("train": "empty")"), "empty has 0 images"},
      {job("", npy), "has 12 training samples, fewer than one batch of 32"},
      {job(R"("batch": 4)", npy, R"("num_classes": 2)"), "has the label 2, out of range for 2 classes"},
      {job(R"("batch": 4, "size": 16)", npy), "npy data is used as it is"},
      {job("", npy + R"(, "augment": {"crop_scale": [0.5, 1]})"), "data.augment.crop_scale cannot be used"},
      {job("", photos + R"(, "samples": 5)"), "data.samples cannot be used"},
      {job("", photos + R"(, "mean": [1, 2])"), "data.mean has 2 values"},
      {job(R"("phases": [{"epochs": 1}, {"epochs": 1, "batch": 0}])", photos),
       "phases[1].batch must be at least 1, not 0"},
      {job(R"("phases": [{"epochs": 1, "lr": 1, "lr_end": 1}, {"epochs": 1}])", photos), "phases[1].lr is missing"},
      {job(R"("phases": [{"epochs": 1, "lr": 1, "lr_end": 1}], "schedule": {"name": "linear"})", photos),
       "schedule cannot"},
      {job(R"("phases": [)" + phases + "]", photos), "the limit is 256"},
      {job(R"("epochs": 2000000000)", synthetic), "over 2147483647 steps"},
      {job(R"("optimizer": {"betas": [0.9, 1]})", photos), "optimizer.betas[1] must be at least 0 and below 1"},
      {job(R"("optimizer": {"name": "adam"})", photos), "did you mean \"adamw\""},
      {job(R"("optimizer": {"momentum": 0.5})", photos), "optimizer.momentum cannot be used"},
      {job(R"("optimizer": {"name": "lars", "betas": [0.5, 0.5]})", photos), "lars has momentum instead"},
      {job(R"("memory": {"budget": "lots"})", photos), "memory.budget must be \"min\" or a size"},
      {job(R"("optimizer": {"ema": 1})", photos), "optimizer.ema must be at least 0 and below 1"},
      {job("", photos, R"("weights": "ftp://a/b")"), "or start with s3:// or gs:// or upload://"},
      {job(R"("resume_from": "last.safetensors")", photos), "resume_from must start with job://"},
      {job("", photos, R"("freeze": ["layer5"])"), "layer5"},
      {job("", photos, R"("filters": [8])"), "model.filters"},
      {job("", photos + R"(, "clip": [0, 1])"), "data.clip cannot be used"},
      {job("", photos + R"(, "validation_list": ["cat/none.png"])"), "data.validation_list"},
      {job("", photos + R"(, "augment": {"mix_batches": 4})"), "needs mixup or cutmix"},
      {job("", npy + R"(, "augment": {"rand_augment": 9})"), "data.augment.rand_augment cannot be used"},
      {job("", R"("format": "volumes", "train": "set")"), "resnet18 takes images"},
      {job(R"("validation": {"overlap": 0.25})", photos), "validation.overlap cannot be used"},
      {job(R"("validation": {"metric": "dice"})", photos), "has top1, top5, macro_f1, loss"},
      {job(R"("loss": {"name": "dice_ce"})", photos), "a label for each pixel or voxel"},
      {job(R"("shape": [8, 8, 8])", photos), "must be two numbers"},
      {with_model("unet3d", job("", photos)), "unet3d takes volumes"},
      {with_model("unet3d", job("", npy)), "unet3d takes volumes"},
      {with_model("unet3d", job("", R"("format": "volumes", "train": "set", "mean": 1)")), "data.std is missing"},
      {job(R"("loss": {"name": "mse"})", photos), "needs values to regress"},
      {job(R"("validation": {"target": 93})", photos), "runs from 0 to 1"},
      {job(R"("validation": {"patience": 2})", synthetic), "no validation set"}};
  for (const auto& [spec, message] : cases) EXPECT_THAT(refusal(spec), HasSubstr(message));
  EXPECT_THAT(refusal(job("", R"("train": "..")"), ErrorCode::kPermissionDenied), HasSubstr("outside the data roots"));
}

TEST_F(Spec, WhatChangesNothingIsAcceptedWithAWarning) {
  const Recipe harmless = resolved(job(R"("precision": "fp16", "optimizer": {"ema": 0, "nesterov": false})",
                                       synthetic + R"(, "augment": {"mixup": 0})", R"("freeze_norm": false)"));
  EXPECT_THAT(harmless.warnings,
              ElementsAre(HasSubstr("a CPU trains in fp32"), HasSubstr("optimizer.nesterov has no effect")));
}

TEST_F(Spec, TheDefaultsFollowTheModel) {
  const v1::JobSpec vit = resolved(with_model("vit_tiny_patch16_224", job("", photos))).spec;
  EXPECT_EQ(std::tuple(vit.optimizer().lr(), vit.model().global_pool()), std::tuple(1e-4, "token"));
  const v1::JobSpec unet = resolved(with_model("unet3d", job("", synthetic + R"(, "validation_fraction": 0.5)"))).spec;
  EXPECT_EQ(std::tuple(unet.size(), unet.batch(), unet.loss().name(), unet.validation().metric(),
                       unet.validation().overlap()),
            std::tuple(128, 2, "dice_ce", "dice", 0.5));
}

TEST_F(Spec, AValidationListMayBeATextFile) {
  write_file(root / "held.txt", "\uFEFFcat/001.png\r\n\r\ndog/002.png \r\n");
  const Recipe recipe = resolved(job("", photos + R"(, "validation_list": ["held.txt"])"));
  EXPECT_THAT(recipe.spec.data().validation_list(), ElementsAre("cat/001.png", "dog/002.png"));
  EXPECT_EQ(recipe.phases[0].train.samples.size(), 38);
}

TEST_F(Spec, SlicesShrinkTheArenaAndTheirSumsCountInEveryPhase) {
  const v1::Plan planned =
      plan(job(R"("size": 128, "phases": [{"epochs": 1}, {"epochs": 1, "micro_batch": 5}])", synthetic));
  const v1::PhasePlan& whole = planned.phases(0);
  const v1::PhasePlan& sliced = planned.phases(1);
  EXPECT_LT(sliced.arena_bytes(), whole.arena_bytes() / 2);
  EXPECT_NEAR(sliced.step_flops() / whole.step_flops(), 1, 0.01);
  EXPECT_EQ(sliced.state_bytes(), whole.state_bytes());
  EXPECT_GT(whole.state_bytes(), 4 * planned.parameters() * 4);
}

TEST_F(Spec, ThePrecisionFollowsTheGpu) {
  const auto precision = [&](const std::string& asked, bool has_bf16) {
    const gpu::DeviceInfo gpu{.name = "T4", .has_bf16 = has_bf16};
    return resolve(job(asked, synthetic), {DataRoots({root}), root}, 2, gpu).phases[0].train_step.precision;
  };
  EXPECT_EQ(precision("", true), DType::kBF16);
  EXPECT_EQ(precision("", false), DType::kF32);
  EXPECT_EQ(precision(R"("precision": "fp16")", false), DType::kF16);
  EXPECT_THAT(error_of([&] { precision(R"("precision": "bf16")", false); }), HasSubstr("the T4 does not have"));
}

TEST_F(Spec, EmptyPhotosAreAWarningUpToOnePercent) {
  write_photos(root / "photos/cat", 80);
  write_file(root / "photos/dog/a\xff.jpg", "");
  EXPECT_THAT(plan(job("", photos)).warnings(),
              ElementsAre(AllOf(HasSubstr("1 of 101 files"), HasSubstr(R"(dog/a\xff.jpg)"))));
  write_file(root / "photos/dog/b.jpg", "");
  EXPECT_THAT(refusal(job("", photos)), HasSubstr("over 1%"));
}

TEST_F(Spec, ThePlanCountsAnArenaThatIsKept) {
  const std::string phases = R"("phases": [{"epochs": 1, "size": 224}, {"epochs": 1, "size": 32}])";
  const v1::Plan released = plan(job(phases, synthetic));
  const v1::Plan kept = plan(job(phases + R"(, "memory": {"empty_cache_on_set_data": false})", synthetic));
  EXPECT_EQ(released.parameters(), 11'689'512);  // timm's count.
  EXPECT_EQ(released.peak_bytes(), released.phases(0).peak_bytes());
  EXPECT_LT(released.phases(1).arena_bytes(), released.phases(0).arena_bytes());
  EXPECT_EQ(kept.phases(1).arena_bytes(), released.phases(0).arena_bytes());
}

}  // namespace
}  // namespace traind
