#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/photo_set.h"
#include "engine/data/split_column.h"

namespace traind {

// A table's rows, with their names, inputs and targets packed.
class TableListing {
 public:
  struct Photo {
    uint32_t name;
    uint32_t row;
    // Where its words start, and how many there are: one class, the numbers of its tags, or the bits of its values.
    uint32_t first;
    uint32_t count;
    PhotoTraits traits;
    // It stays a sample even if it is gone or damaged.
    bool stays = false;
    Part part = Part::kTrain;
  };

  void reserve(int64_t rows, int64_t name_bytes) {
    constexpr int64_t kLongestExtension = 5;
    photos.reserve(rows);
    names_.reserve(name_bytes + rows * (kLongestExtension + 1));
  }

  void add(std::string_view name, int64_t row, std::span<const uint32_t> inputs, std::optional<uint64_t> group,
           std::span<const uint32_t> words) {
    if (names_.size() > INT32_MAX || words_.size() > INT32_MAX || row > INT32_MAX) {
      refuse("its names or its targets take over {}, which is the limit", format_bytes(INT32_MAX));
    }
    set_words(photos.emplace_back(add_name(name), static_cast<uint32_t>(row)), inputs, group, words);
  }

  const char* name_of(const Photo& photo) const { return &names_[photo.name]; }
  void rename(Photo& photo, std::string_view name) { photo.name = add_name(name); }

  auto words_of(const Photo& photo) {
    return std::ranges::subrange(words_.begin() + photo.first, words_.begin() + photo.first + photo.count);
  }
  std::vector<uint32_t> copy_words(const Photo& photo) const {
    return {words_.begin() + photo.first, words_.begin() + photo.first + photo.count};
  }
  uint32_t first_word(const Photo& photo) const { return words_[photo.first]; }

  // The words of its inputs, of which every photo has as many, and then a group's key come before the photo's words.
  void set_words(Photo& photo, std::span<const uint32_t> inputs, std::optional<uint64_t> group,
                 std::span<const uint32_t> words) {
    input_words_ = std::ssize(inputs);
    words_.insert(words_.end(), inputs.begin(), inputs.end());
    has_groups_ = group.has_value();
    if (group) words_.insert(words_.end(), {static_cast<uint32_t>(*group >> 32), static_cast<uint32_t>(*group)});
    photo.first = words_.size();
    photo.count = words.size();
    words_.insert(words_.end(), words.begin(), words.end());
  }
  std::vector<uint32_t> inputs_of(const Photo& photo) const {
    const auto end = words_.begin() + photo.first - (has_groups_ ? 2 : 0);
    return {end - input_words_, end};
  }
  std::optional<uint64_t> group_of(const Photo& photo) const {
    if (!has_groups_) return std::nullopt;
    return uint64_t{words_[photo.first - 2]} << 32 | words_[photo.first - 1];
  }

  void sort() {
    const auto precedes = [&](const Photo& one, const Photo& other) {
      const int order = std::strcmp(name_of(one), name_of(other));
      return order != 0 ? order < 0 : one.row < other.row;
    };
    if (!std::ranges::is_sorted(photos, precedes)) std::ranges::sort(photos, precedes);
  }
  // Once they are sorted.
  std::span<Photo> named(std::string_view name) {
    const auto found = std::ranges::equal_range(photos, name, {},
                                                [&](const Photo& photo) { return std::string_view(name_of(photo)); });
    return {found.begin(), found.end()};
  }

  int64_t bytes() const {
    constexpr int64_t kPerWord = 5;  // With the deque's own blocks.
    return names_.capacity() + photos.capacity() * sizeof(Photo) + words_.size() * kPerWord;
  }

  std::vector<Photo> photos;

 private:
  uint32_t add_name(std::string_view name) {
    const uint32_t start = names_.size();
    names_.append(name).push_back('\0');
    return start;
  }

  // Each ends in a null.
  std::string names_;
  std::deque<uint32_t> words_;
  int64_t input_words_ = 0;
  bool has_groups_ = false;
};

}  // namespace traind
