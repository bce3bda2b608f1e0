// Integer GEMMs for many rows on VNNI and AMX. A chunk of weights is expanded to a byte each,
// with its zero points subtracted, so that the inner loop is dot products and nothing else.
#ifdef WHIMBREL_VNNI
#include "ops/linear/integer_sum.h"
#include "ops/linear/strip.h"

#ifdef WHIMBREL_AMX
#include "simd/amx.h"
#endif

namespace whimbrel::WHIMBREL_ISA {
namespace {

// Expanded codes are `code - zero + kBias`: AMX takes signed weights, and VNNI unsigned ones.
#ifdef WHIMBREL_AMX
constexpr int kBias = 0;
#else
constexpr int kBias = 128;
#endif

// A block of a whole strip. It is followed by its codes, `[step][panel][16 channels][4 inputs]` for
// VNNI and `[panel][step]...` for AMX.
struct Expanded {
  float scales[kStripPanels * kPanel], offsets[kStripPanels * kPanel];

  static int bytes(int block) { return sizeof(Expanded) + block * kStripPanels * kPanel; }
  static constexpr int code_at(int panel, int step, [[maybe_unused]] int steps) {
    return sizeof(Expanded) + (kBias ? step * kStripPanels + panel : panel * steps + step) * kLine;
  }
};

template <Codes C>
void expand(const Strip& strip, Span blocks) {
  constexpr int kSteps = unit_steps(C);
  const Matrix m = strip.matrix;
  const int steps = m.block / 4, panels = strip.panels;
  std::byte* out = strip.expanded;
  for (int index = blocks.begin; index < blocks.end; ++index, out += Expanded::bytes(m.block)) {
    auto& factors = *reinterpret_cast<Expanded*>(out);
    for (int vector = 0; vector < panels * kPanelVectors; ++vector) {
      const int panel = vector / kPanelVectors, lane = Strip::lane_of(vector);
      const Block block(m, strip.panel(panel), index);
      store(factors.scales + vector * kLanes, block.scales(lane));
      if (m.has_offsets) store(factors.offsets + vector * kLanes, block.offsets(lane));
      const auto shift = UnsignedBytes((Words(kBias - block.zeros(lane)) & 255) * 0x01010101);
      const std::byte* unit = block.codes();
      for (int first = 0; first < steps; first += kSteps, unit += unit_bytes(C)) {
        WHIMBREL_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          store(out + Expanded::code_at(panel, first + step, steps) + lane * 4,
                UnsignedBytes(read_codes<C>(m, unit, lane, step)) + shift);
        }
      }
    }
  }
}

#ifndef WHIMBREL_AMX

constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;

// Twelve integer sums keep the multipliers busy, and let one block's scaling overlap the next one's
// products. That is worth more than the loads that 24 would save.
constexpr int kTileRows = 12 / kTileVectors;

template <int Height>
WHIMBREL_INLINE void for_cells(auto body) {
  WHIMBREL_UNROLL
  for (int r = 0; r < Height; ++r) {
    WHIMBREL_UNROLL
    for (int v = 0; v < kTileVectors; ++v) body(r, v);
  }
}

template <int Size, int Height, bool HasOffsets>
[[gnu::noinline, gnu::flatten]] void tile(const Strip& strip, Span blocks, int row, int first) {
  constexpr int kRun = Size < kLine ? Size : kLine;  // inputs that lie together
  // Whether there are registers enough to keep the float sums from block to block.
  constexpr bool kHeld = 2 * Height * kTileVectors + 8 <= kRegisters;
  const Prepared x = strip.x;
  float* places[kTileVectors];
  WHIMBREL_UNROLL
  for (int v = 0; v < kTileVectors; ++v) places[v] = strip.sums_at(first + v, row);
  Floats sums[Height][kTileVectors];
  if (kHeld) for_cells<Height>([&](int r, int v) { sums[r][v] = load(places[v] + r * kPanel); });

  const std::byte* at = strip.expanded + first * sizeof(Words);
  for (int index = blocks.begin; index < blocks.end; ++index, at += Expanded::bytes(Size)) {
    const BlockStats* stats = x.stats_at(row, index);
    prefetch(stats, Height * sizeof(BlockStats));  // the next tile's
    Ints totals[Height][kTileVectors];
    for_cells<Height>([&](int r, int v) { totals[r][v] = Ints(splat(stats[r].starts[0])); });

    const std::byte* codes = at + sizeof(Expanded);
    for (int run = 0; run < Size; run += kRun) {
      const std::byte* inputs = x.at(row, size_t{1} * index * Size + run);
      WHIMBREL_UNROLL
      for (int r = 0; r < Height; ++r) prefetch(inputs, (Height + r) * kLine);
      WHIMBREL_UNROLL
      for (int input = 0; input < kRun; input += 4, codes += kStripPanels * kLine) {
        for_cells<Height>([&](int r, int v) {
          totals[r][v] = dot_bytes(totals[r][v], load<Words>(codes + v * sizeof(Words)),
                                   splat(load<uint32_t>(inputs + r * kLine + input)));
        });
      }
    }

    for_cells<Height>([&](int r, int v) {
      const std::byte* factors = at + v * sizeof(Floats);
      Floats sum = kHeld ? sums[r][v] : load(places[v] + r * kPanel);
      sum = add_scaled(sum, totals[r][v], load(factors + offsetof(Expanded, scales)), stats[r]);
      if (HasOffsets) sum = add_offset(sum, load(factors + offsetof(Expanded, offsets)), stats[r]);
      if (kHeld) return void(sums[r][v] = sum);
      store(places[v] + r * kPanel, sum);
    });
  }
  if (kHeld) for_cells<Height>([&](int r, int v) { store(places[v] + r * kPanel, sums[r][v]); });
}

template <int Size, bool HasOffsets>
void multiply_chunk(const Strip& strip, Span blocks) {
  for_fetching_tiles<kTileRows>(strip, blocks, [&](int row, auto rows) {
    for (int first = 0; first < strip.panels * kPanelVectors; first += kTileVectors) {
      tile<Size, rows, HasOffsets>(strip, blocks, row, first);
    }
  });
}

class Multiplier {
 public:
  explicit Multiplier(const Strip& strip) : strip_(strip) {}

  void run(Span blocks) const {
    with_one_of<64, 128, 32, 16>(strip_.matrix.block, [&](auto size) {
      if (strip_.matrix.has_offsets) return multiply_chunk<size, true>(strip_, blocks);
      multiply_chunk<size, false>(strip_, blocks);
    });
  }

 private:
  const Strip& strip_;
};

#else

// Multiplies 16 rows by two panels at a time. Scaling a block's sums on the vector unit takes
// longer than making them, so the tile unit works one block ahead, alternating between two pairs of
// tiles.
class Multiplier {
 public:
  explicit Multiplier(const Strip& strip)
      : strip_(strip), size_(strip.matrix.block), depth_(min(size_, kLine)), tiles_(depth_) {}

  void run(Span blocks) {
    Fetcher fetcher(strip_, blocks, divide_up(strip_.rows, kTileHeight));
    for (int row = 0; row < strip_.rows; row += kTileHeight) {
      fetcher.fetch_weights(), fetcher.fetch_outputs(row, min(kTileHeight, strip_.rows - row));
      const std::byte* at = strip_.expanded;
      for (int index = blocks.begin; index < blocks.end; ++index, at += Expanded::bytes(size_)) {
        add_pair<0>({at, index, row, 0});
        if (strip_.panels > 2) add_pair<2>({at, index, row, 2});
      }
    }
    scale_and_add(std::exchange(waiting_, {}));
  }

 private:
  struct Pair {
    const std::byte* block = nullptr;
    int index = 0, row = 0, panel = 0;
  };

  template <int Sums>
  WHIMBREL_INLINE void add_pair(const Pair& pair) {
    tiles_.zero<Sums>();
    tiles_.zero<Sums + 1>();
    for (int k = 0; k < size_; k += depth_) {
      constexpr int kX = 4 + Sums / 2;
      tiles_.load<kX>(strip_.x.at(pair.row, pair.index * size_ + k));
      tiles_.load<6>(pair.block + Expanded::code_at(pair.panel, k / 4, size_ / 4));
      tiles_.dot_bytes<Sums, kX, 6>();
      tiles_.load<7>(pair.block + Expanded::code_at(pair.panel + 1, k / 4, size_ / 4));
      tiles_.dot_bytes<Sums + 1, kX, 7>();
    }
    scale_and_add(std::exchange(waiting_, pair));
    tiles_.store<Sums>(totals_[Sums]);
    tiles_.store<Sums + 1>(totals_[Sums + 1]);
  }

  WHIMBREL_INLINE void scale_and_add(const Pair& pair) {
    if (!pair.block) return;
    const auto& factors = *reinterpret_cast<const Expanded*>(pair.block);
    const BlockStats* stats = strip_.x.stats_at(pair.row, pair.index);
    const int rows = min(kTileHeight, strip_.rows - pair.row);
    for (int panel = pair.panel; panel < pair.panel + 2; ++panel) {
      const Floats scales = load(factors.scales + panel * kPanel);
      float* out = strip_.sums_at(panel, pair.row);
      const auto add_row = [&](int r) {
        store(out + r * kPanel,
              add_scaled(load(out + r * kPanel), totals_[panel][r], scales, stats[r]));
      };
      if (rows == kTileHeight) {
        WHIMBREL_UNROLL
        for (int r = 0; r < kTileHeight; ++r) add_row(r);
      } else {
        for (int r = 0; r < rows; ++r) add_row(r);
      }
      if (strip_.matrix.has_offsets) {
        add_offsets(out, load(factors.offsets + panel * kPanel), stats, rows);
      }
    }
  }

  const Strip strip_;
  const int size_, depth_;
  Tiles tiles_;
  Pair waiting_;
  Ints totals_[kStripPanels][kTileHeight];
};

#endif

}  // namespace

void multiply_expanded_integers(const Strip& strip) {
  Multiplier multiplier(strip);
  const int largest = kChunkBytes / Expanded::bytes(strip.matrix.block);
  for_chunks(strip.matrix.blocks, largest, [&](Span blocks) {
    with_integer_codes(strip.matrix.codes, [&](auto codes) { expand<codes>(strip, blocks); });
    multiplier.run(blocks);
  });
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
