// Reads a packed matrix, one vector of channels at a time. `lane` is the first of those channels.
#pragma once

#include "ops/linear.h"

namespace whimbrel::WHIMBREL_ISA {

constexpr int kPanelVectors = kPanel / kLanes;

// Integer codes are read in *units* of several *steps* of four inputs.
constexpr int unit_steps(Codes codes) { return bits(codes) == 4 ? 8 : 4; }
constexpr int unit_bytes(Codes codes) { return unit_steps(codes) * 4 * kPanel * bits(codes) / 8; }

// The unsigned codes of one step, a byte each.
template <Codes C>
WHIMBREL_INLINE Words read_codes(const std::byte* unit, int lane, int step) {
  const auto line = [&](int index) { return load<Words>(unit + index * kLine + lane * 4); };
  if constexpr (C == Codes::kInt8) return line(step);
  const Words nibbles = line(step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
  if constexpr (C == Codes::kInt6) {
    const Words top = step < 2 ? line(2) << (4 - 2 * step) : line(2) >> (2 * step - 4);
    return nibbles | (top & 0x30303030);
  }
  static constexpr uint8_t kFp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  return C == Codes::kFp4 ? look_up_bytes(kFp4, nibbles) : nibbles;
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

// One block of one panel.
struct Block {
  const Matrix& matrix;
  const std::byte *data, *outer;

  WHIMBREL_INLINE Block(const Matrix& m, const std::byte* panel, int index)
      : matrix(m), data(panel + m.block_at(index)), outer(panel + m.outer_at(index)) {}

  WHIMBREL_INLINE const std::byte* codes() const { return data + matrix.codes_at; }
  WHIMBREL_INLINE Floats scales(int lane) const { return factors(data, outer, lane); }
  WHIMBREL_INLINE Floats offsets(int lane) const {
    return factors(data + matrix.offsets_at, outer + kLine / 2, lane);
  }
  WHIMBREL_INLINE Ints zeros(int lane) const {
    if (!matrix.has_zeros) return splat(matrix.zero);
    return load_unsigned_bytes(data + matrix.zeros_at + lane);
  }

 private:
  WHIMBREL_INLINE Floats factors(const std::byte* at, const std::byte* outer_at, int lane) const {
    if (matrix.scales == Scales::kFloat16) [[likely]] {
      return widen_halves(load<Halves>(at + lane * 2));
    }
    if (matrix.scales == Scales::kFloat32) return load(at + lane * 4);
    if (matrix.scales == Scales::kTwoLevel) {
      return to_floats(load_signed_bytes(at + lane)) *
             widen_halves(load<Halves>(outer_at + lane * 2));
    }
    return cast_bits<Floats>(load_unsigned_bytes(at + lane) << 23) * 0.5f;  // see kFp4Zero
  }
};

template <class Body>
WHIMBREL_INLINE void with_integer_codes(Codes codes, Body body) {
  with_one_of<Codes::kInt4, Codes::kInt8, Codes::kInt6, Codes::kFp4>(codes, body);
}

template <class Body>
WHIMBREL_INLINE void with_float_codes(Codes codes, Body body) {
  with_one_of<Codes::kBFloat16, Codes::kFloat32, Codes::kFloat16, Codes::kFloat8>(codes, body);
}

// Writes a block of any format as floats `[input][16]`.
void dequantize(const Block& block, float* out);

}  // namespace whimbrel::WHIMBREL_ISA
