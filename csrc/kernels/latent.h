// The arguments of latent attention and of the indexer.
//
// In both, all heads read the same key. So heads take the lanes of a vector and a key's values are
// broadcast, which needs no transposed cache and no sum across lanes in the inner loops.
#pragma once

#include "kernels/entries.h"

namespace whimbrel {

constexpr int kSlab = 16;        // values of a key that lie together once it is widened
constexpr int kKeysAtOnce = 48;  // that are widened
constexpr int kHeadGroup = 32;   // the most heads that a tier takes at once

struct Latents {
  Grid<const uint8_t> cache;
  KeyRanges ranges;
  Rows<const int32_t> chosen;  // or null
  int chosen_count;
};

// A token's keys are cut into segments by their number alone. Each is reduced on its own and they
// are merged in order, whether one task does that or many.
constexpr int kMaxSegments = 16;
constexpr int kLeastSegment = 5 * kKeysAtOnce;

struct LatentArgs {
  Grid<const float> plain, rotary;
  Latents keys[2];
  int sets;
  LatentFormat format;
  float scale;
  const float* sinks;  // or null
  Rows<float> out;
  int heads, values;
  float* partials;  // if not null, task = token * kMaxSegments + segment; otherwise the token

  int padded_heads() const { return round_up(heads, kHeadGroup); }
  int padded_width() const { return round_up(format.width(), kSlab); }
  // For each head, the weighted sum of values, then the largest score and the mass.
  size_t state_floats() const { return size_t{1} * padded_heads() * (round_up(values, kSlab) + 2); }
  size_t scratch_bytes() const {
    const size_t rows = padded_heads() + kKeysAtOnce + 2;
    return (rows * padded_width() + kKeysAtOnce * padded_heads() + 2 * state_floats()) *
           sizeof(float);
  }
};

constexpr int kIndexRows = 8;  // of queries, which may share the work of widening keys

struct IndexArgs {
  IndexVectors q, keys;
  Rows<const float> weights;
  IndexFormat format;
  KeyRanges ranges;
  Rows<const int32_t> blocks;  // or null
  int block_size;
  bool relative, clean;
  int heads, columns;
  int count;  // keys to choose; a row that has no more is not scored
  Span rows;
  Rows<float> logits;    // from `rows.begin`
  Rows<int32_t> chosen;  // from row 0
  int parts;             // task = tile of `kIndexRows` rows * parts + share of their keys

  int padded_heads() const { return round_up(heads, kHeadGroup); }
  int padded_width() const { return round_up(format.width, kFp4Group); }
  size_t scratch_bytes() const {
    const size_t rows = kIndexRows * padded_heads() + kKeysAtOnce + 1;
    return (rows * (padded_width() + 1) + kLine) * sizeof(float);
  }
};

// Task = row from `rows.begin`. Needs `columns` words and `kSelectScratch` more.
void select_keys(const IndexArgs& args, int task, std::byte* scratch);
constexpr int kDigitBits = 11;
constexpr size_t kSelectScratch = sizeof(int) << kDigitBits;

}  // namespace whimbrel
