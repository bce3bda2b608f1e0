// The vector types of the ISA being compiled, and the operations that need no intrinsics.
//
// Everything in this folder is compiled once for each ISA, into the namespace WHIMBREL_ISA, with
// the feature macros that CMakeLists.txt gives it.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/basics.h"

#define WHIMBREL_INLINE [[gnu::always_inline]] inline

// Tiles are arrays that must stay in registers, so the loops over them must be fully unrolled. Test
// builds skip that, to compile faster.
#if defined(WHIMBREL_EMULATED) || defined(__SANITIZE_ADDRESS__)
#define WHIMBREL_UNROLL
#else
#define WHIMBREL_UNROLL _Pragma("GCC unroll 16")
#endif

namespace whimbrel::WHIMBREL_ISA {

#if defined(WHIMBREL_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(WHIMBREL_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <class T, int Count>
struct VectorOf {
  typedef T Type [[gnu::vector_size(sizeof(T) * Count)]];
};
template <class T, int Count = kLanes>
using Vector = typename VectorOf<T, Count>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;

// Storage types. They are distinct so that functions can be overloaded on them.
struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};
struct Float8 {
  uint8_t bits;
};

constexpr float kInfinity = __builtin_inff();

template <class To, class From>
WHIMBREL_INLINE To cast_bits(From value) {
  return __builtin_bit_cast(To, value);
}

// For unaligned access. Unlike memcpy it keeps the type, so a loaded sum can stay in its register.
template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V value;
};

template <class V = Floats>
WHIMBREL_INLINE V load(const void* at) {
  return static_cast<const Unaligned<V>*>(at)->value;
}

template <class V>
WHIMBREL_INLINE void store(void* at, V value) {
  static_cast<Unaligned<V>*>(at)->value = value;
}

template <class T>
WHIMBREL_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// Loads the first `count` lanes, as at the end of a row. The others are `fill`, and read no memory.
template <class T>
WHIMBREL_INLINE Vector<T> load_first(const T* at, int count, T fill = 0) {
  if (count >= kLanes) [[likely]] {
    return load<Vector<T>>(at);
  }
  T lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? at[i] : fill;
  return load<Vector<T>>(lanes);
}

template <class V>
WHIMBREL_INLINE void store_first(void* at, int count, V value) {
  if (count >= kLanes) [[likely]] {
    return store(at, value);
  }
  const V lanes = value;
  if (count > 0) std::memcpy(at, &lanes, static_cast<unsigned>(count) % kLanes * sizeof value[0]);
}

WHIMBREL_INLINE Ints lane_indices() {
  constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices);
}

WHIMBREL_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
WHIMBREL_INLINE Floats abs(Floats x) { return cast_bits<Floats>(cast_bits<Ints>(x) & 0x7fffffff); }

template <class V>
WHIMBREL_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
WHIMBREL_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <int Distance, class V, int... Lane>
WHIMBREL_INLINE V swap_lanes(V x, std::integer_sequence<int, Lane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

template <int Distance, class V>
WHIMBREL_INLINE V swap_lanes(V x) {
  return swap_lanes<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

// Combines all lanes, and leaves the result in every lane.
template <int Distance = kLanes / 2, class V, class Combine>
WHIMBREL_INLINE V reduce(V x, Combine combine) {
  x = combine(x, swap_lanes<Distance>(x));
  if constexpr (Distance > 1) x = reduce<Distance / 2>(x, combine);
  return x;
}

template <class V>
WHIMBREL_INLINE V sum_lanes(V x) {
  return reduce(x, [](V a, V b) { return a + b; });
}
template <class V>
WHIMBREL_INLINE V max_lanes(V x) {
  return reduce(x, [](V a, V b) { return max(a, b); });
}

template <int Level = 1>
WHIMBREL_INLINE void prefetch(const void* base, ptrdiff_t offset) {
  // In integers, because the address may be past the end of its array.
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - Level);
}

// How to prefetch weights and the KV cache, which come from main memory and are read once. L2 can
// have more misses in flight than L1: on Zen 4, started early, it reads a quarter faster.
constexpr int kStreamLevel = kLanes == 16 ? 2 : 1;
constexpr int kStreamAhead = (kStreamLevel == 2 ? 24 : 8) * kLine;

WHIMBREL_INLINE void prefetch_stream(const void* base, ptrdiff_t offset) {
  prefetch<kStreamLevel>(base, offset);
}

template <auto Value>
using Constant = std::integral_constant<decltype(Value), Value>;

// Calls `body` with `count`, from 1 to `Max`, as a compile-time constant.
template <int Max, class Body>
WHIMBREL_INLINE void with_count(int count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, body);
  }
  body(Constant<Max>{});
}

// Calls `body` with `value`, which is one of `First, Rest...`, as a compile-time constant.
template <auto First, auto... Rest, class Body>
WHIMBREL_INLINE void with_one_of(decltype(First) value, Body body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (value != First) return with_one_of<Rest...>(value, body);
  }
  body(Constant<First>{});
}

// Cuts `rows` into the fewest tiles of at most `Max`, evenly, and calls `body(first row, size)`.
template <int Max, class Body>
WHIMBREL_INLINE void for_row_tiles(int rows, Body body) {
  const int tiles = divide_up(rows, Max), small = rows / tiles, large = rows % tiles;
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int size = small + (tile < large);
    with_count<Max>(size, [&](auto constant) { body(row, constant); });
    row += size;
  }
}

// Calls `body` with a value of the storage type for `element`.
template <class Body>
WHIMBREL_INLINE void with_element(Element element, Body body) {
  if (element == Element::kFloat32) return body(float{});
  if (element == Element::kFloat16) return body(Half{});
  body(BFloat{});
}

template <class Body>
WHIMBREL_INLINE void with_cache_element(Element element, Body body) {
  if (element == Element::kFloat8) return body(Float8{});
  with_element(element, body);
}

}  // namespace whimbrel::WHIMBREL_ISA
