// A task adds a share of the pixels to a block of the result, a chunk at a time. It packs both factors of a
// chunk, and fetches the next chunk while it multiplies them. The result's columns are [tap][in].

#include "engine/backends/cpu/products/direct.h"
#include "engine/backends/cpu/products/sharing.h"

namespace traind::cpu {
namespace {

constexpr int64_t kChunkRows = 96;    // Twice this with AVX-512, whose processors have twice the L2.
constexpr int64_t kFewestOuts = 256;  // A block with fewer outputs spends too much of its time packing.
constexpr int64_t kMostOuts = 512;
constexpr int64_t kMostColumns = 384;
constexpr int64_t kFewestRows = 4 * kChunkRows;  // The fewest rows in a share.
constexpr int64_t kCopiedFloats = 1 << 18;       // For each thread, the limit on the shares' copies of the result.

class WeightKernel final : public CpuKernel {
 public:
  explicit WeightKernel(const WeightProduct& product)
      : product_(product),
        outs_(Blocks::up_to(kMostOuts, product.outs, kTileRows)),
        columns_(Blocks::up_to(kMostColumns, product.window.taps() * product.ins, gemm_.panel_width)) {
    const int64_t weights = outs_.extent * columns_.extent;
    const int64_t rows = product.batch * product.window.output_pixels();
    const int64_t tasks = tasks_for_product(product.batch * count_links(product.window) * product.ins * product.outs);
    const int64_t most_shares = std::min(rows / kFewestRows, 1 + thread_count() * kCopiedFloats / weights);
    shares_ = std::max<int64_t>(std::min(tasks / (outs_.count * columns_.count), most_shares), 1);
    outs_.count = std::max(outs_.count, std::min(tasks / (shares_ * columns_.count), outs_.extent / kFewestOuts));
    if (tasks > 1) cut_for_threads(outs_, columns_, shares_);
    dy_floats_ = ceil_div(outs_.largest(), kTileRows) * band_floats_;
    workspace_ = {tasks > 1 ? thread_count() : 1, dy_floats_ + gemm_.panel_floats(panel_rows_, columns_.largest()),
                  shares_, weights};
  }

  int64_t workspace_bytes() const override { return workspace_.bytes(); }

  void prepare() override {
    regions_ = Region::all(product_.window, Side::kOutput, product_.batch);
    for (int64_t out = 0; out < outs_.largest(); ++out)
      dy_offsets_.push_back(out / kTileRows * band_floats_ + out % kTileRows);
    for (const Region& region : regions_) {
      std::vector<Run>& runs = runs_.emplace_back();
      for (const auto& [tap, distance] : region.links()) {
        const Run next{{tap * product_.ins, (tap + 1) * product_.ins}, (distance - tap) * product_.ins};
        if (!runs.empty() && runs.back().columns.end == next.columns.begin && runs.back().shift == next.shift) {
          runs.back().columns.end = next.columns.end;
        } else {
          runs.push_back(next);
        }
      }
    }
  }

  void run(const Addresses& addresses) override {
    const int64_t blocks = outs_.count * columns_.count;
    workspace_.for_each_task(addresses, shares_ * blocks, [&](int64_t task, int /*thread*/, float* scratch) {
      const int64_t share = task / blocks;
      const Range outs = outs_[task % blocks / columns_.count];
      Block block{
          .outs = outs,
          .columns = columns_[task % columns_.count],
          .dy = {addresses.input(product_.dy_input) + outs.begin, product_.dy_sample_stride, product_.outs},
          .x = {addresses.input(1 - product_.dy_input), product_.x_sample_stride, product_.ins},
          .result = workspace_.result(addresses, share) + outs.begin * columns_.extent,
          .scratch = scratch,
      };
      sum(block, share);
    });
    workspace_.sum_results(addresses);
  }

 private:
  // Columns whose values are side by side in x, at the column plus `shift` from a pixel's first link.
  struct Run {
    Range columns;
    int64_t shift;
  };

  struct Block {
    Range outs;
    Range columns;
    Pixels dy;
    Pixels x;
    float* result;  // Where the block's first row starts.
    float* scratch;
    bool is_started = false;
  };

  struct Chunk {
    Matrix dy;
    Rows x;
    std::array<int64_t, 2 * kChunkRows> dy_offsets;
    std::array<int64_t, 2 * kChunkRows> x_offsets;

    void locate(const Region& region, Range rows, const Block& block) {
      dy = {region.own(rows, block.dy, dy_offsets.data()), length(rows), length(block.outs)};
      x = region.linked(rows, block.x, x_offsets.data());
    }
  };

  static Range overlap(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

  Matrix source(const Chunk& chunk, const Run& run, Range columns) const {
    const int64_t stride = product_.x_channel_stride;
    return {chunk.x.shifted((columns.begin + run.shift) * stride), chunk.dy.rows, length(columns), stride};
  }

  void clear(Block& block) const {
    for (int64_t out = 0; out < length(block.outs); ++out) {
      std::fill_n(block.result + out * columns_.extent + block.columns.begin, length(block.columns), 0.0F);
    }
    block.is_started = true;
  }

  void sum(Block& block, int64_t share) const {
    if (!product_.window.is_pointwise()) clear(block);
    std::array<Chunk, 2> chunks;
    for (size_t index = 0; index < regions_.size(); ++index) {
      const Region& region = regions_[index];
      const auto is_live = [&](const Run& run) { return length(overlap(run.columns, block.columns)) > 0; };
      const auto first = std::ranges::find_if(runs_[index], is_live);
      const std::span runs(first, std::find_if_not(first, runs_[index].end(), is_live));
      const Range rows = part_of(region.rows(), shares_, share);
      if (runs.empty() || length(rows) == 0) continue;

      const int64_t step = even_block(length(rows), scale_ * kChunkRows);
      chunks[0].locate(region, {rows.begin, rows.begin + step}, block);
      for (int64_t next = rows.begin + step, turn = 0;; next += step, turn ^= 1) {
        const bool is_last = next >= rows.end;
        if (!is_last) chunks[turn ^ 1].locate(region, {next, std::min(next + step, rows.end)}, block);
        add(block, runs, chunks[turn], is_last ? nullptr : &chunks[turn ^ 1]);
        if (is_last) break;
      }
    }
    if (!block.is_started) clear(block);
  }

  // Narrow rows are not worth packing.
  static bool can_read_in_place(const Rows& rows) { return !rows.offsets && rows.stride <= 32; }

  Panels x_panels(const Chunk& chunk, std::span<const Run> runs, Range stretch, float* scratch) const {
    int64_t covered = 0;
    for (const Run& run : runs) covered += length(overlap(run.columns, stretch));
    const bool is_full = covered == length(stretch);
    if (is_full && runs.size() == 1 && covered % gemm_.lanes == 0 && product_.x_channel_stride == 1 &&
        can_read_in_place(chunk.x)) {
      return gemm_.in_place(const_cast<float*>(source(chunk, runs[0], stretch).at.origin), chunk.x.stride);
    }
    const Panels panels = gemm_.panels(scratch, panel_rows_, length(stretch));
    for (int64_t column = 0; !is_full && column < length(stretch); column += panels.width) {
      std::fill_n(panels.from(0, column).data, chunk.dy.rows * panels.row_stride, 0.0F);
    }
    for (const Run& run : runs) {
      const Range columns = overlap(run.columns, stretch);
      gemm_.pack(source(chunk, run, columns), panels, columns.begin - stretch.begin);
    }
    return panels;
  }

  void add(Block& block, std::span<const Run> runs, const Chunk& chunk, const Chunk* next) const {
    constexpr size_t kMostFetched = 4;
    std::array<Matrix, kMostFetched> upcoming;
    size_t fetched = 0;
    if (next) {
      upcoming[fetched++] = next->dy;
      for (const Run& run : runs.first(std::min(runs.size(), kMostFetched - 1))) {
        upcoming[fetched++] = source(*next, run, overlap(run.columns, block.columns));
      }
    }
    const bool dy_in_place = can_read_in_place(chunk.dy.at);
    if (!dy_in_place) gemm_.pack_bands(chunk.dy, block.scratch, band_floats_);

    // Panels that only padding falls in are left out, and the rest are multiplied in stretches.
    const int64_t width = gemm_.panel_width;
    const auto panels_of = [&](const Run& run) {
      return overlap({run.columns.begin / width * width, round_up(run.columns.end, width)}, block.columns);
    };
    const Segment whole{0, 0, chunk.dy.rows};
    while (!runs.empty()) {
      Range stretch = panels_of(runs[0]);
      size_t count = 0;
      for (; count < runs.size() && panels_of(runs[count]).begin <= stretch.end; ++count) {
        stretch.end = panels_of(runs[count]).end;
      }
      gemm_.multiply({
          .rows = length(block.outs),
          .columns = length(stretch),
          .segments = {&whole, 1},
          .a = dy_in_place ? Rows{chunk.dy.at.origin, 1} : Rows{block.scratch, 0, dy_offsets_.data()},
          .a_depth_stride = dy_in_place ? chunk.dy.at.stride : kTileRows,
          .b = x_panels(chunk, runs.first(count), stretch, block.scratch + dy_floats_),
          .c = {block.result + stretch.begin, columns_.extent},
          .accumulate = block.is_started,
          .upcoming = {upcoming.data(), fetched},
      });
      runs = runs.subspan(count);
    }
    block.is_started = true;
  }

  Gemm gemm_ = gemm();
  int64_t scale_ = gemm_.lanes < kLineFloats ? 1 : 2;
  int64_t panel_rows_ = scale_ * kChunkRows + 1;  // So that panels start in different sets of the cache.
  int64_t band_floats_ = spread((scale_ * kChunkRows + 8) * kTileRows);
  WeightProduct product_;
  Blocks outs_;
  Blocks columns_;
  int64_t shares_;
  int64_t dy_floats_;
  Workspace workspace_;
  std::vector<Region> regions_;
  std::vector<std::vector<Run>> runs_;  // By region.
  std::vector<int64_t> dy_offsets_;     // Where each column of dy starts, once packed.
};

}  // namespace

KernelPtr make_weight_product(const WeightProduct& product) { return std::make_unique<WeightKernel>(product); }

}  // namespace traind::cpu
