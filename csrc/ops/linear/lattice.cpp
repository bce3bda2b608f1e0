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

// Cuts `count` fields of `bits` out of each channel's lanes, as `[field][16]`.
void unpack_indices(const std::byte* lines, int bits, int count, uint32_t* out) {
  const uint32_t mask = (1 << bits) - 1;
  for (unsigned bit = 0; count-- > 0; bit += bits, out += kPanel) {
    const std::byte *first = lines + bit / 32 * kLine,
                    *last = lines + (bit + bits - 1) / 32 * kLine;
    WHIMBREL_UNROLL
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      // If `last` is `first`, its bits land above the field or on their own copies.
      const Words low = load<Words>(first + lane * 4) >> bit % 32;
      store(out + lane, (low | load<Words>(last + lane * 4) << -bit % 32) & mask);
    }
  }
}

// Replaces indices by their entries. Scalar loads do this faster than gather instructions.
void look_up(const uint32_t* grid, int lines, uint32_t* words) {
  for (; lines > 0; --lines, words += kPanel) {
    WHIMBREL_UNROLL
    for (int lane = 0; lane < kPanel; ++lane) {
      uint32_t entry = grid[words[lane]];
      asm("" : "+r"(entry));  // keeps the compiler from making a gather of it
      words[lane] = entry;
    }
  }
}

}  // namespace

LatticeCodes::LatticeCodes(const Matrix& lattice)
    : source_(lattice), matrix_(format_of_codes(lattice), 1, kStripPanels * kPanel, kSuperGroup) {
  matrix_.data = data_;
}

void LatticeCodes::read(const std::byte* panel, int group, int index) {
  const Matrix m = matrix_;  // a copy, which the stores below cannot alias
  const Lattice& lattice = m.lattice;
  const ptrdiff_t size = ptrdiff_t{source_.block_bytes} * m.blocks;
  const std::byte* lines = panel + group * size;
  for (int at = 0; at < size; at += kLine) prefetch_stream(lines, kGroupsAhead * size + at);

  alignas(kLine) uint32_t entries[2 * kLines * kPanel];
  const int per_line = 8 / lattice.run, count = kLines * per_line;
  unpack_indices(lines + lattice.indices_at(m.block) * kLine, lattice.index_bits, count, entries);
  look_up(lattice.grid, count, entries);

  const std::byte* signs = lines + lattice.signs_at(m.block) * kLine;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Floats outer = load(lines + lane * 4);
    std::byte* out = m.panel(0, index) + lane * 4;
    for (unsigned block = 0, line = 0; line < kLines; ++block) {
      const Words inner = load<Words>(lines + (Lattice::kScalesAt + block / 8) * kLine + lane * 4);
      store(out, to_floats(Ints((inner >> block % 8 * 4 & 15) * 2 + 1)) * outer);
      out += kLine;
      for (int left = m.block / 8; left > 0; --left, ++line, out += kLine) {
        const uint32_t* entry = entries + line * per_line * kPanel + lane;
        Words codes = load<Words>(entry);
        if (per_line == 2) codes |= load<Words>(entry + kPanel) << 4;
        if (lattice.has_signs) {
          codes |= load<Words>(signs + line / 4 * kLine + lane * 4) << line % 4 & 0x88888888;
        }
        store(out, codes);
      }
    }
  }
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
