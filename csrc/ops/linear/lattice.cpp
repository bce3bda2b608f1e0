// Turns a lattice into 4-bit codes, a super-group at a time and within L1, for the other routines.
#ifdef WHIMBREL_ISA
#include "ops/linear/strip.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kLines = kSuperGroup / 8;  // of 4-bit codes, in a super-group
constexpr int kGroupsAhead = 2;          // to prefetch

Format format_of_codes(Format format) {
  format.codes = Codes::kTable4;
  format.scales = Scales::kFloat32;
  format.has_bias = format.gated = false;
  return format;
}

// Cuts `count` fields of `bits` out of each half of each channel's lanes, as `[field][16][2]`.
void unpack_indices(const std::byte* lines, int bits, int count, uint16_t* out) {
  const uint16_t mask = (1 << bits) - 1;
  for (unsigned bit = 0; count-- > 0; bit += bits, out += 2 * kPanel) {
    const std::byte *first = lines + bit / 16 * kLine,
                    *last = lines + (bit + bits - 1) / 16 * kLine;
    WHIMBREL_UNROLL
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      // If `last` is `first`, its bits land above the field or on their own copies.
      const Pairs low = load<Pairs>(first + lane * 4) >> bit % 16;
      store(out + 2 * lane, (low | load<Pairs>(last + lane * 4) << -bit % 16) & mask);
    }
  }
}

// Exchanges the bits of `mask` with those `distance` above them.
WHIMBREL_INLINE Words swap_bits(Words x, uint32_t mask, int distance) {
  const Words difference = (x ^ x >> distance) & mask;
  return x ^ difference ^ difference << distance;
}

// Line `line` of 4-bit codes, from entries `[pair][16][2]`. An entry holds four codes in the order
// 0 2 1 3, or eight in the order 0 2 4 6 1 3 5 7, so that one swap interleaves it with its pair's.
template <int Run>
WHIMBREL_INLINE Words line_of_codes(const uint16_t* entries, int line) {
  const Words pairs = load<Words>(entries + line * 4 / Run * 2 * kPanel);
  if constexpr (Run == 4) return swap_bits(pairs, 0xf0f0, 12);
  return swap_bits(pairs, 0xcccc, 14) >> line % 2 * 2 & 0x33333333;
}

// Writes one vector of channels of a super-group as blocks of `Size` inputs.
template <int Run, int Size>
void write_blocks(const Lattice lattice, const std::byte* lines, const uint16_t* entries,
                  std::byte* out) {
  constexpr int kUnit = 4;  // lines, which a lane of single signs covers
  const Floats outer = load(lines);
  const std::byte* scales = lines + Lattice::kScalesAt * kLine;
  const std::byte* signs = lines + lattice.signs_at(Size) * kLine;
  Words inner{}, shared = lattice.sign_span == 8 ? load<Words>(signs) : Words{};
  for (int unit = 0; unit < kLines / kUnit; ++unit, entries += kUnit * 8 / Run * kPanel) {
    if (unit % (Size / 4) == 0) inner = load<Words>(scales + unit / (Size / 4) * kLine);
    const Words single = lattice.sign_span == 1 ? load<Words>(signs + unit * kLine) : Words{};
    WHIMBREL_UNROLL
    for (int line = 0; line < kUnit; ++line, out += kLine) {
      if (line % (Size / 8) == 0) {
        store(out, to_floats(Ints((inner << 1 & 30) | 1)) * outer);
        inner >>= 4, out += kLine;
      }
      const Words tops = single << line | Words(Ints(shared << (31 - line)) >> 31);
      store(out, line_of_codes<Run>(entries, line) | (tops & 0x88888888));
    }
    shared >>= kUnit;
  }
}

}  // namespace

LatticeCodes::LatticeCodes(const Matrix& lattice)
    : source_(lattice), matrix_(format_of_codes(lattice), 1, kStripPanels * kPanel, kSuperGroup) {
  matrix_.data = data_;
}

void LatticeCodes::read(const std::byte* panel, int group, int index) {
  const Matrix& m = matrix_;
  const Lattice& lattice = m.lattice;
  const ptrdiff_t size = ptrdiff_t{source_.block_bytes} * m.blocks;
  const std::byte* lines = panel + group * size;
  for (int at = 0; at < size; at += kLine) prefetch_stream(lines, kGroupsAhead * size + at);

  alignas(kLine) uint16_t entries[2 * kLines * kPanel];
  const int pairs = lattice.run == 4 ? kLines : kLines / 2;
  unpack_indices(lines + lattice.indices_at(m.block) * kLine, lattice.index_bits, pairs, entries);
  look_up_shorts(lattice.grid, 1 << lattice.index_bits, pairs * 2 * kPanel, entries);
  with_one_of<8, 4>(lattice.run, [&](auto run) {
    with_one_of<32, 16>(m.block, [&](auto block) {
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        write_blocks<decltype(run)::value, block>(lattice, lines + lane * 4, entries + lane * 2,
                                                  m.panel(0, index) + lane * 4);
      }
    });
  });
}

void multiply_lattice(const Strip& strip, void (*routine)(const Strip&)) {
  LatticeCodes codes(strip.matrix);
  const Matrix& m = codes.matrix();
  const size_t size = strip.x.arithmetic == Arithmetic::kInt8 ? 1 : sizeof(float);
  Strip chunk{m,          m.data,     strip.panels,      strip.x,
              strip.rows, strip.sums, strip.sums_stride, strip.expanded,
              {},         0,          strip.one_stream};
  for (int group = 0; group < strip.matrix.columns / kSuperGroup; ++group) {
    for (int panel = 0; panel < strip.panels; ++panel) codes.read(strip.panel(panel), group, panel);
    chunk.x.values = strip.x.at(0, group * kSuperGroup * size);
    chunk.x.stats = strip.x.stats_at(0, group * m.blocks);
    routine(chunk);
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
