// The few operations that need an intrinsic. Each has a plain form, which says what it does and
// serves the portable ISA and the emulated builds.
#pragma once

#include "simd/vectors.h"

#if !defined(WHIMBREL_EMULATED) && (defined(WHIMBREL_AVX512) || defined(WHIMBREL_AVX2))
// GCC 12 warns about the placeholders in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#ifdef WHIMBREL_AVX512
#define WHIMBREL_X86(name) _mm512_##name
#else
#define WHIMBREL_X86(name) _mm256_##name
#endif
#elif defined(__aarch64__) && !defined(WHIMBREL_EMULATED)
#include <arm_neon.h>
#define WHIMBREL_ARM
#endif

namespace whimbrel::WHIMBREL_ISA {

using Shorts = Vector<int16_t, 2 * kLanes>;
using Pairs = Vector<uint16_t, 2 * kLanes>;  // unlike Shorts, these may wrap
using SignedBytes = Vector<int8_t, 4 * kLanes>;
using UnsignedBytes = Vector<uint8_t, 4 * kLanes>;
using Halves = Vector<uint16_t>;

#ifdef WHIMBREL_X86
using Raw = Vector<long long, kLanes / 2>;
using HalfRaw = Vector<long long, kLanes / 4>;

// Loads one byte for each lane.
WHIMBREL_INLINE __m128i load_lane_bytes(const void* at) {
  const auto* bytes = static_cast<const __m128i*>(at);
  return kLanes == 16 ? _mm_loadu_si128(bytes) : _mm_loadl_epi64(bytes);
}
#endif

// a * b + c, rounded once where the ISA has FMA.
WHIMBREL_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(WHIMBREL_X86)
  return WHIMBREL_X86(fmadd_ps)(a, b, c);
#elif defined(WHIMBREL_ARM)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Whether a comparison holds in any lane.
WHIMBREL_INLINE bool any(Ints mask) {
#if defined(WHIMBREL_X86) && defined(WHIMBREL_AVX512)
  return _mm512_movepi32_mask(Raw(mask));
#elif defined(WHIMBREL_X86)
  return _mm256_movemask_epi8(Raw(mask));
#else
  return reduce(mask, [](Ints a, Ints b) { return a | b; })[0];
#endif
}

// Rounds to the nearest integer, ties to even. Only for magnitudes below 2^22.
WHIMBREL_INLINE Ints round_to_ints(Floats x) {
#ifdef WHIMBREL_X86
  return Ints(WHIMBREL_X86(cvtps_epi32)(x));
#else
  return Ints(cast_bits<Words>(x + 0x1.8p23f) - 0x4b400000);
#endif
}

WHIMBREL_INLINE Ints load_unsigned_bytes(const void* at) {
#ifdef WHIMBREL_X86
  return Ints(WHIMBREL_X86(cvtepu8_epi32)(load_lane_bytes(at)));
#else
  return __builtin_convertvector(load<Vector<uint8_t>>(at), Ints);
#endif
}

WHIMBREL_INLINE Ints load_signed_bytes(const void* at) {
#ifdef WHIMBREL_X86
  return Ints(WHIMBREL_X86(cvtepi8_epi32)(load_lane_bytes(at)));
#else
  return __builtin_convertvector(load<Vector<int8_t>>(at), Ints);
#endif
}

// Loads signed bytes as 16-bit lanes.
WHIMBREL_INLINE Vector<int16_t> load_bytes_as_shorts(const void* at) {
#if defined(WHIMBREL_X86) && defined(WHIMBREL_AVX512)
  return Vector<int16_t>(_mm256_cvtepi8_epi16(load_lane_bytes(at)));
#elif defined(WHIMBREL_X86)
  return Vector<int16_t>(_mm_cvtepi8_epi16(load_lane_bytes(at)));
#else
  return __builtin_convertvector(load<Vector<int8_t>>(at), Vector<int16_t>);
#endif
}

// The low byte of each lane.
WHIMBREL_INLINE Vector<uint8_t> narrow_to_bytes(Ints x) {
#if defined(WHIMBREL_X86) && defined(WHIMBREL_AVX512)
  return Vector<uint8_t>(_mm512_cvtepi32_epi8(Raw(x)));
#elif defined(WHIMBREL_X86)
  const __m256i halves = _mm256_shuffle_epi8(Raw(x), _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
  return cast_bits<Vector<uint8_t>>(_mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high)));
#else
  return __builtin_convertvector(x, Vector<uint8_t>);
#endif
}

WHIMBREL_INLINE Floats widen_halves(Halves x) {
#if defined(WHIMBREL_X86)
  return WHIMBREL_X86(cvtph_ps)(HalfRaw(x));
#elif defined(WHIMBREL_ARM)
  return vcvt_f32_f16(cast_bits<float16x4_t>(x));
#else
  const Ints bits = __builtin_convertvector(x, Ints), size = bits & 0x7fff;
  const Ints normal = (size << 13) + (size >= 0x7c00 ? splat(224 << 23) : splat(112 << 23));
  const Floats value = size < 0x400 ? to_floats(size) * 0x1p-24f : cast_bits<Floats>(normal);
  return bits == size ? value : -value;
#endif
}

// Rounds to float16, ties to even. `x` must be within float16's range.
WHIMBREL_INLINE Halves narrow_to_halves(Floats x) {
#if defined(WHIMBREL_X86)
  return Halves(WHIMBREL_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(WHIMBREL_ARM)
  return cast_bits<Halves>(vcvt_f16_f32(x));
#else
  const Words size = cast_bits<Words>(abs(x)), sign = cast_bits<Words>(x) >> 16 & 0x8000;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words small = Words(round_to_ints(abs(x) * 0x1p24f));
  return __builtin_convertvector((abs(x) < 0x1p-14f ? small : normal) | sign, Halves);
#endif
}

// `table[index]` for each byte, with indices below 16.
WHIMBREL_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
#if defined(WHIMBREL_X86) && defined(WHIMBREL_AVX512)
  return Words(_mm512_shuffle_epi8(
      _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))),
      Raw(indices)));
#elif defined(WHIMBREL_X86)
  return Words(_mm256_shuffle_epi8(
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))),
      Raw(indices)));
#elif defined(WHIMBREL_ARM)
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
#else
  auto bytes = UnsignedBytes(indices);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
#endif
}

// vpmaddwd: in each 32-bit lane, the dot product of two pairs of 16-bit integers.
WHIMBREL_INLINE Ints dot_shorts(Words a, Words b) {
#ifdef WHIMBREL_X86
  return Ints(WHIMBREL_X86(madd_epi16)(Raw(a), Raw(b)));
#else
  return (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

#if defined(WHIMBREL_VNNI)

// vpdpbusd: adds to each lane the dot product of four unsigned and four signed bytes.
WHIMBREL_INLINE Ints dot_bytes(Ints sums, Words unsigned_bytes, Words signed_bytes) {
#if defined(WHIMBREL_X86) && defined(WHIMBREL_AVX512)
  // GCC's intrinsic copies the sums to another register and back at every use.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
#elif defined(WHIMBREL_X86)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sums += Ints(unsigned_bytes >> shift & 255) * (Ints(signed_bytes << (24 - shift)) >> 24);
  }
#endif
  return sums;
}

#elif defined(WHIMBREL_AVX2)

// vpmaddubsw: in each 16-bit lane, the dot product of two unsigned and two signed bytes, saturated.
WHIMBREL_INLINE Shorts dot_byte_pairs(Words unsigned_bytes, Words signed_bytes) {
#ifdef WHIMBREL_X86
  return Shorts(_mm256_maddubs_epi16(Raw(unsigned_bytes), Raw(signed_bytes)));
#else
  const auto a = UnsignedBytes(unsigned_bytes);
  const auto b = SignedBytes(signed_bytes);
  Shorts sums{};
  for (int i = 0; i < 2 * kLanes; ++i) {
    sums[i] = max(-32768, min(32767, a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]));
  }
  return sums;
#endif
}

// Adds `dot_byte_pairs` of two vectors with the same four activations to a sum each, wrapping.
WHIMBREL_INLINE void add_byte_pairs(Pairs (&sums)[2], const Words (&codes)[2], const void* four) {
#ifdef WHIMBREL_X86
  // A tile needs all 16 registers, and with intrinsics GCC keeps half of its sums in memory.
  Words first, second;
  asm("vpbroadcastd %[four], %[second]\n"
      "vpmaddubsw %[second], %[a], %[first]\n"
      "vpmaddubsw %[second], %[b], %[second]\n"
      "vpaddw %[first], %[low], %[low]\n"
      "vpaddw %[second], %[high], %[high]"
      : [low] "+x"(sums[0]), [high] "+x"(sums[1]), [first] "=&x"(first), [second] "=&x"(second)
      : [a] "x"(codes[0]), [b] "x"(codes[1]), [four] "m"(*static_cast<const char (*)[4]>(four)));
#else
  for (int v = 0; v < 2; ++v)
    sums[v] += Pairs(dot_byte_pairs(codes[v], splat(load<uint32_t>(four))));
#endif
}

// vpsignb: each byte of `x`, times the sign of the byte of `signs`.
WHIMBREL_INLINE Words apply_signs(Words x, Words signs) {
#ifdef WHIMBREL_X86
  return Words(_mm256_sign_epi8(Raw(x), Raw(signs)));
#else
  const auto bytes = UnsignedBytes(x), none = UnsignedBytes{};
  return Words(SignedBytes(signs) < 0 ? -bytes : SignedBytes(signs) > 0 ? bytes : none);
#endif
}

#else

// sdot: adds to each lane the dot product of two sets of four signed bytes.
WHIMBREL_INLINE Ints dot_signed_bytes(Ints sums, Words a, Words b) {
#ifdef WHIMBREL_NEON
  return vdotq_s32(sums, int8x16_t(a), int8x16_t(b));
#else
  // Activations are never -128, so two products fit in 16 bits.
  const Shorts even = (Shorts(Pairs(a) << 8) >> 8) * (Shorts(Pairs(b) << 8) >> 8);
  const auto pairs = Words(even + (Shorts(a) >> 8) * (Shorts(b) >> 8));
  return sums + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
#endif
}

#endif

}  // namespace whimbrel::WHIMBREL_ISA
