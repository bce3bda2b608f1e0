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

// Replaces `Count` indices by their entries in a table, with a load for each.
template <int Count>
WHIMBREL_INLINE void load_shorts(const uint16_t* table, uint16_t* indices) {
  WHIMBREL_UNROLL
  for (int i = 0; i < Count; i += 2) {
    const auto two = load<uint32_t>(indices + i);
    uint32_t entries = table[two & 0xffff] | uint32_t{table[two >> 16]} << 16;
    asm("" : "+r"(entries));  // left to itself, the compiler builds vectors, which is slower
    store(indices + i, entries);
  }
}

#if defined(WHIMBREL_X86) && defined(WHIMBREL_AVX512)
// Replaces 256 indices by their entries, with a permute for each 64 of the table's `size`. Each of
// those steps also calls `beside`.
WHIMBREL_INLINE void permute_shorts(const uint16_t* table, int size, uint16_t* indices,
                                    auto beside) {
  constexpr int kTogether = 8;
  Raw values[kTogether], parts[kTogether];
  WHIMBREL_UNROLL
  for (int i = 0; i < kTogether; ++i) {
    values[i] = load<Raw>(indices + 32 * i);
    parts[i] = Raw(Pairs(values[i]) >> 6);
  }
  Pairs part{};
  for (const uint16_t* at = table; at < table + size; at += 64, part += 1) {
    const Raw low = load<Raw>(at), high = load<Raw>(at + 32);
    WHIMBREL_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const __mmask32 is_here = _mm512_cmpeq_epi16_mask(parts[i], Raw(part));
      values[i] = _mm512_mask2_permutex2var_epi16(low, values[i], is_here, high);
    }
    beside();
  }
  WHIMBREL_UNROLL
  for (int i = 0; i < kTogether; ++i) store(indices + 32 * i, values[i]);
}
#endif

// Replaces `count` indices, a multiple of 512, by their entries in a table of `size`, a power of
// two from 64 on.
inline void look_up_shorts(const uint16_t* table, [[maybe_unused]] int size, int count,
                           uint16_t* indices) {
  uint16_t* const end = indices + count;
#if defined(WHIMBREL_X86) && defined(WHIMBREL_AVX512)
  // At this size permutes are as slow as loads. They use other units, so each then takes half.
  constexpr int kEven = 2048;
  for (; size < kEven && indices < end; indices += 256) permute_shorts(table, size, indices, [] {});
  while (size == kEven && indices < end) {
    uint16_t* const first = std::exchange(indices, indices + 256);
    permute_shorts(table, size, first,
                   [&] { load_shorts<8>(table, std::exchange(indices, indices + 8)); });
  }
#endif
  for (; indices < end; indices += 16) load_shorts<16>(table, indices);
}

}  // namespace whimbrel::WHIMBREL_ISA
