// The product of many heads with keys that they all share; see ops/mla.h.
//
// Heads come in *groups* of one or two vectors. Queries are `[group][value][head]`, and widened
// keys `[slab][key][value]`, so that every stride in an inner loop is a constant.
#pragma once

#include "ops/mla.h"

namespace whimbrel::WHIMBREL_ISA {

constexpr int kKeyTile = kRegisters == 32 ? 12 : 6;
constexpr int kSlabFloats = kKeysAtOnce * kSlab;

template <int Vectors, int Height>
struct HeadTile {
  static constexpr int kHeads = Vectors * kLanes;
  Floats sums[Height][Vectors] = {};

  // Adds `scalars[row * RowStep + i * Step] * heads[i]` for each i below `count`.
  template <int RowStep, int Step>
  WHIMBREL_INLINE void add(const float* scalars, const float* heads, int count) {
    for (int i = 0; i < count; ++i, scalars += Step, heads += kHeads) {
      Floats own[Vectors];
      WHIMBREL_UNROLL
      for (int v = 0; v < Vectors; ++v) own[v] = load(heads + v * kLanes);
      WHIMBREL_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Floats factor = splat(scalars[r * RowStep]);
        WHIMBREL_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(own[v], factor, sums[r][v]);
      }
    }
  }

  // The dot products of a group's queries with the keys from `first`.
  WHIMBREL_INLINE void score(const float* keys, int first, const float* queries, int width) {
    keys += first * kSlab;
    for (int i = 0; i < width; i += kSlab, keys += kSlabFloats) {
      add<kSlab, 1>(keys, queries + i * kHeads, kSlab);
    }
  }

  // Calls `body(sum, row, vector)`.
  template <class Body>
  WHIMBREL_INLINE void each(Body body) {
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) {
      WHIMBREL_UNROLL
      for (int v = 0; v < Vectors; ++v) body(sums[r][v], r, v);
    }
  }
};

// Calls `body` with the number of vectors in a group, as a compile-time constant.
template <class Body>
WHIMBREL_INLINE void with_group_for(int heads, Body body) {
  with_count<2>(heads > kLanes ? 2 : 1, body);
}

// Copies a widened key into `keys`. `width` is a whole number of slabs.
WHIMBREL_INLINE void put_key(const float* key, int width, int index, float* keys) {
  for (int i = 0; i < width; i += kLanes) {
    store(keys + i / kSlab * kSlabFloats + index * kSlab + i % kSlab, load(key + i));
  }
}

// Converts `count` elements to float32, and writes zeros up to the end of the last vector.
template <class T>
WHIMBREL_INLINE void widen_all(const uint8_t* bytes, int count, float factor, float* out) {
  const auto convert = [&](const void* at) {
    if constexpr (std::is_same_v<T, Float8>)
      return widen_float8(at) * kFloat8Shrink * factor;
    else
      return widen(static_cast<const T*>(at));
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, convert(bytes + i * sizeof(T)));
  if (i < count) {
    T last[kLanes] = {};
    std::memcpy(last, bytes + i * sizeof(T), static_cast<unsigned>(count) % kLanes * sizeof(T));
    store(out + i, convert(last));
  }
}

}  // namespace whimbrel::WHIMBREL_ISA
