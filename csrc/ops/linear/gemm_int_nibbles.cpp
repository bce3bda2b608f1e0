// Integer GEMMs on AVX2 without VNNI, with a nibble in each byte: the inner loop is then a
// multiplication and a 16-bit addition. For many rows, a chunk of weights is expanded to that
// first.
//
// Those additions may wrap. They start from `-8 * sum of activations`, so a lane ends as the sum of
// 32 terms `(nibble - 8) * activation`, which always fits: one widening serves 64 inputs.
// Codes of more than four bits are cut into two nibbles, which take the place of two vectors.
#if defined(WHIMBREL_AVX2) && !defined(WHIMBREL_VNNI)
#include "ops/linear/integer_sum.h"
#include "ops/linear/strip.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kTileRows = 6;

// The forms of a block. Only a long one has two runs of 64 inputs.
enum class Form { kShort, kLong, kIntegerSums };

Form form_of(const Matrix& m) {
  return m.has_integer_sums() ? Form::kIntegerSums : m.block > kLine ? Form::kLong : Form::kShort;
}

// One block of a pair of vectors. It is followed by their nibbles, `[step][2]`.
struct Pair {
  union {
    struct {
      Floats scales[2], offsets[2];
    } floats;
    IntegerFactors integers[2];
  };
  Words zeros[2];  // less the middle that the sums start from, in the low half of each lane

  static int bytes(int block) { return sizeof(Pair) + block / 4 * 2 * sizeof(Words); }

  // Reads all but float offsets.
  template <int Width>
  WHIMBREL_INLINE void read(const Block& block, int lane, Form form) {
    WHIMBREL_UNROLL
    for (int v = 0; v < Width; ++v) {
      if (form == Form::kIntegerSums) {
        integers[v] = block.integer_factors(lane + v * kLanes);
        continue;
      }
      floats.scales[v] = block.scales(lane + v * kLanes);
      zeros[v] = Words(block.zeros(lane + v * kLanes) - (Width == 2 ? 8 : 8 + 16 * 8)) & 0xffff;
    }
  }
};

// The vectors of channels in a pair.
constexpr int width_of(Codes codes) { return codes <= Codes::kInt4 ? 2 : 1; }

// Expands a chunk of weights to `[pair][block]`.
template <Codes C>
void expand(const Strip& strip, Span blocks) {
  constexpr int kSteps = unit_steps(C), kWidth = width_of(C);
  const Matrix m = strip.matrix;
  std::byte* out = strip.expanded;
  for (int first = 0; first < strip.panels * kPanelVectors; first += kWidth) {
    const int lane = Strip::lane_of(first);
    for (int index = blocks.begin; index < blocks.end; ++index) {
      const Block block(m, strip.panel(first / kPanelVectors), index);
      auto& pair = *reinterpret_cast<Pair*>(out);
      pair.read<kWidth>(block, lane, form_of(m));
      for (int v = 0; m.has_offsets && !m.has_integer_sums() && v < kWidth; ++v) {
        pair.floats.offsets[v] = block.offsets(lane + v * kLanes);
      }
      out += sizeof(Pair);
      const std::byte* unit = block.codes();
      for (int input = 0; input < m.block; input += 4 * kSteps, unit += unit_bytes(C)) {
        WHIMBREL_UNROLL
        for (int step = 0; step < kSteps; ++step, out += 2 * sizeof(Words)) {
          const Words codes = read_codes<C>(m, unit, lane, step);
          store(out, kWidth == 2 ? codes : codes & 0x0f0f0f0f);
          store(out + sizeof(Words),
                kWidth == 2 ? read_codes<C>(m, unit, kLanes, step) : codes >> 4 & 0x0f0f0f0f);
        }
      }
    }
  }
}

// Where a tile's nibbles come from: `read` gives each of `kSteps` steps, and `next` moves on.
struct ExpandedNibbles {
  static constexpr int kSteps = 4;
  const std::byte* at;

  WHIMBREL_INLINE Words read(int step, int v) const {
    return load<Words>(at + (2 * step + v) * sizeof(Words));
  }
  WHIMBREL_INLINE void next() { at += kSteps * 2 * sizeof(Words); }
};

struct PackedNibbles {
  static constexpr int kSteps = unit_steps(Codes::kInt4);
  const std::byte* at;
  ptrdiff_t ahead;  // to prefetch

  WHIMBREL_INLINE Words read(int step, int v) const {
    if (v == 0 && step % 2 == 0) prefetch_stream(at, ahead + step / 2 * kLine);
    return read_codes<Codes::kInt4>({}, at, v * kLanes, step);
  }
  WHIMBREL_INLINE void next() { at += unit_bytes(Codes::kInt4); }
};

struct Totals {
  Ints of[2];  // the vectors of a pair
};

// Calls `use(row, totals)` with the exact sums over one run of a block: all of it, or 64 inputs.
template <int Width, int Height, class Nibbles>
WHIMBREL_INLINE void add_run(Nibbles& nibbles, const std::byte* x, int inputs,
                             const BlockStats* stats, int run, auto use) {
  Pairs sums[Height][2];
  WHIMBREL_UNROLL
  for (int r = 0; r < Height; ++r) sums[r][0] = sums[r][1] = Pairs(splat(stats[r].starts[run]));
  const std::byte* end = x + inputs;
  do {
    WHIMBREL_UNROLL
    for (int step = 0; step < Nibbles::kSteps; ++step, x += 4) {
      const Words codes[2] = {nibbles.read(step, 0), nibbles.read(step, 1)};
      WHIMBREL_UNROLL
      for (int r = 0; r < Height; ++r) add_byte_pairs(sums[r], codes, x + r * kLine);
    }
    nibbles.next();
  } while (x != end);
  WHIMBREL_UNROLL
  for (int r = 0; r < Height; ++r) {
    const Ints low = dot_shorts(Words(sums[r][0]), splat(0x00010001u));
    const Ints high = dot_shorts(Words(sums[r][1]), splat(Width == 2 ? 0x00010001u : 0x00100010u));
    use(r, Totals{{Width == 2 ? low : low + high, high}});
  }
}

// One block of the rows of a tile.
struct Inputs {
  const std::byte *first, *second;  // runs
  const BlockStats* stats;
  int size;
};

template <int Width, Form F, int Height>
WHIMBREL_INLINE void add_block(auto nibbles, const Inputs& x, const Pair& pair, float* out) {
  constexpr bool kTwoRuns = F == Form::kLong;
  Totals early[Height];
  if constexpr (kTwoRuns) {
    add_run<Width, Height>(nibbles, x.first, kLine, x.stats, 0,
                           [&](int r, Totals totals) { early[r] = totals; });
  }
  const auto scale_and_add = [&](int r, Totals totals) __attribute__((always_inline)) {
    const BlockStats own = x.stats[r];
    WHIMBREL_UNROLL
    for (int v = 0; v < Width; ++v) {
      float* place = out + r * kPanel + v * kLanes;
      if constexpr (F == Form::kIntegerSums) {  // whose zero is the middle
        store(place, add_exactly(load(place), totals.of[v], pair.integers[v], own));
      } else {
        Ints sum = totals.of[v] + dot_shorts(pair.zeros[v], Words(splat(own.minus_sum)));
        if constexpr (kTwoRuns) sum += early[r].of[v];
        store(place, add_scaled(load(place), sum, pair.floats.scales[v], own));
      }
    }
  };
  add_run<Width, Height>(nibbles, kTwoRuns ? x.second : x.first, kTwoRuns ? kLine : x.size, x.stats,
                         kTwoRuns, scale_and_add);
}

WHIMBREL_INLINE Inputs inputs_at(const Prepared& x, int row, int index, int size) {
  const std::byte* first = x.at(row, index * size);
  return {first, first + (size > kLine ? x.capacity * kLine : 0), x.stats_at(row, index), size};
}

template <int Width, Form F, int Height>
[[gnu::noinline]] void expanded_tile(const Strip& strip, Span blocks, int row) {
  const Prepared x = strip.x;  // copies, which the stores below cannot alias
  const int size = strip.matrix.block, vectors = strip.panels * kPanelVectors;
  const bool has_offsets = F != Form::kIntegerSums && strip.matrix.has_offsets;
  const std::byte* at = strip.expanded;
  for (int first = 0; first < vectors; first += Width) {
    float* out = strip.sums_at(first, row);
    for (int index = blocks.begin; index < blocks.end; ++index, at += Pair::bytes(size)) {
      const Pair& pair = *reinterpret_cast<const Pair*>(at);
      const Inputs inputs = inputs_at(x, row, index, size);
      add_block<Width, F, Height>(ExpandedNibbles{at + sizeof(Pair)}, inputs, pair, out);
      for (int v = 0; has_offsets && v < Width; ++v) {
        add_offsets(out + v * kLanes, pair.floats.offsets[v], inputs.stats, Height);
      }
    }
  }
}

template <Form F, int Height>
[[gnu::noinline]] void packed_tile(const Strip& shared, Span blocks, int ahead, int row) {
  const Matrix m = shared.matrix;  // copies, which the stores below cannot alias
  const Strip strip = shared;
  for (int index = blocks.begin; index < blocks.end; ++index) {
    const Inputs inputs = inputs_at(strip.x, row, index, m.block);
    const ptrdiff_t distance = strip.distance_ahead(index, ahead);
    Block block(m, strip.weights, index);
    float* out = strip.sums_at(0, row);
    for (int panel = 0; panel < strip.panels; ++panel, out += strip.sums_stride) {
      prefetch_stream(block.data, distance);
      if (m.outer_bytes) prefetch_stream(block.data, distance - kLine);
      Pair pair;
      pair.read<2>(block, 0, F);
      add_block<2, F, Height>(PackedNibbles{block.codes(), distance}, inputs, pair, out);
      for (int v = 0; F != Form::kIntegerSums && m.has_offsets && v < 2; ++v) {
        add_offsets(out + v * kLanes, block.offsets(v * kLanes), inputs.stats, Height);
      }
      block.data += m.panel_bytes;
      block.outer += m.panel_bytes;
    }
  }
}

void with_form(const Matrix& m, auto body) {
  with_one_of<Form::kShort, Form::kLong, Form::kIntegerSums>(form_of(m), body);
}

}  // namespace

void multiply_nibbles(const Strip& strip) {
  with_form(strip.matrix, [&](auto form) {
    sweep<kTileRows - 1>(strip, [&](Span blocks, int ahead, int row, auto rows) {
      packed_tile<decltype(form)::value, rows>(strip, blocks, ahead, row);
    });
  });
}

void multiply_expanded_integers(const Strip& strip) {
  const Matrix& m = strip.matrix;
  const int pairs = strip.panels * kPanelVectors / width_of(m.codes);
  for_chunks(m.blocks, kChunkBytes / (pairs * Pair::bytes(m.block)), [&](Span blocks) {
    with_integer_codes(m.codes, [&](auto codes) { expand<codes>(strip, blocks); });
    with_one_of<2, 1>(width_of(m.codes), [&](auto width) {
      with_form(m, [&](auto form) {
        for_fetching_tiles<kTileRows>(strip, blocks, [&](int row, auto rows) {
          expanded_tile<decltype(width)::value, decltype(form)::value, rows>(strip, blocks, row);
        });
      });
    });
  });
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
