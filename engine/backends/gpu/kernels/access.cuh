// Vector accesses for the layer kernels. Needs Index, the signed type of offsets.
// Each address must be a multiple of the access's size.

template <int N, typename E>
DEVICE void write(E* to, const float* values) {
  Pack<E, N> pack;
  UNROLL for (int i = 0; i < N; ++i) pack.v[i] = from_float<E>(values[i]);
  *reinterpret_cast<Pack<E, N>*>(to) = pack;
}

template <typename E, bool FillsWords>
struct WordOf {
  using Type = u32;
};

template <typename E>
struct WordOf<E, false> {
  using Type = E;
};

// N elements, held as the words that they came in. A Pack of narrow elements would be split into a register each as
// soon as it is loaded, which waits for the load and so defeats a prefetch.
template <typename E, int N>
struct Fetched {
  using Word = typename WordOf<E, sizeof(E) * N >= sizeof(u32)>::Type;
  static constexpr int kPerWord = sizeof(Word) / sizeof(E);

  DEVICE E element(int i) const {
    const Word word = words.v[i / kPerWord];
    return __builtin_bit_cast(Pack<E, kPerWord>, word).v[i % kPerWord];
  }

  DEVICE float operator[](int i) const { return to_float(element(i)); }

  // Converts to fp32, four at a time where there are that many. place(i) is the address for element i.
  template <typename Where>
  DEVICE void spread(Where place) const {
    constexpr int kStep = N < 4 ? N : 4;
    UNROLL for (int first = 0; first < N; first += kStep) {
      float values[kStep];
      UNROLL for (int i = 0; i < kStep; ++i) values[i] = (*this)[first + i];
      write<kStep>(place(first), values);
    }
  }

  Pack<Word, N / kPerWord> words;
};

// Gives zeros, and touches no memory, unless `wanted`.
template <int N, typename E>
DEVICE Fetched<E, N> fetch(const E* data, Index offset, bool wanted = true) {
  Fetched<E, N> result{};
  if (wanted) result = *reinterpret_cast<const Fetched<E, N>*>(data + offset);
  return result;
}

// Removes the lowest digit from a number of mixed radix, and returns it. Unsigned division by a constant is cheaper.
DEVICE Index take_digit(Index& number, Index radix) {
  const Index rest = sizeof(Index) == sizeof(u32) ? Index(u32(number) / u32(radix)) : Index(u64(number) / u64(radix));
  const Index digit = number - rest * radix;
  number = rest;
  return digit;
}

DEVICE Index take_digit(Index& number, const Radix<Index>& radix) {
  const Index digit = number % radix;
  number = number / radix;
  return digit;
}
