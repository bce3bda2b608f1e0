// Reads a packed matrix, one vector of channels at a time. `lane` is the first of those channels.
#pragma once

#include "ops/linear.h"
#include "simd/shorts.h"

namespace whimbrel::WHIMBREL_ISA {

constexpr int kPanelVectors = kPanel / kLanes;

// Integer codes are read in *units* of several *steps* of four inputs.
constexpr int unit_steps(Codes codes) { return codes == Codes::kInt4 ? 8 : 4; }
constexpr int unit_bytes(Codes codes) { return unit_steps(codes) * 4 * kPanel * bits(codes) / 8; }

// Moves bit `from` of each lane to bit `to`, and the others along with it.
WHIMBREL_INLINE Words move_bits(Words x, int from, int to) {
  return from < to ? x << (to - from) : x >> (from - to);
}

// The unsigned codes of one step, a byte each. Those of a table have been looked up.
template <Codes C>
WHIMBREL_INLINE Words read_codes(const Format& format, const std::byte* unit, int lane, int step) {
  const auto line = [&](int index) { return load<Words>(unit + index * kLine + lane * 4); };
  if constexpr (C == Codes::kInt8) return line(step);
  constexpr int kLow = bits(C) < 4 ? 2 : 4;
  constexpr uint32_t kOnes = 0x01010101;
  const Words low = line(step * kLow / 8) >> step * kLow % 8 & ((1 << kLow) - 1) * kOnes;
  if constexpr (C == Codes::kInt6) return low | (move_bits(line(2), 2 * step, 4) & 0x30 * kOnes);
  if constexpr (bits(C) % 2) {
    // Half a line has a nibble for each byte, in the order 0, 2, 1, 3.
    const Words half = load_unsigned_shorts(unit + kLow / 2 * kLine + lane * 2);
    return low | (move_bits(half | half << 12, step, kLow) & kOnes << kLow);
  }
  static constexpr uint8_t kFp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  if constexpr (C == Codes::kFp4) return look_up_bytes(kFp4, low);
  return C == Codes::kTable4 ? look_up_bytes(format.levels, low) : low;
}

// The float weights of one input of a block. FP8 ones are still to be scaled.
template <Codes C>
WHIMBREL_INLINE Floats read_floats(const std::byte* codes, int lane, int input) {
  const int index = input * kPanel + lane;
  if constexpr (C == Codes::kFloat32) return load(codes + index * 4);
  if constexpr (C == Codes::kFloat16) return widen_halves(load<Halves>(codes + index * 2));
  if constexpr (C == Codes::kFloat8) return widen_float8(codes + index);
  const auto pairs = load<Words>(codes + input / 2 * kLine + lane * 4);
  return input % 2 ? high_bfloats(pairs) : low_bfloats(pairs);
}

// A block's `Scales::kIntegers`, each in the low half of its lane.
struct IntegerFactors {
  Words scales, offsets;
};

// One block of one panel.
struct Block {
  const Matrix& matrix;
  const std::byte *data, *outer;

  WHIMBREL_INLINE Block(const Matrix& m, const std::byte* panel, int index)
      : matrix(m), data(panel + m.block_at(index)), outer(panel + m.outer_at(index)) {}

  // Moves on from block `index` to the next.
  WHIMBREL_INLINE void advance(int index) {
    data += matrix.block_bytes;
    if ((index + 1) & ((1 << matrix.outer_shift) - 1)) return;
    outer = data;
    data += matrix.outer_bytes;
  }

  WHIMBREL_INLINE const std::byte* codes() const { return data + matrix.codes_at; }
  WHIMBREL_INLINE Floats scales(int lane) const { return factors(data, outer, lane); }
  WHIMBREL_INLINE Floats offsets(int lane) const {
    if (matrix.scales == Scales::kNibbles) {
      return times_outer(load_unsigned_bytes(data + lane) >> 4, outer + kLine / 2, lane);
    }
    return factors(data + matrix.offsets_at, outer + !matrix.has_integer_sums() * kLine / 2, lane);
  }
  WHIMBREL_INLINE IntegerFactors integer_factors(int lane) const {
    return {Words(load_unsigned_bytes(data + lane)),
            Words(load_signed_bytes(data + kPanel + lane)) & 0xffff};
  }
  WHIMBREL_INLINE Ints zeros(int lane) const {
    if (!matrix.has_zeros) return splat(matrix.zero);
    return load_unsigned_bytes(data + matrix.zeros_at + lane);
  }

 private:
  WHIMBREL_INLINE static Floats times_outer(Ints inner, const std::byte* outer_at, int lane) {
    return to_floats(inner) * widen_halves(load<Halves>(outer_at + lane * 2));
  }

  WHIMBREL_INLINE Floats factors(const std::byte* at, const std::byte* outer_at, int lane) const {
    if (matrix.scales == Scales::kFloat16) [[likely]] {
      return widen_halves(load<Halves>(at + lane * 2));
    }
    if (matrix.scales == Scales::kTwoLevel) {
      return times_outer(load_signed_bytes(at + lane), outer_at, lane);
    }
    if (matrix.scales == Scales::kFloat32) return load(at + lane * 4);
    if (matrix.scales == Scales::kNibbles) {
      return times_outer(load_unsigned_bytes(at + lane) & 15, outer_at, lane);
    }
    if (matrix.has_integer_sums()) {
      return to_floats(load_signed_bytes(at + lane)) * load(outer_at + lane * 4);
    }
    // The rest scale FP4, whose levels are doubled.
    if (matrix.scales == Scales::kFloat8) {
      return widen_float8(at + lane) * (kFloat8Shrink / 2) * load(outer_at + lane * 4);
    }
    return cast_bits<Floats>(load_unsigned_bytes(at + lane) << 23) * 0.5f;
  }
};

// Any but a lattice, which is first turned into kTable4.
template <class Body>
WHIMBREL_INLINE void with_integer_codes(Codes codes, Body body) {
  with_one_of<Codes::kInt4, Codes::kInt8, Codes::kInt6, Codes::kFp4, Codes::kTable4, Codes::kInt5,
              Codes::kInt3, Codes::kInt2>(codes, body);
}

template <class Body>
WHIMBREL_INLINE void with_float_codes(Codes codes, Body body) {
  with_one_of<Codes::kBFloat16, Codes::kFloat32, Codes::kFloat16, Codes::kFloat8>(codes, body);
}

// Writes a block of any format but a lattice as floats `[input][16]`.
void dequantize(const Block& block, float* out);

// One super-group of some panels of a lattice, as a matrix of kTable4 codes.
class LatticeCodes {
 public:
  explicit LatticeCodes(const Matrix& lattice);

  // Looks up super-group `group` of a panel of the lattice, and makes it panel `index` here.
  void read(const std::byte* panel, int group, int index);
  const Matrix& matrix() const { return matrix_; }

 private:
  static constexpr int kPanelBytes = kSuperGroup / 16 * 3 * kLine + kLine;  // at most

  const Matrix& source_;
  Matrix matrix_;
  alignas(kLine) std::byte data_[kStripPanels * kPanelBytes];
};

}  // namespace whimbrel::WHIMBREL_ISA
