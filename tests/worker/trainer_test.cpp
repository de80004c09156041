#include "worker/train/trainer.h"

#include <fcntl.h>

#include <limits>

#include "engine/checkpoint/safetensors.h"
#include "proto/json.h"
#include "tests/worker/jobs.h"
#include "traind/internal/manifest.pb.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

// Everything that one attempt reported.
struct Attempt {
  void note(const internal::WorkerMessage& message) {
    if (message.has_validation()) validations.push_back(message.validation());
    if (message.has_checkpoint()) checkpoints.push_back(message.checkpoint());
    if (!message.has_progress()) return;
    last = message.progress();
    for (const v1::StepRecord& step : last.steps()) {
      losses.push_back(step.loss());
      rates.push_back(step.lr());
    }
    if (!last.steps().empty()) cached_by_phase[last.phase()] = last.memory().cached_bytes();
  }

  std::vector<double> losses;
  std::vector<double> rates;
  std::vector<v1::Validation> validations;
  std::vector<internal::StagedCheckpoint> checkpoints;
  std::map<int, int64_t> cached_by_phase;
  internal::Progress last;
  internal::Finished finished;
  std::string error;

  fs::path latest() const { return checkpoints.back().folder(); }
};

struct Recorder : Reporter {
  void send(const internal::WorkerMessage& message) override { attempt.note(message); }
  void reserve(const internal::Need& /*need*/) override {}
  // Each chunk of the data, each step and each validation batch counts as one.
  bool suspend_requested() override { return --steps_allowed <= 0; }

  int steps_allowed = 0;
  Attempt attempt;
};

template <typename Message>
std::vector<int> at_steps(const std::vector<Message>& messages) {
  std::vector<int> steps(messages.size());
  std::ranges::transform(messages, steps.begin(), &Message::step);
  return steps;
}

// They are hashed before the first step. These tests' arrays are one chunk.
int chunks_of(const v1::Plan& plan) {
  const std::string& format = plan.spec().data().format();
  if (format != "image_folder") return format == "npy" ? 1 : 0;
  return static_cast<int>(plan.phases(0).train_samples() + plan.phases(0).validation_samples());
}

std::string contents(const fs::path& path) { return File::open(path, O_RDONLY).read_all(); }

class Training : public JobTest {
 protected:
  Attempt train(const v1::Plan& plan, int steps_allowed = 1000, const fs::path& resume = {}) {
    internal::TrainTask task;
    *task.mutable_spec() = plan.spec();
    task.add_data_roots(root);
    *task.mutable_device() = device();
    task.set_staging_folder(root / fmt::format("attempt-{}", ++attempts_));
    task.set_resume_folder(resume);
    task.set_planned_bytes(plan.peak_bytes());
    task.set_total_steps(plan.total_steps());
    fs::create_directory(task.staging_folder());
    Recorder recorder;
    Attempt& attempt = recorder.attempt;
    recorder.steps_allowed = steps_allowed + chunks_of(plan);
    attempt.error = error_of([&] { attempt.finished = train_job(task, 2, recorder); });
    EXPECT_EQ(std::distance(fs::directory_iterator(task.staging_folder()), {}), attempt.checkpoints.size());
    return attempt;
  }

  // Has no state, which keeps checkpoints small.
  const std::string plain_sgd = R"("optimizer": {"name": "sgd", "momentum": 0, "lr": 0.001})";

 private:
  int attempts_ = 0;
};

TEST_F(Training, ResumingGivesTheSameBitsInAnEpochAndAtAPhaseEdge) {
  write_photos(root / "photos/cat", 7);
  write_photos(root / "photos/dog", 7);
  const v1::Plan planned = plan(job(R"("checkpoint": {"keep_best": 0},
      "phases": [{"epochs": 1, "size": 12, "batch": 4}, {"epochs": 1, "size": 8, "batch": 6}])",
                                    photos));
  const Attempt whole = train(planned);
  const Attempt first = train(planned, 2);
  const Attempt second = train(planned, 1, first.latest());
  const Attempt third = train(planned, 1000, second.latest());
  EXPECT_EQ(std::pair(first.losses.size(), second.losses.size()), std::pair(size_t{2}, size_t{1}));
  EXPECT_TRUE(first.finished.suspended() && second.finished.suspended() && !third.finished.suspended());

  std::vector<double> losses;
  for (const Attempt* part : {&first, &second, &third})
    losses.insert(losses.end(), part->losses.begin(), part->losses.end());
  EXPECT_EQ(losses.size(), 5);
  EXPECT_EQ(losses, whole.losses);
  EXPECT_EQ(to_json(third.validations.at(0)), to_json(whole.validations.at(1)));
  for (const char* name : {"model.safetensors", "optimizer.safetensors"}) {
    EXPECT_TRUE(contents(third.latest() / name) == contents(whole.latest() / name)) << name;
  }

  const Attempt after_the_end = train(planned, 1000, third.latest());
  EXPECT_TRUE(after_the_end.losses.empty() && after_the_end.checkpoints.empty() && !after_the_end.finished.suspended());
  fs::rename(root / "photos/dog/000.png", root / "photos/dog/100.png");
  EXPECT_THAT(train(planned, 1000, first.latest()).error, HasSubstr(R"("dog/100.png" is new)"));
  write_photos(root / "photos/dog", 1);
  EXPECT_THAT(train(planned, 1000, first.latest()).error, HasSubstr("data.train had 14 samples, and now has 15"));
  fs::rename(root / "photos/dog", root / "photos/fox");
  EXPECT_THAT(train(planned, 1000, first.latest()).error, HasSubstr(R"(has the new class "fox")"));
}

TEST_F(Training, ValidatesAndSavesWhenAsked) {
  const Attempt attempt = train(plan(job(plain_sgd + R"(, "batch": 5, "epochs": 9, "max_steps": 13,
      "validation": {"every_epochs": 2, "skip_until_epoch": 3}, "checkpoint": {"every_steps": 8, "keep_best": 0})",
                                         npy + R"(, "validation": "set")")));
  EXPECT_THAT(at_steps(attempt.validations), ElementsAre(8, 12, 13));
  ASSERT_THAT(at_steps(attempt.checkpoints), ElementsAre(8, 13));
  EXPECT_EQ(attempt.validations.back().samples(), 12);
  EXPECT_EQ(attempt.validations.back().epoch(), 7);

  internal::Manifest manifest;
  from_json(contents(attempt.latest() / "manifest.json"), manifest);
  EXPECT_EQ(manifest.format_version(), 1);
  EXPECT_EQ(manifest.validation().step(), 13);
  EXPECT_EQ(manifest.files(0).bytes(), fs::file_size(attempt.latest() / manifest.files(0).name()));
  const SafetensorsReader model(File::open(attempt.latest() / "model.safetensors", O_RDONLY));
  EXPECT_EQ(model.tensors().size(), 122);  // As timm's state_dict has.
  EXPECT_EQ(model.tensors().at("conv1.weight").shape, (Shape{64, 2, 7, 7}));
  EXPECT_EQ(model.tensors().at("bn1.num_batches_tracked").dtype, "I64");
  EXPECT_THAT(model.read("bn1.num_batches_tracked", {}), ElementsAre(13));
  EXPECT_EQ(model.metadata().at("classes"), R"(["0","1","2"])");
}

TEST_F(Training, ASuspensionInAValidationSavesTheStepBeforeIt) {
  // The second phase has no pace yet to tell how long its validation will take, so it keeps a spare.
  const v1::Plan planned = plan(job(plain_sgd + R"(, "phases": [{"epochs": 1, "batch": 6}, {"epochs": 1, "batch": 12}],
      "validation": {"skip_until_epoch": 2})",
                                    npy + R"(, "validation": "set")"));
  const Attempt whole = train(planned);
  EXPECT_THAT(at_steps(whole.checkpoints), ElementsAre(3));
  const Attempt suspended = train(planned, 4);
  ASSERT_THAT(at_steps(suspended.checkpoints), ElementsAre(2, 3));

  const Attempt after_a_kill = train(planned, 1000, suspended.checkpoints[0].folder());
  EXPECT_EQ(to_json(after_a_kill.validations.at(0)), to_json(whole.validations.at(0)));
  EXPECT_TRUE(contents(after_a_kill.latest() / "model.safetensors") == contents(whole.latest() / "model.safetensors"));
}

TEST_F(Training, StopsAtTheTargetOrWhenPatienceIsSpent) {
  // With three classes, top5 is always 1. Only a stored job can go by it.
  const auto planned = [&](const std::string& rule) {
    v1::Plan stored =
        plan(job(plain_sgd + R"(, "batch": 12, "validation": {)" + rule + "}", npy + R"(, "validation": "set")"));
    stored.mutable_spec()->mutable_validation()->set_metric("top5");
    return stored;
  };
  const Attempt reached = train(planned(R"("target": 1)"));
  EXPECT_THAT(reached.finished.reason(), HasSubstr("target"));
  EXPECT_THAT(at_steps(reached.checkpoints), ElementsAre(1));

  const Attempt impatient = train(planned(R"("patience": 2)"));
  EXPECT_THAT(impatient.finished.reason(), HasSubstr("patience"));
  ASSERT_THAT(at_steps(impatient.checkpoints), ElementsAre(1, 3));
  const Attempt resumed = train(planned(R"("patience": 2)"), 1000, impatient.latest());
  EXPECT_EQ(resumed.finished.reason(), impatient.finished.reason());
  EXPECT_TRUE(resumed.losses.empty());
}

TEST_F(Training, PhasesSetTheRateAndHandMemoryBack) {
  const std::string phases = R"("optimizer": {"name": "sgd", "momentum": 0}, "batch": 16, "phases": [
      {"epochs": 1, "size": 64, "lr": 0.01, "lr_end": 0.03}, {"epochs": 1, "size": 8, "lr": 0.004, "lr_end": 0}])";
  const std::string data = synthetic + R"(, "samples": 32)";
  const v1::Plan planned = plan(job(phases, data));
  const Attempt released = train(planned);
  EXPECT_THAT(released.rates, testing::Pointwise(testing::DoubleNear(1e-8), {0.01, 0.02, 0.004, 0.002}));
  EXPECT_EQ(released.last.memory().cache_releases(), 1);
  EXPECT_EQ(released.cached_by_phase.at(2), planned.phases(1).state_bytes() + planned.phases(1).arena_bytes());
  EXPECT_LT(released.cached_by_phase.at(2), released.cached_by_phase.at(1));

  const Attempt kept = train(plan(job(phases + R"(, "memory": {"empty_cache_on_set_data": false})", data)));
  EXPECT_EQ(kept.cached_by_phase.at(2), kept.cached_by_phase.at(1));
  EXPECT_EQ(kept.losses, released.losses);

  v1::Plan too_small = planned;
  too_small.set_peak_bytes(planned.peak_bytes() - 1);
  EXPECT_THROW(train(too_small), PlanChanged);
}

TEST_F(Training, NothingThatIsNotFiniteIsSaved) {
  std::vector<float> targets(12, 1);
  targets[9] = std::numeric_limits<float>::quiet_NaN();
  write_file(root / "set/y.npy", npy_file("<f4", "(12,)", packed(targets)));
  const Attempt bad_data =
      train(plan(job(plain_sgd + R"(, "batch": 4, "checkpoint": {"every_steps": 2})", npy + R"(, "shuffle": false)")));
  EXPECT_THAT(bad_data.error, HasSubstr("not finite (nan) at step 3"));
  EXPECT_THAT(at_steps(bad_data.checkpoints), ElementsAre(2));

  const Attempt overflow = train(plan(job(R"("batch": 4, "max_steps": 1, "schedule": {"warmup_epochs": 0},
      "optimizer": {"name": "sgd", "lr": 1e30, "weight_decay": 1e30})",
                                          npy + R"(, "shuffle": false)")));
  EXPECT_THAT(overflow.error, HasSubstr("not finite after step 1"));
  EXPECT_TRUE(overflow.checkpoints.empty());
}

TEST_F(Training, CountsADamagedPhotoOnceAndFailsOverOnePercent) {
  write_photos(root / "photos/cat", 50);
  write_photos(root / "photos/dog", 50);
  truncate_photo(root / "photos/dog/007.png");
  const v1::Plan planned =
      plan(job(plain_sgd + R"(, "size": 8, "batch": 100, "epochs": 3)", photos + R"(, "validation_fraction": 0)"));
  const Attempt first = train(planned, 2);
  EXPECT_EQ(first.last.skipped_samples(), 1);
  EXPECT_EQ(train(planned, 1000, first.latest()).last.skipped_samples(), 1);
  truncate_photo(root / "photos/cat/001.png");
  EXPECT_THAT(train(planned).error, AllOf(HasSubstr("2 of 100 files"), HasSubstr("cat/001.png")));
}

TEST_F(Training, StartsFromWeightsAndReplacesAHeadForOtherClasses) {
  write_photos(root / "photos/cat", 3);
  write_photos(root / "photos/dog", 3);
  const std::string one_step =
      R"("size": 8, "batch": 4, "max_steps": 1, "optimizer": {"name": "sgd", "momentum": 0, "lr": 0})";
  const fs::path source = train(plan(job(one_step + R"(, "seed": 5)", photos + R"(, "mean": [0.25])"))).latest();
  const std::string weights = fmt::format(R"("weights": "{}/model.safetensors")", source.string());
  const auto kept = [&](const fs::path& folder, const std::string& name) {
    const SafetensorsReader before(File::open(source / "model.safetensors", O_RDONLY));
    const Shape& shape = before.tensors().at(name).shape;
    return before.read(name, shape) ==
           SafetensorsReader(File::open(folder / "model.safetensors", O_RDONLY)).read(name, shape);
  };

  const v1::Plan same = plan(job(one_step, photos, weights));
  EXPECT_THAT(same.warnings(), ElementsAre());
  EXPECT_THAT(same.spec().data().mean(), ElementsAre(0.25));
  EXPECT_TRUE(kept(train(same).latest(), "fc.weight"));

  fs::rename(root / "photos/dog", root / "photos/fox");
  const v1::Plan other = plan(job(one_step, photos, weights));
  EXPECT_THAT(other.warnings(), ElementsAre(HasSubstr("other classes")));
  const fs::path tuned = train(other).latest();
  EXPECT_TRUE(kept(tuned, "layer1.0.conv1.weight"));
  EXPECT_FALSE(kept(tuned, "fc.weight"));

  EXPECT_THAT(plan(job(one_step, synthetic, weights)).warnings(), ElementsAre(HasSubstr("2 classes, not 1000")));
  EXPECT_THAT(error_of([&] { plan(job(one_step, npy, weights)); }), HasSubstr("conv1.weight has the shape [64,3,7,7]"));
  v1::JobSpec deeper = job(one_step, photos, weights);
  deeper.mutable_model()->set_name("resnet34");
  EXPECT_THAT(error_of([&] { plan(deeper); }), HasSubstr("is for the architecture resnet18"));
}

}  // namespace
}  // namespace traind
