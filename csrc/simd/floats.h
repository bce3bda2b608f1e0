// Conversions and elementary functions on vectors. A lane's result depends on that lane alone.
#pragma once

#include <initializer_list>

#include "simd/intrinsics.h"

namespace whimbrel::WHIMBREL_ISA {

constexpr float kLargestHalf = 65504.0f;
constexpr float kLargestFloat8 = 448.0f;

WHIMBREL_INLINE Floats clamp(Floats x, float low, float high) {
  return min(splat(high), max(splat(low), x));  // in this order, NaN passes through
}

// The larger of two magnitudes. As an integer a NaN is the largest, so unlike `max` this keeps it.
WHIMBREL_INLINE Floats larger(Floats a, Floats b) {
  return cast_bits<Floats>(max(cast_bits<Ints>(a), cast_bits<Ints>(b)));
}

WHIMBREL_INLINE Floats widen(const float* at) { return load(at); }
WHIMBREL_INLINE Floats widen(const Half* at) { return widen_halves(load<Halves>(at)); }
WHIMBREL_INLINE Floats widen(const BFloat* at) {
  return cast_bits<Floats>(__builtin_convertvector(load<Halves>(at), Words) << 16);
}

// The low or the high BF16 of each 32-bit lane.
WHIMBREL_INLINE Floats low_bfloats(Words pairs) { return cast_bits<Floats>(pairs << 16); }
WHIMBREL_INLINE Floats high_bfloats(Words pairs) { return cast_bits<Floats>(pairs & 0xffff0000); }

#ifdef WHIMBREL_AVX512
// vdpbf16ps: adds to each lane the products of two pairs of BF16. Not every AVX-512 core has it.
WHIMBREL_INLINE Floats dot_bfloats(Floats sums, Words a, Words b) {
#ifdef WHIMBREL_X86
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return sums + high_bfloats(a) * high_bfloats(b) + low_bfloats(a) * low_bfloats(b);
#endif
}
#endif

WHIMBREL_INLINE Floats narrow(Floats x, float) { return x; }
// A value too large for float16 becomes NaN, which reaches the logits and fails the request. An
// infinite key could drop out of a softmax unnoticed.
WHIMBREL_INLINE Halves narrow(Floats x, Half) {
  return narrow_to_halves(abs(x) <= kLargestHalf ? x : splat(__builtin_nanf("")));
}
WHIMBREL_INLINE Halves narrow(Floats x, BFloat) {
  const auto bits = cast_bits<Words>(x);
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
}

// Loads FP8 (e4m3) values, divided by `kFloat8Shrink`: their bits are shifted into a float16.
constexpr float kFloat8Shrink = 256.0f;
WHIMBREL_INLINE Floats widen_float8(const void* at) {
  return widen_halves(Halves(load_bytes_as_shorts(at)) << 7 & 0xbf80);
}

// Converts to FP8 (e4m3) codes. Saturates, and rounds ties to even.
WHIMBREL_INLINE Ints to_float8(Floats x) {
  const Floats size = min(abs(x), splat(kLargestFloat8));
  const auto bits = cast_bits<Ints>(size);
  const Ints normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return (size < 0x1p-6f ? round_to_ints(size * 0x1p9f) : normal) |
         (cast_bits<Ints>(x) >> 24 & 128);
}
WHIMBREL_INLINE Vector<uint8_t> narrow(Floats x, Float8) { return narrow_to_bytes(to_float8(x)); }

// e^x. It is exactly 0 below -60, since denormal products are slow, and saturates above 80.
WHIMBREL_INLINE Floats exp(Floats x) {
  const Floats bounded = clamp(x, -60.0f, 80.0f);
  const Floats shifted = fma(bounded, splat(1.44269504f), splat(0x1.8p23f + 127));
  const Floats twos = shifted - (0x1.8p23f + 127);
  const Floats r = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 720);
  WHIMBREL_UNROLL
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return x < -60.0f ? Floats{} : series * cast_bits<Floats>(cast_bits<Words>(shifted) << 23);
}

// ln x, for positive, normal `x`. Accurate near 1 too: ln m = 2 atanh((m - 1) / (m + 1)).
WHIMBREL_INLINE Floats log(Floats x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Ints twos = (cast_bits<Ints>(x) - kRootHalf) >> 23;
  const auto m = cast_bits<Floats>(cast_bits<Words>(x) - (Words(twos) << 23));
  const Floats t = (m - 1.0f) / (m + 1.0f);
  Floats series = splat(2.0f / 9);
  WHIMBREL_UNROLL
  for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, t * t, splat(term));
  return fma(to_floats(twos), splat(0.693147181f), series * t);
}

WHIMBREL_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

// `cap * tanh(x / cap)`.
WHIMBREL_INLINE Floats soft_cap(Floats x, float cap) {
  return cap - 2 * cap / (exp(x * (2 / cap)) + 1.0f);
}

}  // namespace whimbrel::WHIMBREL_ISA
