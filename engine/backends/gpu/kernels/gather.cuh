// Gather and its gradient, as the stages that layers/gather.cpp names. A line is the `count` indices that a column of
// an outer slice uses. The gradient sorts each line by row, so that each element of the table has one thread, which
// adds its terms in the order of their positions. Whole segments of one row are summed beforehand, in parallel, so that
// a row that most indices name, such as padding's, does not hold up the rest.
//
// Needs kStage, kVector, kThreads and kSegment. Its sizes are the `items` of the stage's result, the table's
// `rows`, the `vectors` of a row, `count`, `segments`, `line_columns`, the `line` strides, and the sort's `run` and
// `merged`.

enum Stage { kRead, kFirstSort, kSort, kSumSegments, kSumRows };

struct Memory {
  const float* from;  // The table, or dy.
  const i32* indices;
  const u64* keys;  // For each line and index, its row in the upper half and its position in the lower.
  u64* sorted;
  float* segment_sums;
  float* to;
};

DEVICE u64 key_of(Index row, Index position) { return u64(row) << 32 | u64(position); }
DEVICE Index row_of(u64 key) { return Index(key >> 32); }

DEVICE Index read_row(const Memory& memory, const Sizes& sizes, Index line, Index position) {
  const Index column = take_digit(line, sizes.line_columns);
  const Index index = memory.indices[(line * sizes.count.value + position) * sizes.line_columns.value + column];
  return minimum(maximum(index < 0 ? index + sizes.rows.value : index, Index{0}), sizes.rows.value - 1);
}

// The first of the sorted slots from `begin` to `end` whose key is not below `key`.
template <typename KeyAt>
DEVICE Index lower_bound(Index begin, Index end, u64 key, KeyAt key_at) {
  while (begin < end) {
    const Index middle = begin + (end - begin) / 2;
    if (key_at(middle) < key) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

// Merges sorted runs of `run` keys into runs of `merged`. A key's new slot is the number of keys below it.
DEVICE void merge(const Memory& memory, const Sizes& sizes, Index item) {
  Index line = item;
  const Index slot = take_digit(line, sizes.count);
  const auto key_at = [&](Index at) {
    return kStage == kFirstSort ? key_of(read_row(memory, sizes, line, at), at) : memory.keys[item - slot + at];
  };
  const u64 key = key_at(slot);
  const Index first = slot - slot % sizes.merged;
  const Index end = minimum(first + sizes.merged.value, sizes.count.value);
  Index place = first;
  for (Index begin = first; begin < end; begin += sizes.run) {
    place += lower_bound(begin, minimum(begin + sizes.run, end), key, key_at) - begin;
  }
  memory.sorted[item - slot + place] = key;
}

// kVector columns of one outer slice.
class Columns {
 public:
  // Takes the item apart. The stage's result has `extent` along the axis.
  DEVICE Columns(const Memory& memory, const Sizes& sizes, Index item, const Radix<Index>& extent)
      : memory_(memory), sizes_(sizes), outer_(item) {
    vector_ = take_digit(outer_, sizes.vectors);
    place_ = take_digit(outer_, extent);
    line_ = outer_ * sizes.line.outer + vector_ * sizes.line.column;
  }

  // As words, since the table may be of i32.
  DEVICE Fetched<float, kVector> read() const {
    return at(memory_.from, sizes_.rows.value, read_row(memory_, sizes_, line_, place_));
  }

  // Only a segment that is all of one row is ever read.
  DEVICE void sum_segment(float (&sums)[kVector]) const {
    const Index first = place_ * kSegment;
    if (row_of(key(first)) != row_of(key(first + kSegment - 1))) return;
    UNROLL_BY(4) for (int slot = 0; slot < kSegment; ++slot) add(sums, term(first + slot));
  }

  DEVICE void sum_row(float (&sums)[kVector]) const {
    const Index count = sizes_.count.value;
    const auto is_own = [&](Index slot) { return slot < count && row_of(key(slot)) == place_; };
    Index slot = lower_bound(0, count, key_of(place_, 0), [&](Index at) { return key(at); });
    while (is_own(slot)) {
      const bool is_whole = slot % kSegment == 0 && is_own(slot + kSegment - 1);
      add(sums, is_whole ? at(memory_.segment_sums, sizes_.segments.value, slot / kSegment) : term(slot));
      slot += is_whole ? kSegment : 1;
    }
  }

 private:
  DEVICE u64 key(Index slot) const { return memory_.keys[line_ * sizes_.count.value + slot]; }
  DEVICE Fetched<float, kVector> term(Index slot) const {
    return at(memory_.from, sizes_.count.value, Index(u32(key(slot))));
  }

  DEVICE Fetched<float, kVector> at(const float* tensor, Index extent, Index row) const {
    return fetch<kVector>(tensor, ((outer_ * extent + row) * sizes_.vectors.value + vector_) * kVector);
  }

  DEVICE static void add(float (&sums)[kVector], const Fetched<float, kVector>& terms) {
    UNROLL for (int i = 0; i < kVector; ++i) sums[i] += terms[i];
  }

  const Memory& memory_;
  const Sizes& sizes_;
  Index outer_, vector_, place_, line_;
};

KERNEL(kThreads)(const float* from, const i32* indices, const u64* keys, u64* sorted, float* segment_sums, float* to,
                 const Sizes sizes) {
  const Memory memory{from, indices, keys, sorted, segment_sums, to};
  for (Index item = blockIdx.x * kThreads + threadIdx.x; item < sizes.items; item += gridDim.x * kThreads) {
    float sums[kVector] = {};
    if constexpr (kStage == kRead) {
      reinterpret_cast<Fetched<float, kVector>*>(to)[item] = Columns(memory, sizes, item, sizes.count).read();
    } else if constexpr (kStage == kSumSegments) {
      Columns(memory, sizes, item, sizes.segments).sum_segment(sums);
      write<kVector>(segment_sums + item * kVector, sums);
    } else if constexpr (kStage == kSumRows) {
      Columns(memory, sizes, item, sizes.rows).sum_row(sums);
      write<kVector>(to + item * kVector, sums);
    } else {
      merge(memory, sizes, item);
    }
  }
}
