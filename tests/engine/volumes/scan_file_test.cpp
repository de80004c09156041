#include <algorithm>

#include "engine/data/volumes/volume_file.h"
#include "tests/engine/volumes/text_headers.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr Extent kExtent{3, 4, 5};
// i runs to the back by 0.7 mm, j to the right by 2 and k to the feet by 3, from 1 mm left, 2 back and 3 up.
constexpr Affine kAffine{0, 2, 0, -1, -0.7F, 0, 0, -2, 0, 0, -3, 3};
constexpr std::string_view kLps =
    "space: left-posterior-superior\nspace directions: (0,0.7,0) (-2,0,0) (0,0,-3)\nspace origin: (1,2,3)\n";
constexpr std::string_view kMetaPlace =
    "TransformMatrix = 0 1 0 -1 0 0 0 0 -1\nOffset = 1 2 3\nElementSpacing = 0.7 2 3\nAnatomicalOrientation = ALS\n";

std::vector<float> floats_in(const std::string& bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// In pieces that end within planes and within channels.
std::vector<float> values_of(VolumeFile& volume) {
  std::vector<float> values(voxels_in(volume.layout().extent) * volume.layout().channels);
  for (size_t done = 0; done < values.size(); done += 7) {
    volume.read_next(std::span(values).subspan(done, std::min<size_t>(7, values.size() - done)));
  }
  return values;
}

class ScanFiles : public testing::Test {
 protected:
  std::unique_ptr<VolumeFile> open(const std::string& bytes) const {
    write_file(path, bytes);
    return open_volume(roots.open(path), 0, &roots);
  }
  std::vector<float> read(const std::string& bytes) const { return values_of(*open(bytes)); }
  std::string refusal(const std::string& bytes) const {
    return error_of([&] { read(bytes); });
  }

  ScratchFolder scratch;
  fs::path path = scratch.path / "set/scan";
  DataRoots roots{{scratch.path / "set"}};
  const std::string voxels = voxel_bytes(kExtent, ramp, true);
  const std::vector<float> expected = floats_in(voxels);
};

TEST_F(ScanFiles, EverySpaceGivesTheAffineThatNiftiHas) {
  const Geometry geometry{kExtent, {0.7F, 2, 3}, kAffine};
  for (const std::string_view place :
       {kLps, std::string_view("space: RAS\nspace directions: (0,-0.7,0) (2,0,0) (0,0,-3)\nspace origin: (-1,-2,3)\n"),
        std::string_view("space: LAS\nspace directions: (0,-0.7,0) (-2,0,0) (0,0,-3)\nspace origin: (1,-2,3)\n")}) {
    EXPECT_EQ(open(nrrd_file(kExtent, ramp, place))->geometry(), geometry) << place;
  }
  EXPECT_EQ(open(meta_header(kExtent, kMetaPlace) + voxels)->geometry(), geometry);
  EXPECT_EQ(open(nrrd_file(kExtent, ramp, "spacings: 0.7 2 3\n"))->geometry(), Geometry(kExtent, geometry.spacing));
}

TEST_F(ScanFiles, ReadsEitherByteOrderRawOrCompressed) {
  std::string swapped = voxels;
  for (size_t at = 0; at < swapped.size(); at += 4) std::reverse(&swapped[at], &swapped[at] + 4);
  EXPECT_EQ(read(nrrd_file(kExtent, ramp)), expected);
  EXPECT_EQ(read("NRRD0005\r\ntype: float\r\ndimension: 3\r\nsizes: 3 4 5\r\nendian: big\r\nencoding: gz\r\n\r\n" +
                 deflated(swapped, true)),
            expected);
  EXPECT_EQ(read(meta_header(kExtent) + voxels), expected);
  EXPECT_EQ(read("\xEF\xBB\xBFNDims=3\r\nDimSize=3 4 5\r\nElementType=MET_FLOAT\r\nElementDataFile=Local\r\n" + voxels),
            expected);
  EXPECT_EQ(
      read(meta_header(kExtent, "ElementByteOrderMSB = True\nCompressedData = True\n") + deflated(swapped, false)),
      expected);
}

TEST_F(ScanFiles, ReadsAStreamOfSeveralGzipMembers) {
  const std::string file = nifti_file(kExtent, {ramp});
  EXPECT_EQ(read(deflated(file.substr(0, 100), true) + deflated(file.substr(100), true) + deflated("", true)),
            expected);
}

TEST_F(ScanFiles, RawVoxelsMayLookLikeGzip) {
  EXPECT_THAT(read("NRRD0001\ntype: uchar\ndimension: 1\nsizes: 2\nencoding: raw\n\n\x1f\x8b"), ElementsAre(31, 139));
}

TEST_F(ScanFiles, GivesChannelsOneAfterAnotherWhereverTheyLie) {
  const std::string second = voxel_bytes(kExtent, stripes, true);
  std::string interleaved;
  for (size_t at = 0; at < voxels.size(); at += 4) interleaved += voxels.substr(at, 4) + second.substr(at, 4);
  const std::array<int64_t, 4> first{2, 3, 4, 5};
  const std::array<int64_t, 4> last{3, 4, 5, 2};
  for (const std::string& file :
       {nrrd_header(first, "encoding: raw\nkinds: vector domain domain domain\n\n") + interleaved,
        nrrd_header(first, "encoding: gzip\nspace: RAS\nspace directions: none (1,0,0) (0,1,0) (0,0,1)\n\n") +
            deflated(interleaved, true),
        nrrd_header(last, "encoding: raw\n\n") + voxels + second,
        meta_header(kExtent, "ElementNumberOfChannels = 2\n") + interleaved, meta_header(last) + voxels + second}) {
    EXPECT_EQ(open(file)->layout(), VolumeLayout(kExtent, 2, true));
    EXPECT_EQ(read(file), floats_in(voxels + second));
  }
}

TEST_F(ScanFiles, PassesOverLongLinesThatItDoesNotNeed) {
  const std::string text(100000, 'x');
  EXPECT_EQ(read(nrrd_file(kExtent, ramp, fmt::format("content: {0}\nSegment0_Tags:={0}\n", text))), expected);
  EXPECT_EQ(read(meta_header(kExtent, fmt::format("Comment = {}\n", text)) + voxels), expected);
  EXPECT_THAT(refusal("NRRD0004\n#" + std::string(5 << 20, 'x')), HasSubstr("has a header of over 4.0 MiB"));
}

TEST_F(ScanFiles, RefusesWithTheCause) {
  const std::array<int64_t, 4> layers{2, 3, 4, 5};
  const std::string whole = nrrd_header(kExtent, "encoding: gzip\n\n") + deflated(voxels, true);
  const std::vector<std::pair<std::string, std::string>> cases{
      {nrrd_header(kExtent, "encoding: bzip2\n\n"), "has the encoding bzip2"},
      {nrrd_header(kExtent, "\n"), "has the encoding unknown"},
      {"NRRD0004\ntype: uchar\ndimension: 3\nencoding: raw\n\n", "has a damaged header"},
      {nrrd_header(kExtent, "encoding: raw\nspace: outer\n\n"), R"(damaged header: couldn't parse space "outer")"},
      {nrrd_header(kExtent), "its header does not end"},
      {nrrd_header(kExtent, "encoding: raw\n\nshort"), "is truncated"},
      {whole.substr(0, whole.size() - 3), "is truncated"},
      {whole.substr(0, whole.size() - 8) + "checksum", "does not decompress"},
      {nrrd_header(Extent{2000, 2000, 2000}, "encoding: raw\n\n"), "the limit is 2^31"},
      {nrrd_header(layers, "encoding: raw\nkinds: space list space space\n\n"), "its axes of space together"},
      {nrrd_header(layers, "encoding: raw\nkinds: list space space space\nSegment0_Name:=a\n\n"), "in 2 layers"},
      {meta_header(kExtent, "BinaryData = False\n"), "has its voxels as text"},
      {meta_header(kExtent, "ElementSpacing = 1 1\n") + voxels, R"(ElementSpacing is "1 1")"},
      {meta_header(kExtent, "ElementNumberOfChannels = 17\n"), "17 values in each voxel, and the limit is 16"},
      {meta_header(Extent{3, 0, 5}), R"(DimSize is "3 0 5")"},
      {"ObjectType = Image\nNDims = 3\n", "has no ElementDataFile"}};
  for (const auto& [file, cause] : cases) EXPECT_THAT(refusal(file), AllOf(HasSubstr("set/scan "), HasSubstr(cause)));
}

TEST_F(ScanFiles, ReadsDetachedVoxelsBesideTheHeader) {
  write_file(scratch.path / "set/a b.raw", "before" + voxels);
  write_file(scratch.path / "set/a.zraw", deflated(voxels, false));
  EXPECT_EQ(read(meta_header(kExtent, "HeaderSize = 6\n", "a b.raw")), expected);
  EXPECT_EQ(read(meta_header(kExtent, "HeaderSize = -1\n", "./a b.raw")), expected);
  EXPECT_EQ(read(meta_header(kExtent, "CompressedData = True\n", "a.zraw")), expected);
  EXPECT_EQ(read(nrrd_header(kExtent, "encoding: raw\nbyte skip: 6\ndatafile: a b.raw")), expected);
  EXPECT_THAT(error_of([&] { open_volume(roots.open(path)); }),
              HasSubstr("in another file; save it as one .nrrd file"));
  EXPECT_THAT(refusal(meta_header(kExtent, "", "b.raw")), HasSubstr(R"(in "b.raw", which is missing)"));
}

TEST_F(ScanFiles, DetachedVoxelsStayInTheFolderAndTheRoots) {
  const fs::path outside = scratch.path / "outside.raw";
  write_file(outside, voxels);
  for (const std::string& name : std::vector<std::string>{outside, "../outside.raw", "LIST", "slice%03d.raw 1 5 1"}) {
    EXPECT_THAT(refusal(meta_header(kExtent, "", name)), HasSubstr("not one file in its own folder"));
    EXPECT_THAT(refusal(nrrd_header(kExtent, "encoding: raw\nData File: " + name + '\n')),
                HasSubstr("not one file in its own folder"));
  }
  // Teem ends a line at a carriage return.
  EXPECT_THAT(refusal(nrrd_header(kExtent, "encoding: raw\rdata file: " + outside.string() + "\n\n")),
              HasSubstr(R"(at its field "encoding")"));
  fs::create_symlink(outside, scratch.path / "set/link.raw");
  EXPECT_THAT(refusal(meta_header(kExtent, "", "link.raw")), HasSubstr("outside the data roots"));
}

TEST_F(ScanFiles, AMaskHasItsScansFormatAndPlaceAndNoOtherField) {
  const std::vector<float> classes = floats_in(voxel_bytes(kExtent, stripes, true));
  const std::string patient = "Name = Doe\n";
  for (const std::string& file : {nrrd_file(kExtent, ramp, std::string(kLps) + "PatientName:=Doe\n"),
                                  nrrd_file(kExtent, ramp, "spacings: 1 2 3\n"),
                                  nrrd_header(kExtent, "encoding: gzip\n").append(kLps) + '\n' + deflated(voxels, true),
                                  meta_header(kExtent, patient + kMetaPlace.data()) + voxels,
                                  meta_header(kExtent, "CompressedData = True\n") + deflated(voxels, false)}) {
    for (const LabelValues& values : {LabelValues{0, 1, 255}, LabelValues{0, 7, 300}}) {
      const std::unique_ptr<VolumeFile> scan = open(file);
      const fs::path mask = scratch.path / "mask";
      const auto writer = scan->mask_writer(File::open(mask, O_WRONLY | O_CREAT | O_TRUNC), LabelMap::of(values));
      for (int64_t plane = 0; plane < 5; ++plane) writer->write(std::span(classes).subspan(plane * 12, 12));
      writer->finish();

      const std::string written = File::open(mask, O_RDONLY).read_all();
      EXPECT_THAT(written, AllOf(testing::StartsWith(file.substr(0, 8)), Not(HasSubstr("Doe"))));
      EXPECT_EQ(open(written)->geometry(), scan->geometry());
      std::vector<float> labels = classes;
      for (float& label : labels) label = values[static_cast<size_t>(label)];
      EXPECT_EQ(read(written), labels);
    }
  }
}

}  // namespace
}  // namespace traind
