// Reads and writes the cache's runs of 32 elements; see ops/attention.h.
#pragma once

#include "ops/attention.h"

namespace whimbrel::WHIMBREL_ISA {

constexpr int kHalfRun = kRun / 2;

// Where element `index` of a run is stored.
template <class T>
constexpr int place_in_run(int index) {
  return std::is_same_v<T, BFloat> ? index % kHalfRun * 2 + index / kHalfRun : index;
}

// Elements from `lane` and from `lane + 16`.
struct VectorPair {
  Floats low, high;
};

template <class T>
WHIMBREL_INLINE VectorPair read_run(const T* run, int lane) {
  if constexpr (std::is_same_v<T, BFloat>) {
    const auto pairs = load<Words>(run + 2 * lane);
    return {low_bfloats(pairs), high_bfloats(pairs)};
  } else if constexpr (std::is_same_v<T, Float8>) {
    return {widen_float8(run + lane), widen_float8(run + kHalfRun + lane)};
  } else {
    return {widen(run + lane), widen(run + kHalfRun + lane)};
  }
}

}  // namespace whimbrel::WHIMBREL_ISA
