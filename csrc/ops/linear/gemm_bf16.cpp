// GEMMs of BF16 weights and inputs, for cores with BF16 dot products. They round differently from
// float32 ones, so they serve every row count: a result must not depend on the batch.
#ifdef WHIMBREL_AVX512
#include "ops/linear/strip.h"

#ifdef WHIMBREL_AMX
#include "simd/amx.h"
#endif

namespace whimbrel::WHIMBREL_ISA {

#ifndef WHIMBREL_AMX

namespace {

constexpr int kTileRows = 12;
constexpr int kTilePanels = 2;
constexpr int kBlockLines = kLine / sizeof(uint32_t);  // a block is a line of each input row

template <int Height>
[[gnu::noinline]] void tile(const Strip& shared, Span blocks, int ahead, int row) {
  const Matrix m = shared.matrix;  // copies, which the stores below cannot alias
  const Strip strip = shared;

  for (int index = blocks.begin; index < blocks.end; ++index) {
    const ptrdiff_t distance = strip.distance_ahead(index, ahead);
    const std::byte* x = strip.x.at(row, index * kLine);
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) prefetch(x, (Height + r) * kLine);  // the next tile's

    for (int first = 0; first < strip.panels; first += kTilePanels) {
      const std::byte* codes = strip.weights + first * m.panel_bytes + m.block_at(index);
      Floats sums[kTilePanels][Height];
      WHIMBREL_UNROLL
      for (int p = 0; p < kTilePanels; ++p) {
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) sums[p][r] = load(strip.sums_at(first + p, row + r));
      }
#pragma GCC unroll 2
      for (int line = 0; line < kBlockLines; ++line, codes += kLine) {
        Words weights[kTilePanels];
        WHIMBREL_UNROLL
        for (int p = 0; p < kTilePanels; ++p) {
          if (ahead) prefetch_stream(codes + p * m.panel_bytes, distance);
          weights[p] = load<Words>(codes + p * m.panel_bytes);
        }
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) {
          const Words inputs = splat(load<uint32_t>(x + r * kLine + line * sizeof(uint32_t)));
          WHIMBREL_UNROLL
          for (int p = 0; p < kTilePanels; ++p) {
            sums[p][r] = dot_bfloats(sums[p][r], weights[p], inputs);
          }
        }
      }
      WHIMBREL_UNROLL
      for (int p = 0; p < kTilePanels; ++p) {
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) store(strip.sums_at(first + p, row + r), sums[p][r]);
      }
    }
  }
}

}  // namespace

void multiply_bfloats(const Strip& strip) {
  if (strip.rows <= 2 * kFewRows) {
    return sweep<kTileRows>(strip, [&](Span blocks, int ahead, int row, auto rows) {
      tile<rows>(strip, blocks, row ? 0 : ahead, row);
    });
  }
  const int largest = kChunkBytes / (strip.panels * strip.matrix.block_bytes);
  for_chunks(strip.matrix.blocks, largest, [&](Span blocks) {
    for_fetching_tiles<kTileRows>(strip, blocks,
                                  [&](int row, auto rows) { tile<rows>(strip, blocks, 0, row); });
  });
}

#else

// A block of packed BF16 already has the layout of an AMX tile.
void multiply_bfloats(const Strip& strip) {
  const Matrix& m = strip.matrix;
  Tiles tiles(kLine);
  for (int panel = 0; panel < strip.panels; panel += 2) {
    for (int row = 0; row < strip.rows; row += 2 * kTileHeight) {
      const bool tall = strip.rows - row > kTileHeight;
      tiles.zero<0>(), tiles.zero<1>(), tiles.zero<2>(), tiles.zero<3>();
      for (int index = 0; index < m.blocks; ++index) {
        const std::byte* left = strip.panel(panel) + m.block_at(index);
        const std::byte* right = left + m.panel_bytes;
        for (int line = 0; row == 0 && line < m.block_bytes; line += kLine) {
          prefetch(left, 2 * m.block_bytes + line);
          prefetch(right, 2 * m.block_bytes + line);
        }
        tiles.load<4>(strip.x.at(row, index * kLine));
        tiles.load<6>(left);
        tiles.dot_bfloats<0, 4, 6>();
        tiles.load<7>(right);
        tiles.dot_bfloats<1, 4, 7>();
        if (!tall) continue;
        tiles.load<5>(strip.x.at(row + kTileHeight, index * kLine));
        tiles.dot_bfloats<2, 5, 6>();
        tiles.dot_bfloats<3, 5, 7>();
      }
      tiles.store<0>(strip.sums_at(panel, row));
      tiles.store<1>(strip.sums_at(panel + 1, row));
      if (!tall) continue;
      tiles.store<2>(strip.sums_at(panel, row + kTileHeight));
      tiles.store<3>(strip.sums_at(panel + 1, row + kTileHeight));
    }
  }
}

#endif

}  // namespace whimbrel::WHIMBREL_ISA

#endif
