#include "engine/data/volumes/nifti.h"

#include <cmath>
#include <sstream>

#include "engine/data/volumes/labels.h"
#include "engine/data/volumes/preprocess.h"
#include "tests/engine/volumes/files.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

fs::path shared_data() {
  const char* shared = std::getenv("TRAIND_SHARED");
  return fs::path(shared == nullptr ? "../shared" : shared) / "data";
}

std::vector<float> values_of(VolumeFile& volume) {
  std::vector<float> values(voxels_in(volume.layout().extent) * volume.layout().channels);
  volume.read_next(values);
  return values;
}

TEST(RealNifti, ReadsAsNibabelDoes) {
  std::ifstream table(shared_data() / "formats/expected-nifti.tsv");
  if (!table) GTEST_SKIP() << "needs data/formats in $TRAIND_SHARED";
  int files = 0;
  std::string line;
  for (std::getline(table, line); std::getline(table, line); ++files) {
    std::string name;
    std::string shape;
    std::string spacing;
    double mean = 0;
    std::istringstream(line) >> name >> shape >> spacing >> mean;
    SCOPED_TRACE(name);
    NiftiVolume volume(File::open(shared_data() / "formats" / name, O_RDONLY));
    const auto [extent, channels, reversed] = volume.layout();
    EXPECT_EQ(
        fmt::format("{}x{}x{}", extent[0], extent[1], extent[2]) + (channels > 1 ? fmt::format("x{}", channels) : ""),
        shape);
    const Spacing found = volume.geometry().spacing;
    EXPECT_THAT(spacing + "x", testing::StartsWith(fmt::format("{:.4g}x{:.4g}x{:.4g}x", found[0], found[1], found[2])));
    double sum = 0;
    double count = 0;
    for (const float value : values_of(volume)) {
      if (std::isnan(value)) continue;
      sum += value;
      ++count;
    }
    EXPECT_NEAR(sum / count, mean, mean * 1e-7);
  }
  EXPECT_GE(files, 5);
}

TEST(RealNifti, KitsSlicesLieAlongTheFirstAxisOfTheSpacing) {
  const fs::path path = shared_data() / "kits19-label/case_00004/segmentation.nii.gz";
  if (!fs::exists(path)) GTEST_SKIP() << "needs data/kits19-label in $TRAIND_SHARED";
  NiftiVolume labels(File::open(path, O_RDONLY));
  EXPECT_THAT(labels.layout().extent, ElementsAre(64, 512, 512));
  EXPECT_THAT(regridding_of("", labels.geometry(), 1, {.spacing = Spacing{1.6, 1.2, 1.2}}).extent,
              ElementsAre(160, 417, 417));
  EXPECT_EQ(orientation_of(labels.geometry()), "IPL");
  EXPECT_THAT(scan_labels(labels), ElementsAre(0, 1, 2));
}

class Nifti : public testing::Test {
 protected:
  NiftiVolume open(bool gzipped = false) const {
    (gzipped ? write_gzipped : write_file)(path, file);
    return NiftiVolume(File::open(path, O_RDONLY));
  }
  std::string refusal(bool gzipped = false) const {
    return error_of([&] { open(gzipped); });
  }

  ScratchFolder scratch;
  fs::path path = scratch.path / "a.nii";
  std::string file = nifti_file({2, 1, 2}, {ramp}, {2, -3, 0});
};

TEST_F(Nifti, PassesOverExtensions) {
  put<float>(file, kOffset, 400);
  file.insert(352, 48, 'x');
  for (const bool gzipped : {false, true}) {
    NiftiVolume volume = open(gzipped);
    EXPECT_THAT(values_of(volume), ElementsAre(0, 10000, 1, 10001));
  }
}

TEST_F(Nifti, GivesSpacingInMillimetres) {
  EXPECT_THAT(open().geometry().spacing, ElementsAre(2, 3, 1));
  file[kUnits] = 1;
  EXPECT_THAT(open().geometry().spacing, ElementsAre(2000, 3000, 1));
}

TEST_F(Nifti, RefusesFromTheHeader) {
  const std::string whole = file;
  for (const int axis : {1, 2, 3}) put<int16_t>(file, kDim + 2 * axis, 1291);
  EXPECT_THAT(refusal(), HasSubstr("1291 x 1291 x 1291 voxels, and the limit is 2^31"));
  put<int16_t>(file, kDim + 2, 1000);
  EXPECT_THAT(refusal(true), HasSubstr("is truncated"));
  put<int16_t>(file, kDim + 2, -1);
  EXPECT_THAT(refusal(), HasSubstr("header is damaged"));
  file = whole;
  put<int16_t>(file, kDatatype, 128);
  EXPECT_THAT(refusal(), HasSubstr("holds RGB24 voxels"));
  file[345] = 'i';
  EXPECT_THAT(refusal(), HasSubstr(".hdr and .img pair"));
  file = "version https://git-lfs.github.com/spec/v1\n";
  EXPECT_THAT(refusal(), HasSubstr("Git LFS pointer"));
  file = std::string(1000, 'x');
  EXPECT_THAT(refusal(), HasSubstr("is not a NIfTI, NRRD or MetaImage file"));
}

TEST_F(Nifti, EveryDamagedByteOfAHeaderIsSurvivedOrRefused) {
  const std::string whole = file;
  for (size_t at = 0; at < 352; ++at) {
    file = whole;
    file[at] = at % 2 == 0 ? '\x7f' : '\xff';
    const std::string error = error_of([&] {
      NiftiVolume volume = open();
      EXPECT_LE(values_of(volume).size(), 16);
    });
    EXPECT_THAT(error, testing::AnyOf("no error", HasSubstr("a.nii"))) << at;
  }
}

TEST_F(Nifti, ChecksTheChecksum) {
  write_gzipped(path, nifti_file({40, 40, 40}, {ramp}));
  file = File::open(path, O_RDONLY).read_all();
  file[file.size() - 6] ^= 1;
  NiftiVolume volume = open();
  EXPECT_THAT(error_of([&] { values_of(volume); }), HasSubstr("is damaged"));
}

}  // namespace
}  // namespace traind
