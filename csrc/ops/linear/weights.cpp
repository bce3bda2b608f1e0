// Packs weights into the layout that weights.h describes.
#ifndef WHIMBREL_ISA
#include "ops/linear/weights.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace whimbrel {
namespace {

// Where the elements of a field other than the codes lie in a panel.
struct Placement {
  int size, count;
  int blocks_each;  // how many blocks one element serves
  ptrdiff_t at;     // from the start of the first of them
};

Placement place(const Matrix& m, Field field) {
  const int factor = bytes(m.scales), span = 1 << m.outer_shift;
  const bool has_outer_offsets = m.has_offsets && !m.has_integer_sums();
  const int outer = m.outer_bytes / kPanel / (1 + has_outer_offsets);
  const int outers = divide_up(m.blocks, span);
  switch (field) {
    case Field::kScales:
      return {factor, m.blocks, 1, 0};
    case Field::kOffsets:
      return {(m.zeros_at - m.offsets_at) / kPanel, m.blocks, 1, m.offsets_at};
    case Field::kZeros:
      return {m.has_zeros, m.blocks, 1, m.zeros_at};
    case Field::kOuterScales:
      return {outer, outers, span, -m.outer_bytes};
    case Field::kOuterOffsets:
      return {has_outer_offsets * outer, outers, span, -m.outer_bytes / 2};
    default:
      return {m.has_bias * 4, 1, 1, static_cast<ptrdiff_t>(m.bias_at) - m.block_at(0)};
  }
}

template <class T>
T read(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void write(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

// Nibbles 0 to 7 become the low nibbles of bytes 0 to 3, then their high nibbles.
uint32_t spread_nibbles(uint32_t word) {
  uint32_t swap = (word ^ word >> 8) & 0x0000ff00;
  word ^= swap | swap << 8;
  swap = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (swap | swap << 4);
}

template <class T, class Convert>
void interleave(const std::byte* source, int size, std::byte* codes, int lane, Convert convert) {
  for (int at = 0; at < size; at += sizeof(T)) {
    write<T>(codes + at * kPanel + lane * sizeof(T), convert(read<T>(source + at)));
  }
}

// The bits that `pack` takes for a code.
constexpr int source_bits(Codes codes) {
  return !is_integer(codes) ? bits(codes) : bits(codes) <= 4 ? 4 : 8;
}

// Lays out codes whose width is not 4 or 8, as planes of their low bits and of the rest.
template <Codes C>
void interleave_planes(const std::byte* source, int size, std::byte* unit, int lane) {
  constexpr int kLow = bits(C) < 4 ? 2 : 4, kHigh = bits(C) - kLow, kSource = 2 * source_bits(C);
  constexpr uint32_t kOnes = 0x01010101;
  for (; size > 0; size -= kSource, source += kSource, unit += bits(C) * kLine / 2) {
    uint64_t low = 0;
    uint32_t high = 0;
    for (int step = 0; step < 4; ++step) {
      const uint32_t codes =
          kLow == 4 ? read<uint32_t>(source + 4 * step)
                    : spread_nibbles(read<uint32_t>(source + step / 2 * 4)) >> step % 2 * 4;
      low |= uint64_t{codes & ((1 << kLow) - 1) * kOnes}
             << (step * kLow / 8 * 32 + step * kLow % 8);
      high |= (codes >> kLow & ((1 << kHigh) - 1) * kOnes) << step * kHigh;
    }
    for (int line = 0; line < kLow / 2; ++line) {
      write<uint32_t>(unit + line * kLine + lane * 4, low >> 32 * line);
    }
    std::byte* rest = unit + kLow / 2 * kLine;
    if (kHigh == 2) write(rest + lane * 4, high);
    if (kHigh == 1) write<uint16_t>(rest + lane * 2, high | high >> 12);
  }
}

// The bytes of one row of `field` as `pack` takes it, or 0 if the format has no such field. Codes
// are in input order, a byte each or (up to 4 bits) two to a byte; the rest have an element per
// block. A lattice's codes are all the lanes of a channel, scales included.
size_t source_bytes(const Matrix& matrix, Field field) {
  if (field == Field::kCodes && matrix.codes == Codes::kLattice) return matrix.bias_at / kPanel;
  if (field == Field::kCodes) return size_t{1} * matrix.columns * source_bits(matrix.codes) / 8;
  const Placement p = place(matrix, field);
  return size_t{1} * p.size * p.count;
}

void pack_codes(const Matrix& m, const std::byte* source, std::byte* panel, int lane) {
  const int size = m.block * source_bits(m.codes) / 8;
  const auto same = [](auto word) { return word; };
  std::byte padded[kLargestBlock * sizeof(float)];
  ptrdiff_t left = source_bytes(m, Field::kCodes);
  if (m.codes == Codes::kLattice) return interleave<uint32_t>(source, left, panel, lane, same);
  for (int block = 0; block < m.blocks; ++block, source += size, left -= size) {
    if (left < size) {
      std::memset(padded, 0, size);
      source = static_cast<std::byte*>(std::memcpy(padded, source, left));
    }
    std::byte* codes = panel + m.block_at(block) + m.codes_at;
    switch (m.codes) {
      case Codes::kFloat8:
        interleave<uint8_t>(source, size, codes, lane, same);
        break;
      case Codes::kFloat16:
        interleave<uint16_t>(source, size, codes, lane, same);
        break;
      case Codes::kInt4:
      case Codes::kTable4:
      case Codes::kFp4:
        interleave<uint32_t>(source, size, codes, lane, spread_nibbles);
        break;
      case Codes::kInt2:
        interleave_planes<Codes::kInt2>(source, size, codes, lane);
        break;
      case Codes::kInt3:
        interleave_planes<Codes::kInt3>(source, size, codes, lane);
        break;
      case Codes::kInt5:
        interleave_planes<Codes::kInt5>(source, size, codes, lane);
        break;
      case Codes::kInt6:
        interleave_planes<Codes::kInt6>(source, size, codes, lane);
        break;
      default:
        interleave<uint32_t>(source, size, codes, lane, same);
    }
  }
}

void pack_factors(const Matrix& m, Field field, const std::byte* source, std::byte* panel,
                  int lane) {
  const Placement p = place(m, field);
  for (int i = 0; i < p.count; ++i, source += p.size) {
    std::byte* target = panel + m.block_at(i * p.blocks_each) + p.at + lane * p.size;
    if (p.size == 1) *target = *source;
    if (p.size == 2) write(target, read<uint16_t>(source));
    if (p.size == 4) write(target, read<uint32_t>(source));
  }
}

struct PackArgs {
  Matrix matrix;
  Field field;
  Rows<const std::byte> source;
  int expert, first_row, rows;
  Split runs;  // of `kPanel` rows
};

void pack(const PackArgs& args, int task, std::byte*) {
  const Matrix& m = args.matrix;
  const Span runs = args.runs[task];
  for (int i = runs.begin * kPanel; i < std::min(runs.end * kPanel, args.rows); ++i) {
    const int row = args.first_row + i, channel = row % m.outputs();
    const int index = m.gated ? channel / kPanel * 2 + row / m.outputs() : channel / kPanel;
    std::byte* panel = m.panel(args.expert, index);
    if (args.field == Field::kCodes) {
      pack_codes(m, args.source[i], panel, channel % kPanel);
    } else {
      pack_factors(m, args.field, args.source[i], panel, channel % kPanel);
    }
  }
}

using Bytes = Array<const uint8_t, 2>;

Rows<const std::byte> as_bytes(Rows<const uint8_t> rows) {
  return {reinterpret_cast<const std::byte*>(rows.data), rows.stride};
}

// Describes a lattice, and copies its grid to `kept`.
Lattice new_lattice(const Array<const uint16_t, 1>& grid, int run, int sign_span,
                    std::vector<uint16_t>& kept) {
  const size_t size = grid.size();
  require(std::has_single_bit(size) && size >= 64 && size <= 1 << 15, "unsupported size of grid");
  require(run == 4 || run == 8, "a grid's entries must have 4 or 8 codes");
  require(sign_span == 0 || sign_span == 1 || sign_span == 8, "a sign must cover 1 or 8 inputs");
  const uint16_t* entries = contiguous(grid, "grid", {extent(grid, 0)});
  kept.assign(entries, entries + size);
  return {std::countr_zero(size), run, sign_span, kept.data()};
}

OwnedMatrix new_matrix(Cpu& cpu, int experts, int rows, int columns, Codes codes, Scales scales,
                       int block, int zero, bool has_zeros, bool has_offsets, bool has_bias,
                       bool gated, const Array<const uint8_t, 1>& levels,
                       const Array<const uint16_t, 1>& grid, int run, int sign_span) {
  require(experts > 0 && rows > 0 && columns > 0, "a matrix cannot be empty");
  require(std::max(rows, columns) <= 1 << 24, "a matrix is too large");
  require(block == 16 || block == 32 || block == 64 || block == 128, "unsupported block size");
  require(block >= 32 || (codes >= Codes::kFloat8 && codes != Codes::kInt4),
          "the block is too short for these codes");
  require(codes != Codes::kBFloat16 || block == 32, "BF16 is packed in blocks of 32");
  const bool is_lattice = codes == Codes::kLattice;
  require((scales == Scales::kNone) == (codes < Codes::kFloat8 || is_lattice),
          "codes and scales do not match");
  require(scales != Scales::kFloat8 || !has_offsets, "FP8 scales take no offsets");
  // With more columns, a sum could pass 32 bits.
  require(scales != Scales::kIntegers || (codes == Codes::kInt4 && block == kLine && zero == 8 &&
                                          !has_zeros && has_offsets && columns <= 1 << 17),
          "unsupported shape for integer scales");
  require(!is_lattice || (block <= 32 && columns % kSuperGroup == 0 && !has_zeros && !has_offsets),
          "unsupported shape of lattice");
  require(source_bits(codes) != 4 || columns % 2 == 0,
          "4-bit codes need an even number of columns");
  require(!gated || rows % 2 == 0, "gate and up must have the same number of rows");
  if (codes == Codes::kFp4) zero = kFp4Zero;
  Format format{codes, scales, block, zero, has_zeros, has_offsets, has_bias, gated};
  std::copy_n(contiguous(levels, "levels", {16}), 16, format.levels);
  std::vector<uint16_t> entries;
  if (is_lattice) format.lattice = new_lattice(grid, run, sign_span, entries);
  OwnedMatrix matrix{Matrix(format, experts, rows, columns), {}, {}, std::move(entries)};
  matrix.data = cpu.weights.take(matrix.layout.size_bytes());
  matrix.layout.data = matrix.data.get();
  return matrix;
}

// Gives a matrix of floats new memory, of zeros, in float32. Recordings still use the old.
void reallocate_float32(Cpu& cpu, OwnedMatrix& matrix) {
  Matrix& m = matrix.layout;
  require(m.scales == Scales::kNone && m.codes < Codes::kFloat8, "the matrix is quantised");
  Format format = m;
  format.codes = Codes::kFloat32;
  Matrix wide(format, m.experts, m.rows, m.columns);
  matrix.data = cpu.weights.take(wide.size_bytes());
  wide.data = matrix.data.get();
  m = wide;
}

auto panels_of(OwnedMatrix& matrix) {
  const Matrix& m = matrix.layout;
  return wrap<uint8_t>(matrix.data, {m.size_bytes() / m.panel_bytes, m.panel_bytes});
}

void set_input_order(OwnedMatrix& matrix, const Array<const int32_t, 2>& order) {
  Matrix& m = matrix.layout;
  const int32_t* values = contiguous(order, "input_order", {m.experts, m.columns});
  for (size_t i = 0; i < order.size(); ++i) check_index("input", values[i], m.columns);
  matrix.input_order.assign(values, values + order.size());
  m.input_order = matrix.input_order.data();
}

// Shares an array's memory, and keeps the array alive.
template <class A>
Buffer share(const A& array) {
  return Buffer(reinterpret_cast<std::byte*>(array.data()), [array](std::byte*) {});
}

// Makes a matrix rotated. It reads `scales` in place, so they may be written later.
void set_input_scales(OwnedMatrix& matrix, const Array<uint16_t, 2>& scales) {
  Matrix& m = matrix.layout;
  require(m.columns % kRotatedBlock == 0 && !m.input_order, "this matrix cannot be rotated");
  m.input_scales = contiguous(scales, "input_scales", {m.experts, m.columns});
  matrix.input_scales = share(scales);
}

// Gives a matrix other memory, which is already packed. Recordings still use the old.
void set_bytes(OwnedMatrix& matrix, const Array<uint8_t, 1>& bytes) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(bytes.data()) % kLine == 0;
  require(bytes.size() == matrix.layout.size_bytes() && bytes.stride(0) == 1 && is_aligned,
          "the bytes must be of the matrix's size, contiguous and aligned");
  matrix.data = share(bytes);
  matrix.layout.data = matrix.data.get();
}

// One matrix of a stack, in the same memory.
OwnedMatrix expert_of(const OwnedMatrix& stack, int expert) {
  check_index("expert", expert, stack.layout.experts);
  require(!stack.layout.input_order && stack.grid.empty(), "this stack cannot be split");
  OwnedMatrix matrix = stack;
  Matrix& m = matrix.layout;
  m.data = m.panel(expert, 0);
  m.experts = 1;
  if (m.input_scales) m.input_scales += ptrdiff_t{expert} * m.columns;
  matrix.data = Buffer(stack.data, m.data);
  return matrix;
}

void pack_field(Cpu& cpu, OwnedMatrix& matrix, int expert, int first_row, Field field,
                const Bytes& source) {
  const Matrix& m = matrix.layout;
  const int rows = extent(source, 0), size = static_cast<int>(source_bytes(m, field));
  check_index("expert", expert, m.experts);
  check_index("first row", first_row, m.rows - rows + 1);
  require(size > 0, "the matrix has no such field");
  const auto bytes = as_bytes(rows_of(source, "a weight", {rows, size}));
  const Split runs = cpu.split(divide_up(rows, kPanel), int64_t{size} * kPanel);
  cpu.submit<PackArgs>(pack, {m, field, bytes, expert, first_row, rows, runs}, runs.parts);
}

// Quantises float weights. Returns codes, scales and zeros.
auto round_weights(Cpu& cpu, const Bytes& source, Element element, Scheme scheme, int group) {
  require(element != Element::kFloat8, "FP8 weights are not rounded again");
  const int size = bytes(element);
  const int rows = extent(source, 0), columns = extent(source, 1) / size;
  require(group > 0 && (group % kPanel == 0 || group == columns), "unsupported group size");
  require(scheme != Scheme::kInt4 || columns % 2 == 0, "int4 needs an even number of columns");
  const size_t count = rows, groups = divide_up(columns, group);
  const size_t width = scheme == Scheme::kInt4 ? columns / 2 : columns;
  // Not from the arena, which would keep the memory for ever.
  const auto codes = wrap<uint8_t>(allocate(count * width), {count, width});
  const auto scales = wrap<float>(allocate(count * groups * sizeof(float)), {count, groups});
  const auto zeros = wrap<uint8_t>(allocate(count * groups), {count, groups});
  const RoundArgs args{as_bytes(rows_of(source, "a weight", {rows, columns * size})),
                       element,
                       scheme,
                       columns,
                       group,
                       rows_of(codes),
                       rows_of(scales),
                       rows_of(zeros),
                       cpu.split(rows, columns)};
  const size_t scratch = groups * round_up(group, kPanel) * (sizeof(float) + 1);
  cpu.dispatch(args, args.rows.parts, scratch);
  return std::tuple(codes, scales, zeros);
}

}  // namespace

Matrix::Matrix(const Format& format, int experts, int rows, int columns)
    : Format(format), experts(experts), rows(rows), columns(columns) {
  panels = round_up((gated ? 2 : 1) * divide_up(outputs(), kPanel), kStripPanels);
  blocks = divide_up(columns, block);
  offsets_at = kPanel * bytes(scales);
  zeros_at = offsets_at + (has_offsets && scales != Scales::kNibbles) * offsets_at;
  codes_at = zeros_at + has_zeros * kPanel;
  block_bytes = codes_at + kPanel * block * bits(codes) / 8;
  outer_shift = std::countr_zero(static_cast<unsigned>(kSuperGroup / block));
  const bool two_level = scales == Scales::kTwoLevel || scales == Scales::kNibbles;
  outer_bytes = two_level * (1 + has_offsets) * kPanel * 2;
  if (scales >= Scales::kFloat8) outer_shift = 24, outer_bytes = kLine;  // one for all blocks
  if (codes == Codes::kLattice) block_bytes = lattice.lines(block) * kLine >> outer_shift;
  bias_at = block_at(blocks - 1) + block_bytes;
  panel_bytes = bias_at + has_bias * kPanel * sizeof(float);
  panel_bytes += -panel_bytes % kLine;
  // Panels are read side by side. A whole number of pages apart, they would share cache sets.
  if (panel_bytes % 1024 == 0) panel_bytes += kLine;
}

void bind_weights(nb::module_& module, nb::class_<Cpu>& cpu) {
  nb::enum_<Codes>(module, "Codes")
      .value("float32", Codes::kFloat32)
      .value("float16", Codes::kFloat16)
      .value("bfloat16", Codes::kBFloat16)
      .value("float8", Codes::kFloat8)
      .value("int2", Codes::kInt2)
      .value("int3", Codes::kInt3)
      .value("int4", Codes::kInt4)
      .value("int5", Codes::kInt5)
      .value("int6", Codes::kInt6)
      .value("int8", Codes::kInt8)
      .value("table4", Codes::kTable4)
      .value("fp4", Codes::kFp4)
      .value("lattice", Codes::kLattice);
  nb::enum_<Scales>(module, "Scales")
      .value("none", Scales::kNone)
      .value("float32", Scales::kFloat32)
      .value("float16", Scales::kFloat16)
      .value("two_level", Scales::kTwoLevel)
      .value("nibbles", Scales::kNibbles)
      .value("exponent", Scales::kExponent)
      .value("float8", Scales::kFloat8)
      .value("integers", Scales::kIntegers);
  nb::enum_<Field>(module, "Field")
      .value("codes", Field::kCodes)
      .value("scales", Field::kScales)
      .value("offsets", Field::kOffsets)
      .value("zeros", Field::kZeros)
      .value("outer_scales", Field::kOuterScales)
      .value("outer_offsets", Field::kOuterOffsets)
      .value("bias", Field::kBias);
  nb::enum_<Scheme>(module, "Scheme")
      .value("int4", Scheme::kInt4)
      .value("int8", Scheme::kInt8)
      .value("fp8", Scheme::kFloat8);

  nb::class_<OwnedMatrix>(module, "Matrix")
      .def_prop_ro("experts", [](const OwnedMatrix& m) { return m.layout.experts; })
      .def_prop_ro("rows", [](const OwnedMatrix& m) { return m.layout.rows; })
      .def_prop_ro("columns", [](const OwnedMatrix& m) { return m.layout.columns; })
      .def_prop_ro("nbytes", [](const OwnedMatrix& m) { return m.layout.size_bytes(); })
      .def_prop_ro("codes", [](const OwnedMatrix& m) { return m.layout.codes; })
      .def_prop_ro("has_bias", [](const OwnedMatrix& m) { return m.layout.has_bias; })
      .def("bytes", panels_of)
      .def("expert", expert_of, "index"_a)
      .def("set_bytes", set_bytes, "bytes"_as_is)
      .def("set_input_scales", set_input_scales, "scales"_as_is)
      .def("set_input_order", set_input_order, "order"_as_is);

  cpu.def("new_matrix", new_matrix, "experts"_a, "rows"_a, "columns"_a, "codes"_a, "scales"_a,
          "block"_a, "zero"_a, "has_zeros"_a, "has_offsets"_a, "has_bias"_a, "gated"_a,
          "levels"_as_is, "grid"_as_is, "run"_a, "sign_span"_a)
      .def("pack", pack_field, "matrix"_a, "expert"_a, "first_row"_a, "field"_a, "source"_as_is)
      .def("reallocate_float32", reallocate_float32, "matrix"_a)
      .def("round_weights", round_weights, "source"_as_is, "element"_a, "scheme"_a, "group"_a);
}

}  // namespace whimbrel

#endif
