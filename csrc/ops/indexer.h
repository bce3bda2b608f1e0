// The indexer family: DeepSeek's lightning indexer, which chooses the keys that a token attends to.
#pragma once

#include "ops/mla.h"

namespace whimbrel {

constexpr int kFp4Group = 32;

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

// Rotates and quantises the indexer's queries, and folds their scales into the heads' weights.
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

constexpr int kIndexRows = 8;  // query rows that may share the work of widening keys

// Scores keys for each row of queries and, in `select_keys`, chooses the best `count`.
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

}  // namespace whimbrel
