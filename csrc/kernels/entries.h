// Caches of one vector a token: who sees which entries, and the kernels that write them.
// `whimbrel.ops.entries` has the formats, and `whimbrel.ops.latent` the meaning of each field.
#pragma once

#include "kernels/attention.h"

namespace whimbrel {

constexpr int kLatentGroup = 128;
constexpr int kFp4Group = 32;

struct Place {
  int page, row;
};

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

  // `entry` must be within the token's range.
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

// One task.
void find_key_ranges(const KeyRangeArgs& args, int, std::byte*);

struct PartialRope {
  Rows<const float> cos_sin;
  int positions;  // in the table
  int offset, size;
  bool interleaved;
};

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

enum class Encoding { kFloat32, kFloat8, kFp4 };

struct IndexFormat {
  Encoding encoding;
  int width;
  bool hadamard;

  int value_bytes() const {
    return encoding == Encoding::kFloat32 ? 4 * width
           : encoding == Encoding::kFp4   ? width / 2
                                          : width;
  }
};

struct IndexVectors {
  Grid<uint8_t> values, scales;  // the scales may be null
};

// What the kernels below need for vectors of this width.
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

struct QueryArgs {
  Grid<const float> q;
  Rows<const float> weights;
  const int32_t* positions;
  PartialRope rope;
  IndexFormat format;
  float softmax_scale, head_scale;
  IndexVectors out;
  Rows<float> folded;
  int heads;
  Split tokens;
};

// Stores latents if `cache.scales` is null, and else the indexer's keys.
struct StoreArgs {
  Rows<const float> x;
  Norm norm;
  PartialRope rope;
  LatentFormat latent;
  IndexFormat index;
  IndexVectors cache;
  const int32_t *positions, *slots;
  int width, ratio, pages;
  Split tokens;
};

struct CompressArgs {
  Rows<const float> values, gates, bias;
  Grid<float> state;
  const int32_t* slots;
  KeyRanges ranges;
  Rows<float> out;
  int width, size, ratio;  // `size` is `width`, or half of it if groups overlap
  Split tokens;
};

void keep_state(const CompressArgs& args, int task, std::byte*);

}  // namespace whimbrel
