// An exact sum of `(code - zero) * activation` for one vector of channels, on each kind of core.
#pragma once

#include "ops/linear/decode.h"

namespace whimbrel::WHIMBREL_ISA {

#if defined(WHIMBREL_VNNI)
constexpr bool kTakesUnsignedBytes = true;
#else
constexpr bool kTakesUnsignedBytes = false;
#endif

// Codes stay unsigned, and `zero * sum of activations` is subtracted once for each block.
template <Codes C>
class IntegerSum {
  // Without VNNI a full byte has to be signed, so 128 comes off both the codes and the zero.
  static constexpr bool kSigned =
      (C == Codes::kInt8 || C == Codes::kTable4) && !kTakesUnsignedBytes;

 public:
  WHIMBREL_INLINE static Words operand(Words codes) { return kSigned ? codes ^ 0x80808080 : codes; }

  WHIMBREL_INLINE void start(Ints zeros, const BlockStats& stats) {
    const Words low_half = kSigned ? Words(zeros - 128) & 0xffff : Words(zeros);
    total_ = dot_shorts(low_half, Words(splat(stats.minus_sum)));
  }

  // `inputs` holds the same four activations in every lane.
  WHIMBREL_INLINE void add(Words operand, Words inputs, [[maybe_unused]] int step) {
#if defined(WHIMBREL_VNNI)
    total_ = dot_bytes(total_, operand, inputs);
#elif defined(WHIMBREL_AVX2)
    // How many pairs of products fit in 16 bits before they have to be widened.
    constexpr int kSteps = kSigned ? 1 : C == Codes::kInt6 ? 2 : unit_steps(C);
    const Shorts pairs =
        kSigned ? dot_byte_pairs(apply_signs(operand, operand), apply_signs(inputs, operand))
                : dot_byte_pairs(operand, inputs);
    partial_ = step % kSteps ? partial_ + pairs : pairs;
    if (step % kSteps == kSteps - 1) total_ += dot_shorts(Words(partial_), splat(0x00010001u));
#ifdef WHIMBREL_X86
    // Keeps the additions in order: as a tree they need more registers than there are.
    if constexpr (kSteps > 1) asm("" : "+x"(partial_));
    if constexpr (kSteps == 1) asm("" : "+x"(total_));
#endif
#else
    total_ = dot_signed_bytes(total_, operand, inputs);
#endif
  }

  WHIMBREL_INLINE Ints total() const { return total_; }

 private:
  Ints total_{};
#if defined(WHIMBREL_AVX2) && !defined(WHIMBREL_VNNI)
  Shorts partial_{};
#endif
};

// Adds a block's exact sum to an output. Every integer GEMM applies this, then `add_offset`.
WHIMBREL_INLINE Floats add_scaled(Floats sums, Ints total, Floats scales, const BlockStats& stats) {
  return fma(to_floats(total), scales * stats.scale, sums);
}

// The same two steps with integer factors. The bits of `sums` and of the result are then integers.
WHIMBREL_INLINE Floats add_exactly(Floats sums, Ints total, const IntegerFactors& factors,
                                   const BlockStats& stats) {
  const auto shift = Words(dot_shorts(factors.offsets, Words(splat(stats.minus_sum))));
  return cast_bits<Floats>(cast_bits<Words>(sums) - shift + Words(total) * factors.scales);
}

WHIMBREL_INLINE Floats add_offset(Floats sums, Floats offsets, const BlockStats& stats) {
  return fma(offsets, splat(stats.scaled_sum), sums);
}

WHIMBREL_INLINE void add_offsets(float* sums, Floats offsets, const BlockStats* stats, int rows) {
  for (int row = 0; row < rows; ++row, sums += kPanel) {
    store(sums, add_offset(load(sums), offsets, stats[row]));
  }
}

}  // namespace whimbrel::WHIMBREL_ISA
