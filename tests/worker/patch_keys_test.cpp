#include "tests/worker/jobs.h"
#include "worker/config/recipe.h"

namespace traind {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class PatchKeys : public JobTest {
 protected:
  PatchKeys() {
    write_file(root / "scans/case_0_x.npy", npy_file("|i1", "(1, 8, 8, 8)", noise(512, 0)));
    write_file(root / "scans/case_0_y.npy", npy_file("|u1", "(1, 8, 8, 8)", std::string(256, 0) + std::string(256, 1)));
  }

  static v1::JobSpec of_one_scan(const std::string& data, const std::string& rest = R"("epochs": 1)") {
    v1::JobSpec spec = job(R"("size": 8, "batch": 4, )" + rest, R"("train": "scans", "validation_fraction": 0)" + data,
                           R"("filters": [4, 4])");
    spec.mutable_model()->set_name("unet3d");
    return spec;
  }
  Recipe resolved(const v1::JobSpec& spec) { return resolve(spec, {DataRoots({root}), root}, 2); }
  std::string refusal(const v1::JobSpec& spec) {
    return error_of([&] { resolved(spec); });
  }
};

TEST_F(PatchKeys, ReachTheLoaderAndAPhaseReplacesTheirLists) {
  const Recipe recipe = resolved(of_one_scan(
      R"(, "patches_per_case": 9, "augment": {"flip_axes": [0, 2], "rotate": 30, "scale": [0.7, 1.4], "elastic": 0.1,
           "contrast": 0.2, "gamma": 0.5, "blur": 1, "low_resolution": 0.4})",
      R"("phases": [{"epochs": 1},
                    {"epochs": 1, "data": {"patches_per_case": 20, "augment": {"flip_axes": [1], "scale": [1, 2]}}}])"));
  EXPECT_EQ(recipe.total_steps, 2 + 5);
  const Transform& first = recipe.phases[0].train.options.transform;
  const PatchAugmentation& patch = first.patch;
  EXPECT_THAT((std::array{first.flip, patch.rotate, patch.scale[0], patch.scale[1], patch.elastic, patch.contrast,
                          patch.gamma, patch.blur, patch.low_resolution}),
              ElementsAre(0.5, 30, 0.7, 1.4, 0.1, 0.2, 0.5, 1, 0.4));
  EXPECT_THAT(patch.flip_axes, ElementsAre(true, false, true));
  const PatchAugmentation& second = recipe.phases[1].train.options.transform.patch;
  EXPECT_THAT(second.flip_axes, ElementsAre(false, true, false));
  EXPECT_THAT(second.scale, ElementsAre(1, 2));
}

TEST_F(PatchKeys, OneImageFillsAnyBatchAndHasTwoAxes) {
  write_photos(root / "slide/images", 1);
  write_file(root / "slide/masks/000.png", png_file(16, 16, std::string(384, 0) + std::string(384, '\xff')));
  const auto flipped_along = [](int axis) {
    v1::JobSpec spec = job(R"("size": 16, "batch": 8, "epochs": 1)",
                           fmt::format(R"("train": "slide", "validation_fraction": 0, "patches_per_case": 16,
                                          "augment": {{"flip_axes": [{}]}})",
                                       axis));
    spec.mutable_model()->set_name("unet");
    return spec;
  };
  const Recipe recipe = resolved(plan(flipped_along(1)).spec());
  EXPECT_EQ(recipe.total_steps, 2);
  EXPECT_THAT(recipe.phases[0].train.options.transform.patch.flip_axes, ElementsAre(false, false, true));
  EXPECT_THAT(error_of([&] { plan(flipped_along(2)); }), HasSubstr("an image's axes are 0 (down) and 1 (across)"));
}

TEST_F(PatchKeys, AreRefusedWhereTheyMakeNoSense) {
  EXPECT_THAT(refusal(of_one_scan(R"(, "patches_per_case": 3)")), HasSubstr("or raise data.patches_per_case"));
  EXPECT_THAT(refusal(of_one_scan(R"(, "augment": {"scale": [2, 1]})")), HasSubstr("scale must be two numbers"));
  EXPECT_THAT(refusal(job("", npy + R"(, "patches_per_case": 2)")), HasSubstr("data.patches_per_case cannot be used"));
  EXPECT_THAT(refusal(job("", npy + R"(, "augment": {"rotate": 9})")), HasSubstr("data.augment.rotate cannot be used"));
}

}  // namespace
}  // namespace traind
