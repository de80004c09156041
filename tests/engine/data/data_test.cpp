#include <sys/stat.h>

#include <set>

#include "tests/engine/data/fixture.h"

namespace traind {
namespace {

TEST_F(Data, RootsRefuseWhatLiesOutsideOrIsNoFile) {
  write_file(scratch.path / "root-too/secret", "x");
  write_file(root / "a/inside", "y");
  fs::create_symlink(scratch.path / "root-too/secret", root / "a/out");
  fs::create_symlink("a/inside", root / "in");
  ASSERT_EQ(::mkfifo((root / "pipe").c_str(), 0600), 0);

  EXPECT_EQ(roots.open(root / "in").read_all(), "y");
  for (const char* path : {"../root-too/secret", "../root-too/absent", "a/out"}) {
    EXPECT_THAT(error_of([&] { roots.open(root / path); }), HasSubstr("outside the data roots")) << path;
  }
  EXPECT_THAT(error_of([&] { roots.list(root / "a"); }), HasSubstr("a/out leads outside"));
  EXPECT_THAT(error_of([&] { roots.open(root / "pipe"); }), HasSubstr("FIFO"));
  EXPECT_THAT(error_of([&] { roots.list(root); }), HasSubstr("FIFO"));
  EXPECT_THAT(error_of([&] { roots.open(root / "absent"); }), HasSubstr("No such file"));
}

TEST_F(Data, IdxReadsTheSamePlainOrGzipped) {
  const std::string images = idx_file({2, 1, 2}, packed<uint8_t>({0, 255, 255, 255}));
  const std::string labels = idx_file({2}, packed<uint8_t>({4, 1}));
  for (const auto& set : {idx(images, labels), idx(gzipped(images), gzipped(labels))}) {
    EXPECT_EQ(set->info().outputs, 5);
    EXPECT_DOUBLE_EQ(set->info().mean, 0.75);
    EXPECT_DOUBLE_EQ(set->info().deviation, std::sqrt(3.0) / 4);
    const Batch batch = whole_set(set, {1, 2, 1});
    EXPECT_THAT(values_of<uint8_t>(images_of(batch)), ElementsAre(0, 255, 255, 255));
    EXPECT_THAT(values_of<int32_t>(targets_of(batch)), ElementsAre(4, 1));
    EXPECT_THAT(values_of<uint8_t>(images_of(whole_set(set, {.height = 1, .width = 2, .channels = 3, .flip = 1}))),
                ElementsAre(255, 255, 255, 0, 0, 0, 255, 255, 255, 255, 255, 255));
  }
}

TEST_F(Data, IdxRefusesFilesThatAreNotWhatTheyClaim) {
  const auto refusal = [&](const std::string& images) { return error_of([&] { idx(images, idx_file({2}, "ab")); }); };
  const std::string huge = idx_file({UINT32_MAX, UINT32_MAX, UINT32_MAX}, "");
  const std::string zipped = gzipped(idx_file({2, 30, 30}, noise(1800, 0)));
  EXPECT_THAT(refusal(""), HasSubstr("is empty"));
  EXPECT_THAT(refusal("<html>"), HasSubstr("not an idx file"));
  EXPECT_THAT(refusal(huge), HasSubstr("truncated"));
  EXPECT_THAT(refusal(gzipped(huge)), HasSubstr("truncated"));
  EXPECT_THAT(refusal(zipped.substr(0, 900)), HasSubstr("truncated"));
  EXPECT_THAT(refusal(idx_file({0, 2, 2}, "")), HasSubstr("holds no images"));
  EXPECT_THAT(refusal(idx_file({3, 1, 1}, "abc")), AllOf(HasSubstr("3 images"), HasSubstr("2 labels")));
}

TEST_F(Data, NpyBecomesChannelsLastFromEveryType) {
  const std::string label = npy_file("<i8", "(1,)", packed<int64_t>({7}));
  const std::vector<std::pair<std::string, std::string>> encodings{
      {"<f4", packed<float>({1, 2, 3, 4})},
      {"<f8", packed<double>({1, 2, 3, 4})},
      {"<f2", packed<uint16_t>({0x3c00, 0x4000, 0x4200, 0x4400})},
      {"|u1", packed<uint8_t>({1, 2, 3, 4})},
      {">i2", packed<uint8_t>({0, 1, 0, 2, 0, 3, 0, 4})}};
  for (const auto& [dtype, bytes] : encodings) {
    const auto set =
        npy(npy_file(dtype, "(1, 2, 1, 2)", bytes), label, [](ScanRequest& request) { request.outputs = 8; });
    EXPECT_EQ(set->info().outputs, 8);
    EXPECT_THAT(values_of<float>(images_of(whole_set(set, {1, 2, 2}))), ElementsAre(1, 3, 2, 4)) << dtype;
    EXPECT_THAT(values_of<float>(images_of(whole_set(set, {.height = 1, .width = 2, .channels = 2, .flip = 1}))),
                ElementsAre(2, 4, 1, 3));
  }
  const auto set = npy(npy_file("|u1", "(2, 1, 1, 1)", "ab"), npy_file("<f8", "(2, 2)", packed<double>({.5, 1, 2, 3})));
  EXPECT_THAT(values_of<float>(targets_of(whole_set(set, {1, 1, 1}))), ElementsAre(.5, 1, 2, 3));
}

TEST_F(Data, NpyRefusalsNameTheCause) {
  const std::string x = npy_file("|u1", "(2, 1, 1, 2)", "abcd");
  const std::string y = npy_file("|u1", "(2,)", "ab");
  const auto refusal = [&](const std::string& xs, const std::string& ys) { return error_of([&] { npy(xs, ys); }); };
  EXPECT_THAT(refusal(npy_file("|u1", "(2, 1, 1, 2)", "abcd", "True"), y), HasSubstr("Fortran"));
  EXPECT_THAT(refusal(npy_file("<f4", "(99999999999, 99999999999, 9, 9)", ""), y), HasSubstr("truncated"));
  EXPECT_THAT(refusal(npy_file("<c8", "(2, 1, 1, 1)", ""), y), HasSubstr("'<c8'"));
  EXPECT_THAT(refusal(npy_file("|u1", "(2, 2)", "abcd"), y), HasSubstr("N,C,H,W"));
  EXPECT_THAT(refusal(x, npy_file("|u1", "(3,)", "abc")), HasSubstr("has 2 samples"));
  EXPECT_THAT(refusal(x, npy_file("|i1", "(2,)", "a\xff")), HasSubstr("sample 1 the label -1"));
  for (size_t length = 0; length < x.size(); ++length) EXPECT_THAT(refusal(x.substr(0, length), y), HasSubstr("x.npy"));
}

TEST_F(Data, EachEpochHasItsOwnOrderOfAllSamples) {
  Loader loader(Subset(numbered(100)), {.transform = {6, 6, 1}, .batch = 100, .shuffle = true});
  std::set<int32_t> firsts;
  for (int epoch = 0; epoch < 200; ++epoch) {
    const std::vector<int32_t> labels = values_of<int32_t>(targets_of(loader.next()));
    EXPECT_EQ(std::set(labels.begin(), labels.end()).size(), 100);
    firsts.insert(labels[0]);
  }
  EXPECT_GT(firsts.size(), 75);  // 200 fair draws from 100 give about 87 different ones.
}

TEST_F(Data, BatchesDependOnNeitherThreadsNorTheStartingStep) {
  const Subset samples(numbered(23));
  LoaderOptions options{.transform = {.height = 4, .width = 4, .channels = 1, .crop_scale = {{0.3, 1}}, .flip = 0.5},
                        .batch = 5,
                        .shuffle = true};
  Loader single(samples, options);
  for (int step = 0; step < 10; ++step) {
    options.first_batch = step;
    options.threads = 1 + step % 4;
    Loader fresh(samples, options);
    const Batch& expected = single.next();
    const Batch& batch = fresh.next();
    EXPECT_EQ(batch.count, 5);
    EXPECT_EQ(images_of(batch), images_of(expected));
    EXPECT_EQ(targets_of(batch), targets_of(expected));
  }
}

TEST_F(Data, BatchesAreFilledInTheGivenMemory) {
  std::array<std::byte, 1024> block{};
  std::pmr::monotonic_buffer_resource memory(block.data(), block.size(), std::pmr::null_memory_resource());
  const Subset samples(numbered(9));
  Loader plain(samples, {.transform = {6, 6, 1}, .batch = 3});
  Loader loader(samples, {.transform = {6, 6, 1}, .batch = 3, .memory = &memory});
  for (int step = 0; step < 20; ++step) {
    const Batch& batch = loader.next();
    EXPECT_TRUE(batch.tensors == plain.next().tensors);
    for (const auto& [name, tensor] : batch.tensors) {
      EXPECT_THAT(tensor.data(), AllOf(testing::Ge(block.begin()), testing::Lt(block.end()))) << name;
    }
  }
}

TEST_F(Data, ValidationPadsItsLastBatch) {
  Loader loader(Subset(numbered(5)), {.transform = {6, 6, 1}, .batch = 3, .training = false, .threads = 2});
  for (int pass = 0; pass < 2; ++pass) {
    EXPECT_THAT(values_of<int32_t>(targets_of(loader.next())), ElementsAre(0, 1, 2));
    const Batch& last = loader.next();
    EXPECT_EQ(last.count, 2);
    EXPECT_THAT(values_of<int32_t>(targets_of(last)), ElementsAre(3, 4, 0));
  }
}

TEST_F(Data, SyntheticNoiseHasUnitVariance) {
  const std::vector<float> values = values_of<float>(images_of(whole_set(make_synthetic(8, 10), {33, 33, 3})));
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / values.size(), 0, 0.03);
  EXPECT_NEAR(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / values.size(), 1, 0.03);
}

TEST_F(Data, NpyVolumesFlipWithTheirLabelsAlongEveryAxis) {
  const std::string ramp = packed<uint8_t>({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  const std::string x = npy_file("|u1", "(1, 2, 2, 3, 2)", ramp + ramp);
  for (const char* mask_shape : {"(1, 2, 3, 2)", "(1, 1, 2, 3, 2)"}) {
    const Subset samples(npy(x, npy_file("|u1", mask_shape, ramp)));
    EXPECT_EQ(samples.dataset().info().outputs, 12);
    const LoaderOptions options{.transform = {.height = 3, .width = 2, .channels = 2, .depth = 2, .flip = 0.5}};
    EXPECT_EQ(Loader::batch_schema(samples, options).image(), (TensorType{DType::kF32, {1, 2, 3, 2, 2}}));
    EXPECT_EQ(Loader::batch_schema(samples, options).fields.back().type, (TensorType{DType::kU8, {1, 2, 3, 2}}));
    Loader loader(samples, options);
    std::set<int> corners;
    for (int epoch = 0; epoch < 80; ++epoch) {
      const Batch& batch = loader.next();
      const Pixels labels = values_of<uint8_t>(targets_of(batch));
      const std::vector<float> values = values_of<float>(images_of(batch));
      for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], labels[i / 2]);
      corners.insert(labels[0]);
    }
    EXPECT_THAT(corners, ElementsAre(0, 1, 4, 5, 6, 7, 10, 11));
  }
  EXPECT_THAT(error_of([&] { npy(x, npy_file("|u1", "(1, 3, 2, 2)", ramp)); }), HasSubstr("[2,3,2] for each sample"));
}

TEST_F(Data, SyntheticVolumesHaveEveryLabel) {
  const Pixels labels = values_of<uint8_t>(targets_of(whole_set(make_synthetic(2, 3, 3, fields::kMask), {4, 5, 1, 6})));
  EXPECT_EQ(labels.size(), 2 * 4 * 5 * 6);
  EXPECT_THAT(std::set(labels.begin(), labels.end()), ElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace traind
