// Integer GEMMs on AVX-512 that read the packed codes of one panel at a time.
#ifdef WHIMBREL_AVX512
#include "ops/linear/integer_sum.h"
#include "ops/linear/strip.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

// A tile of one panel, which is one vector. Its float sums stay in registers from block to block.
template <Codes C, int Height>
[[gnu::noinline]] void panel_tile(const Strip& strip, int panel, Span blocks, int row) {
  constexpr int kSteps = unit_steps(C);
  const Matrix m = strip.matrix;
  const ptrdiff_t distance = strip.one_stream ? kLoneStreamAhead : kStreamAhead;
  float* out = strip.sums_at(panel, row);
  Floats results[Height];
  WHIMBREL_UNROLL
  for (int r = 0; r < Height; ++r) results[r] = load(out + r * kPanel);

  size_t input = blocks.begin * m.block;
  const std::byte* x = strip.x.at(row, input);
  const ptrdiff_t capacity = strip.x.capacity;
  const BlockStats* stats = strip.x.stats_at(row, blocks.begin);
  Block block(m, strip.panel(panel), blocks.begin);
  for (int index = blocks.begin; index < blocks.end; block.advance(index++), stats += capacity) {
    prefetch_stream(block.data, distance);
    if (m.outer_bytes) prefetch_stream(block.data, distance - kLine);
    IntegerSum<C> sums[Height];
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) sums[r].start(block.zeros(0), stats[r]);

    const std::byte* unit = block.codes();
    do {
      WHIMBREL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step * kLine < unit_bytes(C)) prefetch_stream(unit, distance + step * kLine);
        const Words codes = read_codes<C>(m, unit, 0, step);
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) {
          sums[r].add(codes, splat(load<uint32_t>(x + r * kLine + step * 4)), step);
        }
      }
      unit += unit_bytes(C);
      input += kSteps * 4;
      x += kSteps * 4 + (input % kLine ? 0 : (capacity - 1) * kLine);
    } while (input & (m.block - 1));

    if (C == Codes::kInt4 && m.has_integer_sums()) {
      const IntegerFactors factors = block.integer_factors(0);
      WHIMBREL_UNROLL
      for (int r = 0; r < Height; ++r) {
        results[r] = add_exactly(results[r], sums[r].total(), factors, stats[r]);
      }
      continue;
    }
    const Floats scales = block.scales(0);
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) {
      results[r] = add_scaled(results[r], sums[r].total(), scales, stats[r]);
    }
    if (!m.has_offsets) continue;
    const Floats offsets = block.offsets(0);
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) results[r] = add_offset(results[r], offsets, stats[r]);
  }
  WHIMBREL_UNROLL
  for (int r = 0; r < Height; ++r) store(out + r * kPanel, results[r]);
}

}  // namespace

void multiply_panels(const Strip& strip) {
  const Matrix& m = strip.matrix;
  const bool is_one_pass = strip.one_stream && strip.rows <= kPanelRows;
  with_integer_codes(m.codes, [&](auto codes) {
    for_chunks(m.blocks, is_one_pass ? m.blocks : kSuperGroup / m.block, [&](Span blocks) {
      for (int panel = 0; panel < strip.panels; ++panel) {
        for_row_tiles<kPanelRows>(strip.rows, [&](int row, auto rows) {
          panel_tile<decltype(codes)::value, rows>(strip, panel, blocks, row);
        });
      }
    });
  });
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
