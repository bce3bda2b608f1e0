// The GEMM for many rows and `Scales::kIntegers`, on VNNI and AMX. A chunk of weights is expanded
// to bytes with its scales and offsets applied. What is left is a plain int8 product.
#ifdef WHIMBREL_VNNI
#include "ops/linear/strip.h"

#ifdef WHIMBREL_AMX
#include "simd/amx.h"
#endif

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kSteps = kLine / 4;  // in a block

// AMX takes signed weights, as `[panel][step]`, and VNNI unsigned ones, as `[step][panel]`. A
// *group* of panels is expanded at a time. AMX's is narrow, so that its chunks can be long: it
// loads and stores its sums for each.
#ifdef WHIMBREL_AMX
constexpr int kBias = 0, kGroupPanels = 2, kChunkBlocks = 16;
constexpr int kFewRowsChunkBlocks = 4;  // which spreads the prefetches evenly
constexpr int line_of(int panel, int step) { return panel * kSteps + step; }
#else
constexpr int kBias = 128, kGroupPanels = kStripPanels, kChunkBlocks = 8;
constexpr int kFewRowsChunkBlocks = kChunkBlocks;
constexpr int line_of(int panel, int step) { return step * kGroupPanels + panel; }
#endif
constexpr int kBlockBytes = kSteps * kGroupPanels * kLine;
static_assert(kChunkBlocks * kBlockBytes <= kExpandedBytes);

void expand(const Strip& strip, Span blocks, Span group, Fetcher& fetcher) {
  constexpr Codes kCodes = Codes::kInt4;
  const Matrix m = strip.matrix;
  const int vectors = group.size() * kPanelVectors;
  std::byte* out = strip.expanded;
  for (int index = blocks.begin; index < blocks.end; ++index, out += kBlockBytes) {
    fetcher.fetch_weights();
    for (int vector = 0; vector < vectors; ++vector) {
      const int panel = vector / kPanelVectors, lane = Strip::lane_of(vector);
      const Block block(m, strip.panel(group.begin + panel), index);
      const auto [scales, offsets] = block.integer_factors(lane);
      // A code times its scale fits a byte, so two are multiplied as one short.
      const auto factors = Pairs(scales | scales << 16);
      const auto least = UnsignedBytes(((offsets - (scales << 3) + kBias) & 255) * 0x01010101);
      WHIMBREL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const std::byte* unit = block.codes() + step / unit_steps(kCodes) * unit_bytes(kCodes);
        const auto codes = Pairs(read_codes<kCodes>(m, unit, lane, step % unit_steps(kCodes)));
        store(out + line_of(panel, step) * kLine + lane * 4,
              UnsignedBytes(codes * factors) + least);
      }
    }
  }
}

#ifndef WHIMBREL_AMX

constexpr int kTileVectors = kRegisters == 32 ? 4 : 2, kTileRows = 6;

template <int Height>
[[gnu::noinline, gnu::flatten]] void tile(const Strip& strip, Span blocks, int row, int first,
                                          Fetcher& fetcher) {
  const auto for_cells = [](auto body) __attribute__((always_inline)) {
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) {
      WHIMBREL_UNROLL
      for (int v = 0; v < kTileVectors; ++v) body(r, v);
    }
  };
  const Prepared x = strip.x;
  float* places[kTileVectors];
  WHIMBREL_UNROLL
  for (int v = 0; v < kTileVectors; ++v) places[v] = strip.sums_at(first + v, row);
  Ints totals[Height][kTileVectors];
  if (blocks.begin == 0) {
    for_cells([&](int r, int v) { totals[r][v] = Ints(splat(x.stats_at(row + r, 0)->starts[0])); });
  } else {
    for_cells([&](int r, int v) { totals[r][v] = load<Ints>(places[v] + r * kPanel); });
  }

  const std::byte* codes = strip.expanded + first * sizeof(Words);
  for (int index = blocks.begin; index < blocks.end; ++index) {
    const std::byte* inputs = x.at(row, size_t{1} * index * kLine);
    fetcher.fetch_weights();
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) prefetch(inputs, (Height + r) * kLine);  // the next tile's
    WHIMBREL_UNROLL
    for (int input = 0; input < kLine; input += 4, codes += kStripPanels * kLine) {
      for_cells([&](int r, int v) {
        totals[r][v] = dot_bytes(totals[r][v], load<Words>(codes + v * sizeof(Words)),
                                 splat(load<uint32_t>(inputs + r * kLine + input)));
      });
    }
  }
  for_cells([&](int r, int v) { store(places[v] + r * kPanel, totals[r][v]); });
}

struct Multiplier {
  const Strip& strip;

  void run(Span blocks, Span group, Fetcher& fetcher) const {
    for_row_tiles<kTileRows>(strip.rows, [&](int row, auto rows) {
      fetcher.fetch_outputs(row, rows);
      for (int first = 0; first < group.size() * kPanelVectors; first += kTileVectors) {
        tile<rows>(strip, blocks, row, first, fetcher);
      }
    });
  }
};

#else

constexpr int kTileVectors = 2, kTileRows = 2 * kTileHeight;  // a vector is a panel

struct Multiplier {
  const Strip& strip;
  Tiles tiles{kLine};

  void run(Span blocks, Span group, Fetcher& fetcher) {
    for (int row = 0; row < strip.rows; row += kTileRows) {
      if (group.begin == 0) fetcher.fetch_outputs(row, min(kTileRows, strip.rows - row));
      with_one_of<true, false>(strip.rows - row > kTileHeight, [&](auto is_tall) {
        tile<is_tall>(blocks, row, group.begin, fetcher);
      });
    }
  }

  template <bool Tall>
  WHIMBREL_INLINE void tile(Span blocks, int row, int panel, Fetcher& fetcher) {
    constexpr int kBelow = kTileHeight * kPanel;
    float *left = strip.sums_at(panel, row), *right = strip.sums_at(panel + 1, row);
    tiles.load<0>(left), tiles.load<1>(right);
    if (Tall) tiles.load<2>(left + kBelow), tiles.load<3>(right + kBelow);
    const std::byte* weights = strip.expanded;
    const std::byte* inputs = strip.x.at(row, size_t{1} * blocks.begin * kLine);
    const ptrdiff_t slab = ptrdiff_t{strip.x.capacity} * kLine;
    for (int left_over = blocks.size(); left_over; --left_over) {
      tiles.load<4, Tall>(inputs), tiles.load<6>(weights), tiles.dot_bytes<0, 4, 6>();
      tiles.load<7>(weights + line_of(1, 0) * kLine), tiles.dot_bytes<1, 4, 7>();
      if (Tall) {
        tiles.load<5, Tall>(inputs + kTileHeight * kLine);
        tiles.dot_bytes<2, 5, 6>(), tiles.dot_bytes<3, 5, 7>();
      }
      fetcher.fetch_weights();
      inputs += slab, weights += kBlockBytes;
    }
    tiles.store<0>(left), tiles.store<1>(right);
    if (Tall) tiles.store<2>(left + kBelow), tiles.store<3>(right + kBelow);
  }
};

#endif

}  // namespace

void multiply_bytes(const Strip& strip) {
  Multiplier multiplier{strip};
  const int tiles =
      divide_up(strip.rows, kTileRows) * divide_up(strip.panels * kPanelVectors, kTileVectors);
  const int groups = divide_up(strip.panels, kGroupPanels);
  const int longest = strip.rows <= kFewRows ? kFewRowsChunkBlocks : kChunkBlocks;
  for_chunks(strip.matrix.blocks, longest, [&](Span blocks) {
    Fetcher fetcher(strip, blocks, (groups + tiles) * blocks.size());  // a share with every block
    for (int first = 0; first < strip.panels; first += kGroupPanels) {
      const Span group{first, min(first + kGroupPanels, strip.panels)};
      expand(strip, blocks, group, fetcher);
      multiplier.run(blocks, group, fetcher);
    }
  });
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
