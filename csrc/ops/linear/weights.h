// The packed layout of a weight matrix, which is the same for every ISA.
//
// A *panel* is 16 output channels. It is one contiguous stream of *blocks* along the inputs:
//
//   [outer scale] [outer offset]  every 256 inputs for two-level formats, or once
//   [scale] [offset] [zero]       16 of each, as far as the format has them
//   [codes]                       lines of 64 bytes, in which each channel owns a 32-bit lane
//
// and ends with its 16 biases, if any. A lane of integer codes holds four inputs in its four bytes
// (with 4 bits, four more in the high nibbles), which is what dot-product instructions and AMX
// tiles take, so no sum ever crosses lanes. BF16 lanes hold two inputs. Other floats are
// `[input][16]`. Codes of other widths come 16 inputs at a time: their low two or four bits, then
// a line with two more bits, or half a line with one more.
//
// A lattice has no blocks of its own. Its panel is these lines for every 256 inputs, each part a
// stream of fields along a channel's lanes, lowest bits first:
//
//   [outer scale]   a float
//   [scales]        4 bits `n` for each block, which mean `2n + 1`
//   [signs]         a bit for each line of codes; or a lane for each four lines, whose bit
//                   `4p + 3 - j` goes with nibble `p` of line `j`; or none
//   [indices]       into the grid. The even and the odd ones each have half of the lane.
#pragma once

#include "ops/family.h"

namespace whimbrel {

constexpr int kPanel = 16;          // output channels
constexpr int kStripPanels = 4;     // the panel count is a multiple of this
constexpr int kLargestBlock = 128;  // inputs
constexpr int kSuperGroup = 256;    // inputs that share an outer factor
constexpr int kRotatedBlock = 64;   // inputs that a rotation mixes

enum class Codes {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8,
  kInt2,
  kInt3,
  kInt4,
  kInt5,
  kInt6,
  kInt8,
  kTable4,   // four bits that choose one of the format's `levels`
  kFp4,      // the same, with FP4's levels. They are small, which makes AVX2's sums faster.
  kLattice,  // indices of runs of kTable4 codes
};

enum class Scales {
  kNone,
  kFloat32,
  kFloat16,
  kTwoLevel,  // an int8, times an outer float16
  kNibbles,   // the same with four unsigned bits; the offset has the byte's high four
  kExponent,
  kFloat8,  // times an outer float32
  // An int8 scale and offset that make each int4 code a signed byte, times an outer float32. Inputs
  // then have one scale for each row, so that a whole row's sum is an exact integer.
  kIntegers,
};

constexpr bool is_integer(Codes codes) { return codes >= Codes::kInt2; }

constexpr int bits(Codes codes) {
  constexpr int kBits[] = {32, 16, 16, 8, 2, 3, 4, 5, 6, 8, 4, 4, 0};
  return kBits[static_cast<int>(codes)];
}

constexpr int bytes(Scales scales) {
  constexpr int kBytes[] = {0, 4, 2, 1, 1, 1, 1, 1};
  return kBytes[static_cast<int>(scales)];
}

// FP4's values, doubled, are integers from -12 to 12. They are looked up with this added.
constexpr int kFp4Zero = 12;

// The runs of codes that a lattice's indices stand for.
struct Lattice {
  int index_bits = 0;
  int run = 0;        // inputs to an index: 4 with codes of four bits, or 8 with codes of two
  int sign_span = 0;  // inputs to a sign, which becomes the top bit of their codes: 1, 8, or 0
  const uint16_t* grid = nullptr;  // 2^index_bits entries, their codes ordered as lattice.cpp says

  // The first line of each part of a super-group, and the number of its lines.
  static constexpr int kScalesAt = 1;
  int signs_at(int block) const { return kScalesAt + kSuperGroup / block / 8; }
  int indices_at(int block) const {
    return signs_at(block) + (sign_span ? kSuperGroup / 32 / sign_span : 0);
  }
  int lines(int block) const { return indices_at(block) + kSuperGroup / run * index_bits / 32; }
};

struct Format {
  Codes codes;
  Scales scales;
  int block;  // inputs
  int zero;   // of all channels, unless `has_zeros`
  bool has_zeros;
  bool has_offsets;  // stored like the scales
  bool has_bias;
  bool gated;  // panels of gate rows and of up rows alternate
  uint8_t levels[16] = {};
  Lattice lattice = {};

  bool has_integer_sums() const { return scales == Scales::kIntegers; }
};

// One matrix, or a stack of them for experts. Padding channels and inputs are zero.
struct Matrix : Format {
  Matrix(const Format& format, int experts, int rows, int columns);

  int outputs() const { return gated ? rows / 2 : rows; }
  size_t size_bytes() const { return panel_bytes * panels * experts; }

  std::byte* panel(int expert, int index) const {
    return data + (static_cast<size_t>(expert) * panels + index) * panel_bytes;
  }
  ptrdiff_t block_at(int index) const {
    return ptrdiff_t{index} * block_bytes + ((index >> outer_shift) + 1) * outer_bytes;
  }
  ptrdiff_t outer_at(int index) const {
    return block_at(index >> outer_shift << outer_shift) - outer_bytes;
  }

  int experts, rows, columns;
  int panels, blocks;
  int offsets_at, zeros_at, codes_at, block_bytes;  // within a block; the scales come first
  int outer_shift, outer_bytes;                     // log2 of the blocks in a super-group
  size_t bias_at, panel_bytes;
  std::byte* data = nullptr;
  const int32_t* input_order = nullptr;  // [experts, columns], if the columns are permuted
  // BF16 [experts, columns], if the matrix is rotated: its inputs are multiplied by these, and
  // then each block of them goes through `hadamard`.
  const uint16_t* input_scales = nullptr;
};

// A part of a matrix that is packed by a call of its own.
enum class Field { kCodes, kScales, kOffsets, kZeros, kOuterScales, kOuterOffsets, kBias };

enum class Scheme { kInt4, kInt8, kFloat8 };

// Quantises float weights as the reference back end does. Needs a row of floats, padded to whole
// groups and vectors, as scratch.
struct RoundArgs {
  Rows<const std::byte> source;
  Element element;
  Scheme scheme;
  int columns, group;
  Rows<uint8_t> codes;
  Rows<float> scales;  // for the integer schemes, values that float16 holds exactly
  Rows<uint8_t> zeros;
  Split rows;
};

#ifndef WHIMBREL_ISA
// A matrix together with the memory that it points to.
struct OwnedMatrix {
  Matrix layout;
  Buffer data;
  std::vector<int32_t> input_order;
  std::vector<uint16_t> grid;
  Buffer input_scales = {};
};

void bind_weights(nb::module_& module, nb::class_<Cpu>& cpu);
#endif

}  // namespace whimbrel
