// A divisor that is known only at run time, with what turns a division by it into a multiplication and a shift.
// Dividends are not negative and, if Index has 32 bits, are below 2^31.
template <typename Index>
struct Radix {
  alignas(8) Index value;
  alignas(8) u32 multiplier;
  u32 shift;
};

template <typename Index>
DEVICE Index operator/(Index number, const Radix<Index>& radix) {
  if constexpr (sizeof(Index) == sizeof(u32)) {
    return Index(u64(u32(number)) * radix.multiplier >> radix.shift);
  } else {
    return Index(u64(number) / u64(radix.value));
  }
}

template <typename Index>
DEVICE Index operator%(Index number, const Radix<Index>& radix) {
  return number - number / radix * radix.value;
}
