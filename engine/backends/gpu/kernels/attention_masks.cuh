// Attention's bias, causal mask and dropout, for one head of one sample. Without them, no kernel uses any of this.
// Needs kHasBias, kBiasHasQueries, kIsCausal and kDrops; and the sizes `scores`, `bias`, `seeds`, `masked_bias`,
// `dropout` and `kept`.

constexpr bool kIsMasked = kHasBias || kIsCausal;

// A query or a key past the end counts as the last one.
class Masks {
 public:
  DEVICE Masks(const float* bias, const float* seeds, const Sizes& sizes, Index sample, Index head)
      : sizes_(sizes),
        bias_(bias + sample * sizes.bias.sample + head * sizes.bias.head),
        seeds_(seeds + sample * sizes.seeds.sample + head * sizes.seeds.head) {}

  // What is added to a scaled score. It is minus infinity if the query does not see the key.
  DEVICE float added(Index query, Index key) const {
    float bias = 0;
    if constexpr (kHasBias) {
      const Index row = kBiasHasQueries ? minimum(query, sizes_.scores.queries - 1) * sizes_.bias.query : 0;
      bias = bias_[row + minimum(key, sizes_.scores.keys - 1) * sizes_.bias.key];
    }
    return (kHasBias && bias <= sizes_.masked_bias) | (kIsCausal && key > query) ? -infinity() : bias;
  }

  // What dropout multiplies a probability by.
  DEVICE float kept(Index query, Index key) const {
    const float seed = seeds_[minimum(query, sizes_.scores.queries - 1) * sizes_.seeds.query];
    return fused::random_uniform(seed, to_float(key)) < sizes_.dropout ? 0.0f : sizes_.kept;
  }

 private:
  const Sizes& sizes_;
  const float* bias_;
  const float* seeds_;
};

// What to subtract from a query's scores, of which `top` is the largest. All of them may be masked so far.
DEVICE float shift_for(float top) { return kIsMasked && top == -infinity() ? 0.0f : top; }

// Whether a query saw no key, given the sum of its weights.
DEVICE bool is_blind(float sum) { return kIsMasked && sum == 0.0f; }

// A block that owns tokens from `first` on needs only the other side's tokens between these two.
template <bool OwnsKeys>
DEVICE Index first_needed(Index first) {
  return kIsCausal && OwnsKeys ? first : 0;
}

template <bool OwnsKeys>
DEVICE Index end_of_needed(Index first, Index owned, Index streamed) {
  return kIsCausal && !OwnsKeys ? minimum(first + owned, streamed) : streamed;
}
