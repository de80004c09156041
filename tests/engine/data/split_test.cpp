#include "engine/data/split.h"

#include <map>
#include <set>

#include "engine/data/copies.h"
#include "tests/engine/data/fixture.h"

namespace traind {
namespace {

using Names = std::set<std::string>;

class Splits : public Data {
 protected:
  // Photos that all have one size, and are no copies of each other.
  void add(const std::string& folder, int count, int first = 0) {
    for (int index = first; index < first + count; ++index) {
      const std::string name = fmt::format("{}/{:03}.png", folder, index);
      write_file(root / name, png_file(4, 4, noise(48, hash_of(name))));
    }
  }

  Names held_out(const SplitOptions& options) const {
    const auto set = open_image_folder(roots, root);
    const Split split(set, hold_out_by_name(*set, options));
    EXPECT_EQ(split.kept.size() + split.held_out.size(), set->info().samples);
    Names names;
    for (int64_t position = 0; position < split.held_out.size(); ++position)
      names.insert(set->name(split.held_out[position]));
    return names;
  }

  static std::map<std::string, int> by_class(const Names& names) {
    std::map<std::string, int> counts;
    for (const std::string& name : names) ++counts[name.substr(0, name.find('/'))];
    return counts;
  }
};

TEST_F(Splits, EveryClassIsTrainedOnAndEachWithTwoIsValidated) {
  add("common", 60);
  add("pair", 2);
  add("rare", 5);
  add("single", 1);
  using testing::Pair;
  for (uint64_t seed = 0; seed < 5; ++seed) {
    EXPECT_THAT(by_class(held_out({0.1, seed})), ElementsAre(Pair("common", 6), Pair("pair", 1), Pair("rare", 1)));
    EXPECT_THAT(by_class(held_out({0.99, seed})), ElementsAre(Pair("common", 59), Pair("pair", 1), Pair("rare", 4)));
  }
  EXPECT_NE(held_out({0.1, 1}), held_out({0.1, 2}));
}

TEST_F(Splits, ASampleKeepsItsSideWhenOthersComeBeforeIt) {
  add("b", 40, 100);
  const Names before = held_out({0.1});
  add("a", 1);
  EXPECT_EQ(held_out({0.1}), before);
  add("b", 1);
  for (const std::string& name : held_out({0.1})) EXPECT_TRUE(before.contains(name) || name == "b/000.png") << name;
}

TEST_F(Splits, CopiesStayTogetherAcrossClassesToo) {
  add("a", 30);
  add("b", 30);
  for (int index = 0; index < 30; ++index) {
    fs::copy(root / fmt::format("a/{:03}.png", index),
             root / fmt::format("{}/copy {:03}.png", index < 20 ? "a" : "b", index));
  }
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const Names names = held_out({0.25, seed, 2});
    EXPECT_NEAR(names.size(), 22.5, 2.5);
    for (int index = 0; index < 30; ++index) {
      EXPECT_EQ(names.contains(fmt::format("a/{:03}.png", index)),
                names.contains(fmt::format("{}/copy {:03}.png", index < 20 ? "a" : "b", index)));
    }
  }
}

TEST_F(Splits, WhatMustBeTrainedOnIsPassedOver) {
  add("a", 20);
  EXPECT_THAT(held_out({.fraction = 0.5, .must_train = [](int64_t index) { return index > 1; }}),
              ElementsAre("a/000.png", "a/001.png"));
}

// Counts what is read of it. Each sample's size, probe and content are given.
class Keyed final : public Dataset {
 public:
  explicit Keyed(std::vector<std::array<uint64_t, 3>> keys) : keys_(std::move(keys)) {
    info_.samples = std::ssize(keys_);
  }

  uint64_t copy_key(int64_t index, Effort effort) const override {
    ++reads[static_cast<int>(effort)];
    return keys_[index][static_cast<int>(effort)];
  }
  std::unique_ptr<SampleReader> reader(const Transform& /*transform*/) const override { return nullptr; }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

  mutable std::array<int, 3> reads{};

 private:
  std::vector<std::array<uint64_t, 3>> keys_;
};

TEST(Copies, OnlySamplesOfEqualSizeAreRead) {
  const Keyed set({{1, 1, 1}, {2, 1, 1}, {3, 1, 1}, {3, 2, 1}, {3, 1, 2}, {3, 1, 1}});
  EXPECT_THAT(find_copies({&set}, 1), ElementsAre(0, 1, 5, 3, 4, 2));
  EXPECT_THAT(set.reads, ElementsAre(6, 4, 3));
}

TEST_F(Splits, IdxImagesAreSplitByClassAndWithTheirCopies) {
  const std::string images = noise(20 * 4, 0);
  const std::string labels = std::string(16, '\0') + std::string(4, '\1');
  const auto set = idx(idx_file({40, 2, 2}, images + images), idx_file({40}, labels + labels));
  const std::vector<bool> flags = hold_out_by_name(*set, {0.25});
  EXPECT_TRUE(std::equal(flags.begin(), flags.begin() + 20, flags.begin() + 20));
  EXPECT_EQ(std::count(flags.begin(), flags.begin() + 16, true), 4);
  EXPECT_EQ(std::count(flags.begin() + 16, flags.begin() + 20, true), 1);
}

TEST_F(Splits, AListHoldsOutItsNames) {
  add("cat", 2);
  add("dog/indoors", 2);
  const auto set = open_image_folder(roots, root);
  EXPECT_THAT(hold_out_listed(*set, {"dog/indoors/000.png", "cat/001.png", "cat/001.png"}),
              ElementsAre(false, true, true, false));
  EXPECT_THAT(error_of([&] { hold_out_listed(*set, {"cat/1.png"}); }),
              AllOf(HasSubstr("\"cat/1.png\""), HasSubstr("cat/000.png")));
}

TEST(Positions, TheSeedChoosesTheNearestWholeNumber) {
  const std::vector<bool> flags = hold_out_by_position(95, 0.2, 1);
  EXPECT_EQ(std::count(flags.begin(), flags.end(), true), 19);
  EXPECT_NE(hold_out_by_position(95, 0.2, 2), flags);
}

}  // namespace
}  // namespace traind
