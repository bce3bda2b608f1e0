// Operations on 16-bit lanes. As in intrinsics.h, each has a plain form.
#pragma once

#include "simd/intrinsics.h"

namespace whimbrel::WHIMBREL_ISA {

WHIMBREL_INLINE Words load_unsigned_shorts(const void* at) {
#ifdef WHIMBREL_X86
  return Words(WHIMBREL_X86(cvtepu16_epi32)(load<HalfRaw>(at)));
#else
  return __builtin_convertvector(load<Halves>(at), Words);
#endif
}

// Replaces `count` indices, a multiple of 256, by their entries in a table of `size`, a multiple
// of 64.
inline void look_up_shorts(const uint16_t* table, [[maybe_unused]] int size, int count,
                           uint16_t* indices) {
#if defined(WHIMBREL_X86) && defined(WHIMBREL_AVX512)
  // A permute covers 64 entries. Past this many, a load for each index is faster.
  constexpr int kMostPermuted = 1024, kTogether = 8;
  for (; size <= kMostPermuted && count > 0; count -= 32 * kTogether, indices += 32 * kTogether) {
    Raw values[kTogether], parts[kTogether];
    WHIMBREL_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      values[i] = load<Raw>(indices + 32 * i);
      parts[i] = Raw(Pairs(values[i]) >> 6);
    }
    Pairs part{};
    for (const uint16_t* at = table; at < table + size; at += 64, part += 1) {
      WHIMBREL_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const __mmask32 is_here = _mm512_cmpeq_epi16_mask(parts[i], Raw(part));
        values[i] =
            _mm512_mask2_permutex2var_epi16(load<Raw>(at), values[i], is_here, load<Raw>(at + 32));
      }
    }
    WHIMBREL_UNROLL
    for (int i = 0; i < kTogether; ++i) store(indices + 32 * i, values[i]);
  }
#endif
  for (; count > 0; count -= 16, indices += 16) {
    WHIMBREL_UNROLL
    for (int i = 0; i < 16; ++i) {
      uint32_t entry = table[indices[i]];
      asm("" : "+r"(entry));  // left to itself, the compiler builds vectors, which is slower
      indices[i] = entry;
    }
  }
}

}  // namespace whimbrel::WHIMBREL_ISA
