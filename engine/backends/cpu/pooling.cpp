#include "engine/ops/pooling.h"

#include <hwy/cache_control.h>

#include <limits>

#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/pooling_row.h"
#include "engine/backends/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/pooling.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include "engine/backends/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

// Each pass gathers what one pixel is linked to in registers, for a pack of its channels, and writes that once.

template <typename P>
HWY_INLINE void write(const P& values, const PoolRow& row, int64_t to) {
  row.bypasses_caches ? values.stream(row.to + to) : values.store(row.to + to);
}

template <typename P>
class Average {
 public:
  HWY_INLINE explicit Average(int64_t /*first_tap*/) {}
  HWY_INLINE void add(const PoolRow& row, int64_t from, int64_t /*tap*/) { sum_ = sum_ + P::load(row.from + from); }
  HWY_INLINE void store(const PoolRow& row, int64_t to) const { write(sum_ * row.share, row, to); }

 private:
  P sum_ = 0;
};

template <typename P>
class Maximum {
 public:
  HWY_INLINE explicit Maximum(int64_t first_tap) : taps_(static_cast<float>(first_tap)) {}

  HWY_INLINE void add(const PoolRow& row, int64_t from, int64_t tap) {
    const P x = P::load(row.from + from);
    const auto number = hn::Set(P::kTag, static_cast<float>(tap));
    for (int i = 0; i < P::kCount; ++i) {
      const auto wins = hn::Or(hn::Gt(x[i], best_[i]), hn::IsNaN(x[i]));
      best_.parts[i] = hn::IfThenElse(wins, x[i], best_[i]);
      taps_.parts[i] = hn::IfThenElse(wins, number, taps_[i]);
    }
  }

  HWY_INLINE void store(const PoolRow& row, int64_t to) const {
    write(best_, row, to);
    for (int i = 0; i < P::kCount; ++i) {
      hn::StoreU(hn::DemoteTo(P::kBytes, hn::ConvertTo(P::kIntegers, taps_[i])), P::kBytes,
                 row.taps + to + i * P::kStep);
    }
  }

 private:
  P best_ = -std::numeric_limits<float>::infinity();
  P taps_;
};

template <typename P>
class MaximumGradient {
 public:
  HWY_INLINE explicit MaximumGradient(int64_t /*first_tap*/) {}

  HWY_INLINE void add(const PoolRow& row, int64_t from, int64_t tap) {
    const auto number = hn::Set(P::kIntegers, static_cast<int32_t>(tap));
    const P dy = P::load(row.from + from);
    sum_ = sum_ + P::of([&](int i) HWY_ATTR {
             const auto winners = hn::PromoteTo(P::kIntegers, hn::LoadU(P::kBytes, row.taps + from + i * P::kStep));
             return hn::IfThenElseZero(hn::RebindMask(P::kTag, hn::Eq(winners, number)), dy[i]);
           });
  }

  HWY_INLINE void store(const PoolRow& row, int64_t to) const { write(sum_, row, to); }

 private:
  P sum_ = 0;
};

// Does as many packs of a pixel's channels as fit, and returns where they end.
template <template <typename> class Pass, typename P>
HWY_INLINE int64_t pool_packs(const PoolRow& row, int64_t x, int64_t channel) {
  const PoolLinks& columns = row.columns[x];
  for (; channel + P::kCount * P::kStep <= row.channels; channel += P::kCount * P::kStep) {
    Pass<P> pass(row.first_tap + (columns.empty() ? 0 : columns.front().tap));
    for (const PoolLink& plane : row.planes) {
      for (const PoolLink& line : row.lines) {
        for (const PoolLink& column : columns) {
          pass.add(row, row.origin + plane.offset + line.offset + column.offset + channel,
                   plane.tap + line.tap + column.tap);
        }
      }
    }
    pass.store(row, row.start + x * row.channels + channel);
  }
  return channel;
}

template <template <typename> class Pass>
void pool_row(PoolRow row) {
  for (int64_t x = 0; x < std::ssize(row.columns); ++x) {
    row.next_read.advance();
    row.next_written.advance();
    int64_t channel = pool_packs<Pass, Pack<Wide, kPackVectors>>(row, x, 0);
    channel = pool_packs<Pass, Pack<Wide, 1>>(row, x, channel);
    pool_packs<Pass, Pack<Single, 1>>(row, x, channel);
  }
  if (row.bypasses_caches) hwy::FlushStream();
}

}  // namespace

PoolFunction pool_function(const OpDef* op) {
  if (op == &kMaxPool) return pool_row<Maximum>;
  return op == &kMaxPoolGradient ? pool_row<MaximumGradient> : pool_row<Average>;
}

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {
namespace {

HWY_EXPORT(pool_function);

class PoolKernel final : public CpuKernel {
 public:
  explicit PoolKernel(const Launch& launch)
      : op_(launch.op),
        window_(launch.get<Window>()),
        read_(launch.inputs[0].layout.shape),
        written_(launch.outputs[0].layout.shape),
        function_(HWY_DYNAMIC_DISPATCH(pool_function)(launch.op)) {}

  void prepare() override {
    const bool backwards = op_ == &kMaxPoolGradient || op_ == &kAveragePoolGradient;
    int64_t stride = read_.back();
    int64_t taps = 1;
    for (int index = 2; index >= 0; --index) {
      const WindowAxis& axis = window_.axes[index];
      links_[index].resize(backwards ? axis.input : axis.output);
      for (int64_t output = 0; output < axis.output; ++output) {
        for (int64_t tap = 0; tap < axis.kernel; ++tap) {
          const int64_t input = axis.source(output, tap);
          if (input < 0) continue;
          links_[index][backwards ? input : output].push_back({(backwards ? output : input) * stride, tap * taps});
        }
      }
      stride *= backwards ? axis.output : axis.input;
      taps *= axis.kernel;
    }
  }

  void run(const Addresses& addresses) override {
    constexpr int64_t kParallelElements = 32768;
    for_each_task(
        written_[0] * std::ssize(links_[0]) * std::ssize(links_[1]),
        [&](int64_t row, int /*thread*/) { function_(describe_row(addresses, row)); },
        read_.count() + written_.count() >= kParallelElements);
  }

 private:
  PoolRow describe_row(const Addresses& addresses, int64_t row) const {
    const int64_t height = std::ssize(links_[1]);
    const int64_t width = std::ssize(links_[2]);
    const int64_t channels = written_.back();
    const int64_t rows = std::ssize(links_[0]) * height;
    PoolRow result{
        .from = addresses.input(0),
        .to = addresses.output(0),
        .channels = channels,
        .origin = row / rows * (read_.count() / read_[0]),
        .start = row * width * channels,
        .planes = links_[0][row % rows / height],
        .lines = links_[1][row % height],
        .columns = links_[2],
        .share = 1 / static_cast<float>(window_.taps()),
    };
    if (op_ == &kMaxPool) result.taps = addresses.output<uint8_t>(1);
    if (op_ == &kMaxPoolGradient) result.taps = reinterpret_cast<uint8_t*>(addresses.inputs[1]);
    result.bypasses_caches = written_.count() >= kBypassFloats && channels % kLineFloats == 0;
    if (!result.bypasses_caches) result.next_written = {result.to + result.start + width * channels, channels};
    if (result.planes.empty() || result.lines.empty()) return result;

    result.first_tap = result.planes.front().tap + result.lines.front().tap;
    if (window_.rank == 2 && read_.count() > written_.count()) {
      const int64_t line = read_[2] * channels;
      result.next_read = {result.from + result.origin + result.lines.back().offset + line,
                          window_.axes[1].stride * line / width};
    }
    return result;
  }

  const OpDef* op_;
  Window window_;
  Shape read_;
  Shape written_;
  PoolFunction function_;
  std::array<std::vector<PoolLinks>, 3> links_;  // By axis and written position.
};

}  // namespace

KernelPtr make_pool(const Launch& launch) { return std::make_unique<PoolKernel>(launch); }

}  // namespace traind::cpu
#endif
