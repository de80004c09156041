#include "engine/data/jpeg_scan.h"

#include <endian.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "engine/data/jpeg_kernels.h"

namespace traind {
namespace {

constexpr int kLongestCode = 16;
constexpr int kLastCoefficient = 63;
// What the end of a block adds to the index of the coefficient. No run can reach it.
constexpr int kEndOfBlock = 128;
constexpr int kMostBlocksInUnit = 6;
// A coefficient takes at most 31 bits, and the bit reader loads ahead.
constexpr int64_t kMostUnitBytes = kMostBlocksInUnit * 64 * 4 + 32;

constexpr uint8_t kFirstRestartMarker = 0xd0;
constexpr uint8_t kEndMarker = 0xd9;

// For each coefficient in zigzag order, its place in a BlockPair.
constexpr std::array<uint8_t, 64> kPlaces = [] {
  std::array<uint8_t, 64> places{};
  size_t next = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 == 0 ? diagonal - step : step;
      if (row < 8 && diagonal - row < 8) places[next++] = BlockPair::place_of(row, diagonal - row);
    }
  }
  return places;
}();

// What a code and the first bit after it mean. That bit is the sign of the value, so the value is all the bits that are
// taken, read as a number, plus a constant.
struct Meaning {
  // Of the code and the value. 0 where the code is too long for a table.
  uint32_t bits() const { return packed & 0xff; }
  // To the index of the value's coefficient.
  uint32_t advance() const { return packed >> 8 & 0xff; }
  uint32_t offset() const { return packed >> 16; }

  // In one word, so that a look-up is one load.
  uint32_t packed;
};

Meaning meaning_of(uint32_t code, int length, uint8_t symbol, bool is_positive) {
  const int run = symbol >> 4;
  const int size = symbol & 15;
  const int advance = size == 0 && run != 15 ? kEndOfBlock : run + 1;
  const uint32_t offset = (is_positive ? 0 : 1 - (1U << size)) - (code << size);
  return {offset << 16 | advance << 8 | (length + size)};
}

// Looks the next `Bits` bits up in a table, and searches only for the rare codes that do not fit them.
template <int Bits>
class HuffmanTable {
 public:
  HuffmanTable(const ScanHeader::HuffmanCode& source, uint8_t largest_symbol) {
    std::ranges::copy(source.symbols, symbols_.begin());
    uint32_t code = 0;
    size_t index = 0;
    auto entry = table_.begin();
    for (int length = 1; length <= kLongestCode; ++length, code *= 2) {
      const size_t count = source.counts[length - 1];
      if (code + count >= 1U << length || index + count > symbols_.size()) throw IrregularScan();
      to_index_[length] = index - code;
      for (const size_t end = index + count; index < end; ++index, ++code) {
        if (symbols_[index] > largest_symbol) throw IrregularScan();
        if (length >= Bits) continue;
        for (const bool is_positive : {false, true}) {
          entry = std::fill_n(entry, 1 << (Bits - length - 1), meaning_of(code, length, symbols_[index], is_positive));
        }
      }
      ends_[length] = code;
    }
    std::fill(entry, table_.end(), Meaning{});
  }

  // `ahead` has the next bits at its top.
  Meaning look_up(uint64_t ahead) const { return table_[ahead >> (64 - Bits)]; }

  [[gnu::noinline]] Meaning search(uint64_t ahead) const {
    for (int length = Bits; length <= kLongestCode; ++length) {
      const uint32_t code = ahead >> (64 - length);
      if (code >= ends_[length]) continue;
      return meaning_of(code, length, symbols_[code + to_index_[length]], (ahead >> (63 - length) & 1) != 0);
    }
    throw IrregularScan();
  }

 private:
  std::array<Meaning, 1 << Bits> table_;
  std::array<uint8_t, 256> symbols_;
  // By length: one more than its last code, and what turns a code into the index of its symbol.
  std::array<uint32_t, kLongestCode + 1> ends_;
  std::array<uint32_t, kLongestCode + 1> to_index_;
};

struct Tables {
  explicit Tables(const ScanHeader::Component& component) : dc(component.dc, 15), ac(component.ac, UINT8_MAX) {}

  HuffmanTable<8> dc;
  HuffmanTable<11> ac;
};

// Reads without a check of bounds. Its user sees to it that kMostUnitBytes can be read for each unit.
class BitReader {
 public:
  BitReader(const uint8_t* bytes, int64_t position) : next_(bytes + position / 8) {
    refill();
    ahead_ <<= position % 8;
    count_ -= position % 8;
  }

  int64_t position(const uint8_t* bytes) const { return 8 * (next_ - bytes) - count_; }

  // Of the next code. The look-up comes first, so that it need not wait for the load.
  template <typename Table>
  Meaning peek(const Table& table) {
    const Meaning meaning = table.look_up(ahead_);
    refill();
    if (meaning.bits() == 0) [[unlikely]] {
      return table.search(ahead_);
    }
    return meaning;
  }

  // Passes the code that was peeked at, and gives its value.
  int16_t take(Meaning meaning) {
    const auto value = static_cast<int16_t>((ahead_ >> (-meaning.packed % 64)) + meaning.offset());
    ahead_ <<= meaning.packed % 64;  // A shift ignores the other bits by itself, so nothing need be masked.
    count_ -= meaning.bits();
    return value;
  }

 private:
  // Afterwards there are at least 56 bits ahead.
  void refill() {
    uint64_t word = 0;
    std::memcpy(&word, next_, sizeof word);
    ahead_ |= be64toh(word) >> count_;
    next_ += (count_ ^ 63) / 8;
    count_ |= 56;
  }

  const uint8_t* next_;
  uint64_t ahead_ = 0;
  uint64_t count_ = 0;
};

// The coded data from one marker to the next, a part at a time, without the zeros that are stuffed after bytes of 0xff.
class Segments {
 public:
  Segments(const File& file, int64_t offset) : file_(file), size_(file.size()), offset_(offset) {}

  BitReader start_unit() {
    if (!marker_ && end_ - position_ / 8 < kMostUnitBytes) load();
    return {data_.data(), position_};
  }

  // The unit may have run on into whatever lies after the data. Nothing that it read there is used.
  void end_unit(const BitReader& bits) {
    position_ = bits.position(data_.data());
    if (position_ > 8 * end_) throw IrregularScan();
  }

  // Goes on to the next segment. Only the padding of a byte may be left of this one.
  void pass_marker(uint8_t expected) {
    if (!marker_) load();
    if (marker_ != expected || (position_ + 7) / 8 != end_) throw IrregularScan();
    marker_.reset();
    position_ = end_ = 0;
  }

 private:
  static constexpr int64_t kPartBytes = 16 << 10;
  // Stands for a marker where the file ends.
  static constexpr uint8_t kEndOfFile = 0;

  void load() {
    const int64_t used = position_ / 8;
    std::memmove(data_.data(), &data_[used], end_ - used);
    position_ -= 8 * used;
    end_ -= used;
    while (!marker_ && end_ < kPartBytes) {
      if (stored_.size() < 2) read_file();
      if (stored_.size() < 2) {
        marker_ = kEndOfFile;
      } else if (stored_[0] != 0xff) {
        const size_t most = std::min<size_t>(stored_.size(), kPartBytes - end_);
        const auto* found = static_cast<const uint8_t*>(std::memchr(stored_.data(), 0xff, most));
        const size_t count = found == nullptr ? most : found - stored_.data();
        std::memcpy(&data_[end_], stored_.data(), count);
        end_ += count;
        stored_ = stored_.subspan(count);
      } else if (stored_[1] == 0xff) {
        stored_ = stored_.subspan(1);  // Any number of these may come before a marker.
      } else {
        if (stored_[1] == 0) {
          data_[end_++] = 0xff;
        } else {
          marker_ = stored_[1];
        }
        stored_ = stored_.subspan(2);
      }
    }
  }

  // Reads again what is left of the last part.
  void read_file() {
    offset_ -= stored_.size();
    const std::span part = std::span(buffer_).first(std::clamp<int64_t>(size_ - offset_, 0, kPartBytes));
    file_.read_at(offset_, std::as_writable_bytes(part));
    offset_ += part.size();
    stored_ = part;
  }

  const File& file_;
  const int64_t size_;
  int64_t offset_;
  std::array<uint8_t, kPartBytes> buffer_;
  // The part of the buffer that has not been taken.
  std::span<const uint8_t> stored_;

  std::array<uint8_t, kPartBytes + kMostUnitBytes> data_{};
  int64_t end_ = 0;
  // In bits.
  int64_t position_ = 0;
  // What follows the data, if all of the segment has been loaded.
  std::optional<uint8_t> marker_;
};

// Decodes two minimum coded units at a time, so that each block has a neighbour to be transformed with.
class Scan final : public JpegScan {
 public:
  Scan(const File& file, const ScanHeader& header)
      : layout_(header.layout),
        units_across_((layout_.width - 1) / (BandLayout::kBlockSide * layout_.chroma_width()) + 1),
        restart_interval_(header.restart_interval),
        until_restart_(restart_interval_ > 0 ? restart_interval_ : INT64_MAX),
        segments_(file, header.offset) {
    tables_.reserve(header.components.size());
    for (int plane = 0; plane < std::ssize(header.components); ++plane) add_component(header, plane);
  }

  void read(int64_t index, int64_t left, int64_t right, uint8_t* band) override {
    skip_to(index);
    const int64_t pair_width = 2 * BandLayout::kBlockSide * layout_.chroma_width();
    std::array<PairOutput, kMostBlocksInUnit> outputs{};
    for (size_t pair = 0; pair < places_.size(); ++pair) {
      const Place& place = places_[pair];
      outputs[pair] = {&quantisers_[place.plane], band + place.offset, layout_.pitch(place.plane)};
    }
    for (int64_t unit = 0, x = 0; unit < units_across_; unit += 2, x += pair_width) {
      const bool is_wanted = x < right && x + pair_width > left;
      BlockPair* const pairs = is_wanted ? pairs_.data() : discarded_.data();
      decode_unit(pairs, 0);
      if (unit + 1 < units_across_) decode_unit(pairs, 1);
      if (is_wanted) inverse_dct(pairs, std::span(outputs).first(places_.size()));
      if (unit + 2 >= units_across_) break;
      for (size_t pair = 0; pair < places_.size(); ++pair) outputs[pair].samples += places_[pair].step;
    }
    ++next_band_;
  }

  void finish() override {
    skip_to(layout_.count());
    segments_.pass_marker(kEndMarker);
  }

 private:
  struct Block {
    const Tables* tables;
    int plane;
    // By whether its unit is the first or the second of two: its pair, and where it starts in that.
    std::array<std::pair<int, int>, 2> starts;
  };

  // Where a pair of the first two units lies in a band, and how much further that of the next two.
  struct Place {
    int plane;
    int64_t offset;
    int64_t step;
  };

  void add_component(const ScanHeader& header, int plane) {
    constexpr int64_t kSide = BandLayout::kBlockSide;
    const ScanHeader::Component& component = header.components[plane];
    const bool shares_tables = plane > 0 &&
                               component.dc.symbols.data() == header.components[plane - 1].dc.symbols.data() &&
                               component.ac.symbols.data() == header.components[plane - 1].ac.symbols.data();
    if (!shares_tables) tables_.emplace_back(component);
    for (int index = 0; index < 64; ++index) {
      int16_t* const left = &quantisers_[plane].values[BlockPair::place_of(index / 8, index % 8)];
      left[0] = left[BlockPair::kRight] = static_cast<int16_t>(component.quantisers[index]);
    }
    const int across = plane == 0 ? layout_.chroma_width() : 1;
    const int down = plane == 0 ? layout_.chroma_height() : 1;
    for (int y = 0; y < down; ++y) {
      const int first_pair = static_cast<int>(places_.size());
      const auto start = [&](int column) { return std::pair(first_pair + column / 2, column % 2 * BlockPair::kRight); };
      for (int x = 0; x < across; ++x) {
        blocks_.push_back({&tables_.back(), plane, {start(x), start(across + x)}});
        places_.push_back(
            {plane, layout_.plane_offset(plane) + kSide * (y * layout_.pitch(plane) + 2 * x), 2 * kSide * across});
      }
    }
  }

  void skip_to(int64_t band) {
    for (; next_band_ < band; ++next_band_) {
      for (int64_t unit = 0; unit < units_across_; ++unit) decode_unit(discarded_.data(), 0);
    }
  }

  void decode_unit(BlockPair* pairs, int turn) {
    if (until_restart_-- == 0) {
      segments_.pass_marker(kFirstRestartMarker + restarts_++ % 8);
      until_restart_ = restart_interval_ - 1;
      predictions_ = {};
    }
    BitReader bits = segments_.start_unit();
    for (const Block& block : blocks_) {
      const Tables& tables = *block.tables;
      int16_t* const values = pairs[block.starts[turn].first].values + block.starts[turn].second;
      values[0] = predictions_[block.plane] += bits.take(bits.peek(tables.dc));
      size_t index = 0;
      int16_t value = 0;
      while (true) {
        const Meaning meaning = bits.peek(tables.ac);
        value = bits.take(meaning);
        index += meaning.advance();
        if (index >= kLastCoefficient) break;
        values[kPlaces[index]] = value;
      }
      if (index >= kEndOfBlock) continue;
      if (index > kLastCoefficient) throw IrregularScan();
      values[kPlaces[index]] = value;
    }
    segments_.end_unit(bits);
  }

  const BandLayout layout_;
  const int64_t units_across_;
  const int64_t restart_interval_;
  int64_t until_restart_;
  int64_t restarts_ = 0;
  int64_t next_band_ = 0;
  // Each component's latest DC coefficient.
  std::array<int16_t, 3> predictions_{};

  std::vector<Tables> tables_;
  // Those of one unit, in the order in which they are coded.
  std::vector<Block> blocks_;
  std::vector<Place> places_;
  std::array<BlockPair, 3> quantisers_;
  // Only coefficients that are not zero are coded, and the inverse DCT leaves zeros behind.
  std::array<BlockPair, kMostBlocksInUnit> pairs_{};
  std::array<BlockPair, kMostBlocksInUnit> discarded_;
  Segments segments_;
};

}  // namespace

std::unique_ptr<JpegScan> open_scan(const File& file, const ScanHeader& header) {
  return std::make_unique<Scan>(file, header);
}

}  // namespace traind
