// The MLA family: multi-head latent attention, on a cache of one vector for each token. The Python
// classes of the same names describe the formats and each field.
//
// Here and in the indexer, all heads read the same key. So heads take the lanes of a vector and a
// key's values are broadcast, which needs no transposed cache and no sum across lanes in the inner
// loops.
#pragma once

#include "ops/attention.h"

namespace whimbrel {

constexpr int kLatentGroup = 128;
constexpr int kWidestEntry = 1 << 14;
constexpr int kMaxHeads = 1024;

struct Place {
  int page, row;
};

// The cache entries that each token attends to, and the page tables that locate them.
struct KeyRanges {
  const int32_t *starts, *ends, *tables, *pages, *masks;  // all but `ends` may be null
  int limit, stride, table_size;
  int page_count, entry_shift;  // of the cache; a page holds `1 << entry_shift` entries

  int start(int token) const { return starts ? starts[token] : 0; }
  Span range(int token) const {
    const int begin = start(token) > 0 ? start(token) : 0;
    const int end = ends[token] < limit ? ends[token] : limit;
    return {begin, end > begin ? end : begin};
  }
  uint32_t mask(int token) const { return masks ? masks[token] : 0; }

  // Locates an entry in the cache. It must be within the token's range.
  Place find(int token, int entry) const {
    if (!tables) return {0, entry};
    if (const uint32_t hidden = mask(token)) {
      entry = Path{range(token).end - 1 + __builtin_popcount(hidden), hidden}.place(entry);
    }
    const long index = tables[token] + ((entry >> entry_shift) + 1L) * stride - 1;
    check_index("page table index", index, table_size);
    check_index("page", pages[index], page_count);
    return {pages[index], entry & ((1 << entry_shift) - 1)};
  }
};

struct KeyRangeArgs {
  const int32_t *positions, *query_starts, *page_starts;
  int32_t *starts, *ends, *tables;
  int tokens, requests, ratio, window;
};

// RoPE on `size` elements of a vector, from `offset`.
struct PartialRope {
  Rows<const float> cos_sin;
  int positions;  // in the table
  int offset, size;
  bool interleaved;
};

// The layout of a cache row: the plain part, its scales if it is FP8, then the rotary part.
struct LatentFormat {
  Element element;
  int plain, rotary;

  int width() const { return plain + rotary; }
  int rotary_at() const {
    return element == Element::kFloat8 ? plain + 4 * divide_up(plain, kLatentGroup)
                                       : plain * bytes(element);
  }
  Element rotary_element() const {
    return element == Element::kFloat8 ? Element::kBFloat16 : element;
  }
  int row_bytes() const { return rotary_at() + rotary * bytes(rotary_element()); }
};

// The scratch bytes that rotating, storing or compressing vectors of this width needs.
constexpr size_t entry_scratch(int width) {
  return 4 * round_up(width + kLine, kLine) * sizeof(float);
}

struct RotateArgs {
  Grid<float> x;
  const int32_t* positions;
  PartialRope rope;
  bool inverse;
  int heads;
  Split tokens;
};

// Pools the values of each `ratio` tokens into one vector, weighted by a softmax of their gates.
struct CompressArgs {
  Rows<const float> values, gates, bias;
  Grid<float> state;
  const int32_t* slots;
  KeyRanges ranges;
  Rows<float> out;
  int width, size, ratio;  // `size` is `width`, or half of it if groups overlap
  Split tokens;
};

constexpr int kSlab = 16;        // values of a key that lie together once it is widened
constexpr int kKeysAtOnce = 48;  // keys that are widened to float32 together
constexpr int kHeadGroup = 32;   // the most heads that any ISA takes at once

// One set of keys: a cache, the ranges in it, and the keys that the indexer chose, if it did.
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

// Merges each token's `partials`. One task for each token.
struct MergeLatentArgs : LatentArgs {};

#ifndef WHIMBREL_ISA
// Reads a Python `PartialRope`, for vectors of this width.
PartialRope read_rope(nb::handle rope, int width);

// Reads a Python `KeyRanges`, for a cache of `pages` by `entries`.
KeyRanges read_key_ranges(nb::handle given, int tokens, int pages, int entries);
#endif

}  // namespace whimbrel
