// The Walsh-Hadamard transform of one block of inputs.
#pragma once

#include "ops/linear/weights.h"

namespace whimbrel::WHIMBREL_ISA {

template <int Distance = kLanes / 2>
WHIMBREL_INLINE Floats hadamard_of_lanes(Floats x) {
  const Floats signs = (lane_indices() & Distance) == 0 ? splat(1.0f) : splat(-1.0f);
  x = fma(x, signs, swap_lanes<Distance>(x));
  if constexpr (Distance > 1) x = hadamard_of_lanes<Distance / 2>(x);
  return x;
}

// Multiplies `kRotatedBlock` values by the matrix of (-1)^popcount(i & j), which makes them eight
// times as long. `read(i)` gives the vector that starts at value `i`.
template <class Read>
WHIMBREL_INLINE void hadamard(Read read, float* out) {
  constexpr int kVectors = kRotatedBlock / kLanes;
  Floats x[kVectors];
  WHIMBREL_UNROLL
  for (int v = 0; v < kVectors; ++v) x[v] = hadamard_of_lanes(read(v * kLanes));
  WHIMBREL_UNROLL
  for (int distance = 1; distance < kVectors; distance *= 2) {
    WHIMBREL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v & distance) continue;
      const Floats low = x[v], high = x[v | distance];
      x[v] = low + high;
      x[v | distance] = low - high;
    }
  }
  WHIMBREL_UNROLL
  for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, x[v]);
}

}  // namespace whimbrel::WHIMBREL_ISA
