#include "engine/backends/cpu/products/winograd_transforms.h"

#include "engine/backends/cpu/products/winograd_matrices.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/products/winograd_transforms.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kTag;
constexpr hn::CappedTag<float, 1> kSingle;
constexpr int64_t kLanes = hn::MaxLanes(kTag);
using Vector = hn::Vec<hn::ScalableTag<float>>;

// Skips weights of 0, and starts from a weight of 1 if there is one, which saves a product.
template <int Inputs>
HWY_INLINE Vector dot(const std::array<float, kMostPoints>& weights, const Vector (&in)[Inputs]) {
  int start = 0;
#pragma GCC unroll 6
  for (int i = 0; i < Inputs; ++i) {
    if (weights[i] == 1 || weights[start] == 0) start = i;
  }
  Vector sum = weights[start] == 1 ? in[start] : hn::Mul(hn::Set(kTag, weights[start]), in[start]);
#pragma GCC unroll 6
  for (int i = 0; i < Inputs; ++i) {
    if (i == start || weights[i] == 0) continue;
    sum = weights[i] == 1 ? hn::Add(sum, in[i]) : hn::MulAdd(hn::Set(kTag, weights[i]), in[i], sum);
  }
  return sum;
}

template <Coefficients Matrix>
void apply(Lines from, Lines to, int64_t count, int64_t repeats) {
  for (; repeats > 0; --repeats, from.first += from.step, to.first += to.step) {
    for (int64_t at = 0; at < count; at += kLanes) {
      Vector in[Matrix.inputs];
#pragma GCC unroll 6
      for (int i = 0; i < Matrix.inputs; ++i) in[i] = hn::LoadU(kTag, from.first + i * from.stride + at);
#pragma GCC unroll 6
      for (int i = 0; i < Matrix.outputs; ++i) {
        hn::StoreU(dot(Matrix.at[i], in), kTag, to.first + i * to.stride + at);
      }
    }
  }
}

template <const Matrices& Of, bool Applied>
constexpr Algorithm make_algorithm() {
  constexpr Coefficients kFilter = transposed(Of.filter);
  constexpr Coefficients kResult = transposed(Of.result);
  if constexpr (Applied) {
    return {{Of.data, apply<Of.data>},
            {Of.filter, apply<Of.filter>},
            {Of.result, apply<Of.result>},
            {kFilter, apply<kFilter>},
            {kResult, apply<kResult>}};
  } else {
    return {{Of.data}, {Of.filter}, {Of.result}, {kFilter}, {kResult}};
  }
}

// The direct sums serve only the depth, which needs just their coefficients.
constexpr std::array kAlgorithms{make_algorithm<kOneTap, false>(), make_algorithm<kOneOutput, false>(),
                                 make_algorithm<kTwoOutputs, true>(), make_algorithm<kFourOutputs, true>()};

const Algorithm& algorithm(int outputs, int64_t taps) { return kAlgorithms[taps == 1 ? 0 : 1 + outputs / 2]; }

template <int Count, typename Tag>
HWY_INLINE void combine_at(Tag tag, const Summand (&terms)[Count], int64_t at, float* to) {
  auto sum = hn::Mul(hn::Set(tag, terms[0].weight), hn::LoadU(tag, terms[0].pixels + at));
#pragma GCC unroll 4
  for (int i = 1; i < Count; ++i) {
    sum = hn::MulAdd(hn::Set(tag, terms[i].weight), hn::LoadU(tag, terms[i].pixels + at), sum);
  }
  hn::StoreU(sum, tag, to + at);
}

template <int Count>
void combine_terms(const Summand* given, int64_t pixels, int64_t channels, float* to, int64_t to_stride) {
  Summand terms[Count];
  bool is_one_run = to_stride == channels;
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i) {
    terms[i] = given[i];
    is_one_run &= terms[i].stride == channels;
  }
  const int64_t run = is_one_run ? pixels * channels : channels;
  for (int64_t left = is_one_run ? 1 : pixels; left > 0; --left, to += to_stride) {
    int64_t at = 0;
    for (; at + kLanes <= run; at += kLanes) combine_at(kTag, terms, at, to);
#pragma GCC unroll 1
    for (; at < run; ++at) combine_at(kSingle, terms, at, to);
#pragma GCC unroll 4
    for (Summand& term : terms) term.pixels += term.stride;
  }
}

void combine(std::span<const Summand> terms, int64_t pixels, int64_t channels, float* to, int64_t to_stride) {
  static constexpr std::array kByCount{combine_terms<1>, combine_terms<2>, combine_terms<3>, combine_terms<4>};
  kByCount[terms.size() - 1](terms.data(), pixels, channels, to, to_stride);
}

}  // namespace

WinogradOps target_winograd_ops() { return {algorithm, combine}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_winograd_ops);

WinogradOps winograd_ops() { return HWY_DYNAMIC_DISPATCH(target_winograd_ops)(); }

}  // namespace traind::cpu
#endif
