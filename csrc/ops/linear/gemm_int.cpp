// Integer GEMMs that read the packed codes directly.
#ifdef WHIMBREL_ISA
#include "ops/linear/integer_sum.h"
#include "ops/linear/strip.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kTileRows = kLanes == 16 ? 12 : kRegisters == 32 ? 8 : 4;

template <Codes C, int Height>
[[gnu::noinline]] void tile(const Strip& shared, Span blocks, int ahead, int row) {
  constexpr int kSteps = unit_steps(C);
  constexpr int kWidth = Height == 1 && kLanes < 16 ? 4 : 2;  // in vectors
  const Matrix m = shared.matrix;  // copies, which the stores below cannot alias
  const Strip strip = shared;

  for (int index = blocks.begin; index < blocks.end; ++index) {
    const BlockStats* stats = strip.x.stats_at(row, index);
    const ptrdiff_t distance = strip.distance_ahead(index, ahead);
    for (int first = 0; first < strip.panels * kPanelVectors; first += kWidth) {
      const auto block = [&](int v) {
        return Block(m, strip.weights + (first + v) / kPanelVectors * m.panel_bytes, index);
      };
      const auto lane = [&](int v) { return Strip::lane_of(first + v); };

      IntegerSum<C> sums[kWidth][Height];
      const std::byte* units[kWidth];
      WHIMBREL_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        units[v] = block(v).codes() + lane(v) * 4;
        prefetch_stream(block(v).data, distance);
        if (m.outer_bytes) prefetch_stream(block(v).data, distance - kLine);
        const Ints zeros = block(v).zeros(lane(v));
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) sums[v][r].start(zeros, stats[r]);
      }

      size_t input = index * m.block;
      do {
        const std::byte* x = strip.x.at(row, input);
        WHIMBREL_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          Words codes[kWidth];
          WHIMBREL_UNROLL
          for (int v = 0; v < kWidth; ++v) {
            if (v % kPanelVectors == 0 && step * kLine < unit_bytes(C)) {
              prefetch_stream(units[v], distance + step * kLine);
            }
            codes[v] =
                IntegerSum<C>::operand(read_codes<C>(m, units[v] - lane(v) * 4, lane(v), step));
          }
          WHIMBREL_UNROLL
          for (int r = 0; r < Height; ++r) {
            const Words inputs = splat(load<uint32_t>(x + r * kLine + step * 4));
            WHIMBREL_UNROLL
            for (int v = 0; v < kWidth; ++v) sums[v][r].add(codes[v], inputs, step);
          }
        }
        WHIMBREL_UNROLL
        for (int v = 0; v < kWidth; ++v) units[v] += unit_bytes(C);
        input += kSteps * 4;
      } while (input & (m.block - 1));

      WHIMBREL_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        const Floats scales = block(v).scales(lane(v));
        float* out = strip.sums_at(first + v, row);
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) {
          float* at = out + r * kPanel;
          store(at, add_scaled(load(at), sums[v][r].total(), scales, stats[r]));
        }
        if (m.has_offsets) add_offsets(out, block(v).offsets(lane(v)), stats, Height);
      }
    }
  }
}

template <Codes C>
void multiply_in_tiles(const Strip& strip) {
  sweep<kTileRows>(strip, [&](Span blocks, int ahead, int row, auto rows) {
    tile<C, rows>(strip, blocks, ahead, row);
  });
}

#ifdef WHIMBREL_AVX512

constexpr int kPanelRows = 4;  // with more, a tile of one vector spends too long loading inputs

// A tile of one panel, which is one vector. Its float sums stay in registers from block to block.
template <Codes C, int Height>
[[gnu::noinline]] void panel_tile(const Strip& strip, int panel, Span blocks, int row) {
  constexpr int kSteps = unit_steps(C);
  const Matrix m = strip.matrix;
  const std::byte* weights = strip.panel(panel);
  const int distance = strip.one_stream ? kLoneStreamAhead : kStreamAhead;
  float* out = strip.sums_at(panel, row);
  Floats results[Height];
  WHIMBREL_UNROLL
  for (int r = 0; r < Height; ++r) results[r] = load(out + r * kPanel);

  size_t input = blocks.begin * m.block;
  for (int index = blocks.begin; index < blocks.end; ++index) {
    const Block block(m, weights, index);
    const BlockStats* stats = strip.x.stats_at(row, index);
    prefetch_stream(block.data, distance);
    if (m.outer_bytes) prefetch_stream(block.data, distance - kLine);
    IntegerSum<C> sums[Height];
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) sums[r].start(block.zeros(0), stats[r]);

    const std::byte* unit = block.codes();
    do {
      const std::byte* x = strip.x.at(row, input);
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
    } while (input & (m.block - 1));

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

template <Codes C>
void multiply_by_panel(const Strip& strip) {
  const Matrix& m = strip.matrix;
  const bool is_one_pass = strip.one_stream && strip.rows <= kPanelRows;
  for_chunks(m.blocks, is_one_pass ? m.blocks : kSuperGroup / m.block, [&](Span blocks) {
    for (int panel = 0; panel < strip.panels; ++panel) {
      for_row_tiles<kPanelRows>(
          strip.rows, [&](int row, auto rows) { panel_tile<C, rows>(strip, panel, blocks, row); });
    }
  });
}

#endif

}  // namespace

void multiply_integers(const Strip& strip) {
  with_integer_codes(strip.matrix.codes, [&](auto codes) {
    constexpr Codes C = decltype(codes)::value;
#ifdef WHIMBREL_AVX512
    // Twelve heights of tile are slow to compile, so the rarer codes do without.
    if constexpr (C == Codes::kInt4 || C == Codes::kInt6 || C == Codes::kInt8 || C == Codes::kFp4) {
      if (!strip.one_stream || strip.rows > kPanelRows) return multiply_in_tiles<C>(strip);
    }
    multiply_by_panel<C>(strip);
#else
    multiply_in_tiles<C>(strip);
#endif
  });
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
