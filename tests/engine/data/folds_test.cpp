#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <set>

#include "engine/data/split.h"
#include "tests/support.h"

namespace traind {
namespace {

struct Item {
  std::string name;
  // One class, or any number of tags.
  std::vector<int32_t> labels;
  std::optional<uint64_t> group;
  uint64_t content = 0;
};

class Listed final : public Dataset {
 public:
  Listed(std::vector<Item> items, std::string_view target, int64_t outputs) : items(std::move(items)) {
    info_ = {.samples = std::ssize(this->items),
             .schema = labelled_image({DType::kU8, {1, 1, 3}}, target, outputs),
             .outputs = outputs};
  }

  std::string name(int64_t index) const override { return items[index].name; }
  int32_t class_of(int64_t index) const override {
    return info_.schema.has(fields::kLabel) ? items[index].labels[0] : 0;
  }
  void read_targets(int64_t index, const Sample& sample) const override {
    for (const int32_t tag : items[index].labels) sample.view<float>(fields::kTags)[tag] = 1;
  }
  std::optional<uint64_t> group_of(int64_t index) const override { return items[index].group; }
  uint64_t copy_key(int64_t index, Effort /*effort*/) const override { return items[index].content; }
  std::unique_ptr<SampleReader> reader(const Transform& /*transform*/) const override { return nullptr; }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

  std::vector<Item> items;
};

std::vector<Item> items_of(int count, const std::function<std::vector<int32_t>(int)>& labels) {
  std::vector<Item> items;
  items.reserve(count);
  for (int index = 0; index < count; ++index) {
    items.push_back({.name = std::to_string(index), .labels = labels(index), .content = static_cast<uint64_t>(index)});
  }
  return items;
}

// Each sample's fold, by its name. Each must be in exactly one.
std::map<std::string, int> folds_of(const Listed& set, int folds, uint64_t seed) {
  std::map<std::string, int> found;
  for (int fold = 0; fold < folds; ++fold) {
    const std::vector<bool> flags = hold_out_fold(set, folds, fold, {.seed = seed});
    for (size_t index = 0; index < flags.size(); ++index) {
      if (!flags[index]) continue;
      EXPECT_TRUE(found.emplace(set.items[index].name, fold).second);
    }
  }
  EXPECT_EQ(found.size(), set.items.size());
  return found;
}

// The most samples of a label that a fold has, less the fewest. -1 stands for all samples.
int spread_of(const Listed& set, const std::map<std::string, int>& found, int folds, int32_t label) {
  std::vector<int> counts(folds);
  for (const Item& item : set.items)
    counts[found.at(item.name)] += label < 0 ? 1 : std::ranges::count(item.labels, label);
  return std::ranges::max(counts) - std::ranges::min(counts);
}

TEST(Folds, AreEvenInEachClassAndDependOnNamesAndTheSeedAlone) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Random random({seed});
    const int folds = 2 + random.below(6);
    std::vector<Item> items = items_of(20 + random.below(80),
                                       [&](int) { return std::vector<int32_t>(1, random.below(1 + random.below(9))); });
    const Listed set(items, fields::kLabel, 9);
    const auto found = folds_of(set, folds, seed);
    for (int32_t label = -1; label < 9; ++label) EXPECT_LE(spread_of(set, found, folds, label), 1) << seed;
    EXPECT_NE(folds_of(set, folds, seed + 1), found);
    std::ranges::reverse(items);
    EXPECT_EQ(folds_of(Listed(items, fields::kLabel, 9), folds, seed), found);
  }
}

TEST(Folds, GroupsAndCopiesStayTogetherThroughEachOther) {
  std::vector<Item> items = items_of(120, [](int index) { return std::vector<int32_t>{index % 2}; });
  for (int index = 0; index < 120; ++index) items[index].group = index % 30;
  // These join the groups 0, 1 and 2, and the last is a copy within a group.
  for (const auto& [copy, original] : {std::pair(31, 0), std::pair(62, 1), std::pair(90, 2), std::pair(35, 5)}) {
    items[copy].content = original;
  }
  const Listed set(items, fields::kLabel, 2);
  const auto leader = [](int index) { return index % 30 < 3 ? 0 : index % 30; };
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const auto found = folds_of(set, 5, seed);
    const std::vector<bool> flags = hold_out_by_name(set, {0.2, seed});
    for (int index = 0; index < 120; ++index) {
      EXPECT_EQ(found.at(items[index].name), found.at(items[leader(index)].name));
      EXPECT_EQ(flags[index], flags[leader(index)]);
    }
    EXPECT_LE(spread_of(set, found, 5, -1), 4);
    EXPECT_NEAR(std::count(flags.begin(), flags.end(), true), 24, 4);
  }
  EXPECT_THAT(error_of([&] { hold_out_fold(set, 29, 0, {}); }), testing::HasSubstr("only 28 groups"));
}

TEST(Folds, RareTagsAreOnBothSides) {
  const Listed set(items_of(200,
                            [](int index) {
                              std::vector<int32_t> tags;
                              if (index % 2 == 0) tags.push_back(0);
                              if (index % 5 == 0) tags.push_back(1);
                              if (index < 12) tags.push_back(2 + index / 2);  // Two samples each.
                              if (index == 1 || index == 3 || index == 5) tags.push_back(8);
                              return tags;
                            }),
                   fields::kTags, 9);
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const std::vector<bool> flags = hold_out_by_name(set, {0.1, seed});
    std::set<std::pair<int32_t, bool>> sides;
    for (int index = 0; index < 200; ++index) {
      for (const int32_t tag : set.items[index].labels) sides.emplace(tag, flags[index]);
    }
    EXPECT_EQ(sides.size(), 18) << seed;
    EXPECT_NEAR(std::count(flags.begin(), flags.end(), true), 20, 6);
    const auto found = folds_of(set, 4, seed);
    for (int32_t tag = -1; tag < 9; ++tag) EXPECT_LE(spread_of(set, found, 4, tag), tag < 2 ? 3 : 1) << tag;
  }
}

TEST(Folds, WhatMustBeTrainedOnLeavesItsFoldAndMovesNoOther) {
  const Listed set(items_of(40, [](int) { return std::vector<int32_t>{0}; }), fields::kLabel, 1);
  std::vector<bool> expected = hold_out_fold(set, 4, 1, {});
  std::fill_n(expected.begin(), 20, false);
  EXPECT_EQ(hold_out_fold(set, 4, 1, {.must_train = [](int64_t index) { return index < 20; }}), expected);
}

}  // namespace
}  // namespace traind
