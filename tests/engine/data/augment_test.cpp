#include <list>
#include <set>

#include "tests/engine/data/fixture.h"

namespace traind {
namespace {

using testing::DoubleNear;
using testing::FloatNear;
using testing::Pointwise;

// The mean and the variance.
template <typename Values>
std::pair<double, double> moments(const Values& values) {
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / values.size();
  return {mean, std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / values.size() - mean * mean};
}

class Augment : public Data {
 protected:
  // Sample i has the label i, and the level 10 i in all of its `side` x `side` pixels.
  Subset flat(uint32_t count, uint32_t side) {
    std::string pixels;
    std::string labels;
    for (uint32_t index = 0; index < count; ++index) {
      pixels.append(side * side, static_cast<char>(10 * index));
      labels.push_back(static_cast<char>(index));
    }
    return Subset(idx(idx_file({count, side, side}, pixels), idx_file({count}, labels)));
  }
};

// The expected values are from timm's AugmentOp, with Pillow.
TEST_F(Augment, RandAugmentOpsMatchTimm) {
  using enum RandAugment::Op;
  using enum Interpolation;
  struct Case {
    RandAugment::Op op;
    double magnitude;
    Interpolation interpolation;
    int sum;
    Pixels probes;
  };
  const std::vector<Case> cases{
      {kAutoContrast, 7.3, kBilinear, 364055, {232, 39, 164, 149, 226, 86, 232, 141}},
      {kEqualize, 7.3, kBilinear, 475984, {255, 58, 232, 207, 255, 126, 255, 197}},
      {kInvert, 7.3, kBilinear, 412469, {45, 197, 113, 106, 58, 171, 45, 121}},
      {kRotate, 7.3, kBilinear, 359461, {96, 57, 149, 117, 154, 174, 107, 98}},
      {kRotate, -9.1, kBicubic, 367619, {104, 126, 159, 60, 154, 32, 118, 60}},
      {kPosterize, 7.3, kBilinear, 262976, {192, 0, 128, 128, 192, 64, 192, 128}},
      {kSolarize, 7.3, kBilinear, 295167, {45, 58, 113, 106, 58, 171, 45, 121}},
      {kSolarizeAdd, 7.3, kBilinear, 493691, {210, 138, 142, 149, 197, 164, 210, 134}},
      {kColor, 7.3, kBilinear, 361604, {246, 59, 130, 200, 216, 74, 255, 128}},
      {kColor, -9.1, kBicubic, 352770, {164, 56, 155, 84, 173, 96, 151, 141}},
      {kContrast, 7.3, kBilinear, 361950, {255, 19, 158, 170, 249, 62, 255, 145}},
      {kContrast, -9.1, kBicubic, 353164, {133, 106, 121, 122, 131, 111, 133, 120}},
      {kBrightness, 7.3, kBilinear, 543515, {255, 96, 235, 246, 255, 139, 255, 222}},
      {kBrightness, -9.1, kBicubic, 63373, {38, 10, 25, 26, 35, 15, 38, 24}},
      {kSharpness, 7.3, kBilinear, 358803, {238, 58, 142, 149, 225, 84, 238, 133}},
      {kSharpness, -9.1, kBicubic, 357458, {174, 58, 142, 149, 160, 84, 174, 134}},
      {kShearX, 7.3, kBilinear, 357153, {159, 65, 158, 134, 116, 127, 163, 118}},
      {kShearX, -9.1, kBicubic, 353925, {220, 50, 121, 78, 77, 38, 70, 140}},
      {kShearY, 7.3, kBilinear, 356695, {135, 65, 162, 90, 69, 125, 142, 116}},
      {kShearY, -9.1, kBicubic, 351456, {104, 48, 91, 245, 160, 45, 79, 60}},
      {kTranslateX, 7.3, kBilinear, 364263, {104, 175, 83, 74, 116, 40, 83, 116}},
      {kTranslateX, -9.1, kBicubic, 346979, {185, 116, 124, 188, 203, 124, 124, 154}},
      {kTranslateY, 7.3, kBilinear, 365363, {192, 178, 142, 178, 143, 162, 104, 116}},
      {kTranslateY, -9.1, kBicubic, 346573, {104, 116, 124, 163, 120, 72, 115, 143}},
  };
  for (const Case& expected : cases) {
    SCOPED_TRACE(fmt::format("op {} at {}", static_cast<int>(expected.op), expected.magnitude));
    Pixels pixels;
    for (int y = 0; y < 28; ++y) {
      for (int x = 0; x < 36; ++x) {
        for (int c = 0; c < 3; ++c) pixels.push_back(20 + c * 9 + (x * x * (c + 1) + y * y * 3 + x * y * 2) / 5 % 190);
      }
    }
    RandAugment({.height = 28,
                 .width = 36,
                 .channels = 3,
                 .interpolation = expected.interpolation,
                 .rand_augment = 9,
                 .mean = {0.485, 0.456, 0.406}})
        .apply(expected.op, expected.magnitude, pixels);
    Pixels probes;
    for (size_t i = 200; i < pixels.size(); i += 353) probes.push_back(pixels[i]);
    EXPECT_EQ(probes, expected.probes);
    // Pillow warps in double precision, so a level that is all but whole may be cut to the one below.
    const bool warps = expected.op == kRotate || expected.op >= kShearX;
    EXPECT_NEAR(std::accumulate(pixels.begin(), pixels.end(), 0), expected.sum, warps ? 10 : 0);
  }
}

TEST_F(Augment, RandAugmentLeavesAQuarterOfThePhotosAlone) {
  write_photos(root / "a", 1);
  Loader loader(Subset(open_image_folder(roots, root)),
                {.transform = {.height = 16, .width = 16, .channels = 3, .rand_augment = 9}});
  int unchanged = 0;
  for (int epoch = 0; epoch < 1000; ++epoch) unchanged += packed(images_of(loader.next())) == noise(768, 0) ? 1 : 0;
  EXPECT_NEAR(unchanged, 250, 50);
}

TEST_F(Augment, BrightnessAndNoiseHaveTheirStrengthsInBytesAndFloats) {
  const Subset bytes(idx(idx_file({1, 50, 50}, std::string(2500, 100)), idx_file({1}, "a")));
  const Subset floats(npy(npy_file("|u1", "(1, 1, 50, 50)", std::string(2500, 100)), npy_file("|u1", "(1,)", "\1")));
  for (const Subset* samples : {&bytes, &floats}) {
    const auto levels = [&](Loader& loader) {
      if (samples == &floats) return values_of<float>(images_of(loader.next()));
      const Pixels pixels = values_of<uint8_t>(images_of(loader.next()));
      return std::vector<float>(pixels.begin(), pixels.end());
    };
    Loader bright(*samples, {.transform = {.height = 50, .width = 50, .channels = 1, .brightness = 0.3}});
    std::set<float> seen;
    for (int epoch = 0; epoch < 200; ++epoch) seen.insert(levels(bright)[0]);
    EXPECT_NEAR(*seen.begin(), 71, 1.01);
    EXPECT_NEAR(*seen.rbegin(), 129, 1.01);

    Loader noisy(*samples, {.transform = {.height = 50, .width = 50, .channels = 1, .noise = 2, .std = {5.0 / 255}}});
    const auto [mean, variance] = moments(levels(noisy));
    EXPECT_NEAR(mean, 100, 0.6);
    EXPECT_NEAR(std::sqrt(variance) / (samples == &floats ? 2 : 10), 1, 0.05);
  }
}

TEST_F(Augment, ErasingPutsNormalNoiseInANormalisedPhoto) {
  const std::vector<float> plain{(10 / 255.0 - 0.1) / 0.5, (10 / 255.0 - 0.2) / 0.25, (10 / 255.0 - 0.3) / 2};
  Loader loader(
      flat(2, 20),
      {.transform =
           {.height = 20, .width = 20, .channels = 3, .mean = {0.1, 0.2, 0.3}, .std = {0.5, 0.25, 2}, .erase = 0.25},
       .batch = 2});
  std::vector<double> areas;
  std::vector<float> noise;
  for (int epoch = 0; epoch < 1000; ++epoch) {
    const std::vector<float> values = values_of<float>(images_of(loader.next()));
    const size_t before = noise.size();
    for (size_t i = 1200; i < 2400; ++i) {
      if (std::abs(values[i] - plain[i % 3]) > 1e-6) noise.push_back(values[i]);
    }
    if (noise.size() > before) areas.push_back((noise.size() - before) / 1200.0);
  }
  EXPECT_NEAR(areas.size(), 250, 50);
  EXPECT_NEAR(moments(areas).first, (0.02 + 1.0 / 3) / 2, 0.02);
  EXPECT_THAT(moments(noise), testing::Pair(DoubleNear(0, 0.02), DoubleNear(1, 0.02)));
}

// 23 samples in batches of 3 are two groups of three batches and one of a single batch, or one of five and one of two.
TEST_F(Augment, AGroupIsMixedWithItselfReversed) {
  const Subset samples = flat(23, 8);
  for (const int64_t group : {1, 3, 5}) {
    Loader loader(samples, {.transform = {.height = 8, .width = 8, .channels = 1, .std = {10.0 / 255}},
                            .batch = 3,
                            .threads = 2,
                            .mixing = {.mixup = 0.8, .cutmix = 1, .batches = group, .classes = 25}});
    for (int step = 0; step < 7 * 6;) {
      const int64_t first = step % 7;
      const int64_t length = std::min(group, 7 - first);
      std::optional<float> kept;
      for (int64_t turn = 0; turn < length; ++turn, ++step) {
        const Batch& batch = loader.next();
        const std::vector<float> inputs = values_of<float>(images_of(batch));
        const std::vector<float> targets = values_of<float>(targets_of(batch));
        for (int64_t place = 0; place < 3; ++place) {
          const int64_t own = 3 * (first + (turn % 2 == 0 ? turn / 2 : length - 1 - turn / 2)) + place;
          const int64_t partner = 3 * (2 * first + length) - 1 - own;
          if (!kept) kept = targets[own];
          std::vector<float> expected(25);
          expected[own] += *kept;
          expected[partner] += 1 - *kept;
          EXPECT_THAT(expected,
                      Pointwise(FloatNear(1e-6), std::vector(&targets[place * 25], &targets[place * 25] + 25)));
          EXPECT_NEAR(moments(std::span(inputs).subspan(place * 64, 64)).first, *kept * own + (1 - *kept) * partner,
                      1e-4);
        }
      }
    }
  }
}

TEST_F(Augment, MixingDrawsFromTheBetaDistribution) {
  const Transform transform{32, 32, 1};
  const auto draw = [&](const Mixing& mixing, uint64_t seed) {
    std::vector<float> one(1024, 1);
    std::vector<float> other(1024, 0);
    Mix(mixing, transform, Random({seed})).inputs(one, other);
    return moments(one);
  };
  for (const double alpha : {0.001, 0.2, 1.0, 8.0}) {
    std::vector<double> shares(2000);
    for (uint64_t seed = 0; seed < shares.size(); ++seed) shares[seed] = draw({.mixup = alpha}, seed).first;
    EXPECT_NEAR(moments(shares).first, 0.5, 0.03);
    EXPECT_NEAR(moments(shares).second * 4 * (2 * alpha + 1), 1, 0.08);
  }
  int cut = 0;
  for (uint64_t seed = 0; seed < 1000; ++seed) cut += draw({.mixup = 1, .cutmix = 1}, seed).second > 1e-4 ? 1 : 0;
  EXPECT_NEAR(cut, 500, 50);
}

TEST_F(Augment, EverythingIsTheSameWhateverTheThreadsAndTheStartingStep) {
  write_photos(root / "a", 12);
  write_photos(root / "b", 11);
  truncate_photo(root / "a/003.png");
  const Subset samples(open_image_folder(roots, root));
  LoaderOptions options{.transform = {.height = 9,
                                      .width = 9,
                                      .channels = 3,
                                      .crop_scale = {{0.3, 1}},
                                      .flip = 0.5,
                                      .rand_augment = 9,
                                      .brightness = 0.2,
                                      .noise = 0.1,
                                      .erase = 0.5},
                        .batch = 3,
                        .shuffle = true,
                        .mixing = {.mixup = 0.8, .cutmix = 1, .batches = 4, .classes = 2}};
  Loader single(samples, options);
  std::vector<Batch> expected(20);
  for (Batch& batch : expected) batch = single.next();
  for (int start = 0; start < 15; ++start) {
    options.first_epoch = start / 7;
    options.first_batch = start % 7;
    options.threads = 1 + start % 4;
    Loader resumed(samples, options);
    for (int step = start; step < start + 5; ++step) {
      const Batch& batch = resumed.next();
      EXPECT_EQ(images_of(batch), images_of(expected[step]));
      EXPECT_EQ(targets_of(batch), targets_of(expected[step]));
      EXPECT_EQ(batch.skipped.size(), expected[step].skipped.size());
    }
  }
}

TEST_F(Augment, TheRanksPartsMakeUpTheBatchOfOneLoader) {
  const Subset samples(numbered(47));
  for (const Mixing& mixing : {Mixing{}, Mixing{0.8, 1, 1, 47}, Mixing{0.8, 1, 2, 47}, Mixing{0.8, 1, 3, 47}}) {
    for (const int ranks : {3, 9}) {
      SCOPED_TRACE(testing::Message() << ranks << " ranks, groups of " << mixing.batches);
      LoaderOptions options{.transform = {.height = 6, .width = 6, .channels = 1, .flip = 0.5, .noise = 0.1},
                            .batch = 9,
                            .shuffle = true,
                            .first_batch = 1,
                            .threads = 2,
                            .mixing = mixing};
      Loader whole(samples, options);
      options.batch /= ranks;
      options.ranks = ranks;
      std::list<Loader> parts;
      for (options.rank = 0; options.rank < ranks; ++options.rank) parts.emplace_back(samples, options);
      for (int step = 0; step < 10; ++step) {
        Batch joined;
        for (Loader& loader : parts) {
          const Batch& part = loader.next();
          for (const auto& [name, tensor] : part.tensors)
            std::ranges::copy(tensor, std::back_inserter(joined.tensors[name]));
        }
        const Batch& expected = whole.next();
        EXPECT_TRUE(joined.tensors == expected.tensors) << "step " << step;
      }
    }
  }
}

TEST_F(Augment, WhatDoesNotApplyIsRefusedByItsKey) {
  const auto refusal = [](const std::shared_ptr<const Dataset>& set, const LoaderOptions& options) {
    return error_of([&] { Loader::check(Subset(set), options); });
  };
  EXPECT_THAT(refusal(make_synthetic(4, 2), {.transform = {.rand_augment = 9}}), HasSubstr("augment.rand_augment"));
  EXPECT_THAT(refusal(make_synthetic(4, 2, 3, fields::kMask), {.mixing = {.cutmix = 1}}),
              HasSubstr("augment.cutmix does not"));
  EXPECT_THAT(refusal(make_synthetic(4, 2), {.mixing = {.mixup = 1, .classes = 2}}), HasSubstr("batch of 1"));
}

}  // namespace
}  // namespace traind
