// A *strip* is the part of a GEMM that a thread computes at a time: some panels by one segment's
// rows.
//
// Every routine computes an output by the same sequence of operations: blocks in ascending order,
// and within a float block the inputs in ascending order. Integer sums within a block are exact.
#pragma once

#include "ops/linear/decode.h"

namespace whimbrel::WHIMBREL_ISA {

// Weights are taken in chunks of about this size, which stay in L1 while all rows pass over them.
constexpr int kChunkBytes = 20 << 10;
constexpr int kExpandedBytes = 40 << 10;  // the room for a chunk in a wider format

constexpr int kLoneStreamAhead = 72 * kLine;  // as much in flight as several streams have

struct Strip {
  const Matrix& matrix;
  const std::byte* weights;  // the first panel
  int panels;
  Prepared x;  // from the segment's first row
  int rows;
  float* sums;  // [panel][row][16], zero to begin with; int32 if the matrix has integer sums
  ptrdiff_t sums_stride;
  std::byte* expanded;
  Rows<float> out;          // where the results will go
  int width;                // of a row of them
  bool one_stream = false;  // whether to read as few panels at a time as the tile allows

  const std::byte* panel(int index) const { return weights + index * matrix.panel_bytes; }

  // Vectors of channels are numbered across the panels.
  static constexpr int lane_of(size_t vector) { return vector % kPanelVectors * kLanes; }
  float* sums_at(size_t vector, ptrdiff_t row) const {
    return sums + vector / kPanelVectors * sums_stride + row * kPanel + lane_of(vector);
  }

  // The distance from block `index` to the one `count` later. Past the end, that is in the panels
  // that follow, which are most likely this thread's next strip.
  ptrdiff_t distance_ahead(int index, int count) const {
    const int target = index + count;
    const ptrdiff_t next_strip = panels * matrix.panel_bytes;
    return (target < matrix.blocks ? matrix.block_at(target)
                                   : next_strip + matrix.block_at(target - matrix.blocks)) -
           matrix.block_at(index);
  }
};

// Prefetches into L2, while many rows keep the core busy with one chunk: the next chunk or, during
// the last one, the cache lines of the output.
class Fetcher {
 public:
  Fetcher(const Strip& strip, Span blocks, int shares)
      : strip_(strip),
        next_(strip.matrix.block_at(blocks.begin) +
              strip.distance_ahead(blocks.begin, blocks.size())),
        left_(blocks.size() * strip.matrix.block_bytes / kLine + 2),
        lines_(divide_up(left_, shares)),
        out_bytes_(blocks.end == strip.matrix.blocks ? strip.width * sizeof(float) : 0) {}

  // Prefetches one share of the weights. A large one stalls the core until most of it has come.
  WHIMBREL_INLINE void fetch_weights() {
    for (int count = min(lines_, left_); count; --count, --left_, next_ += kLine) {
      for (int panel = 0; panel < strip_.panels; ++panel) prefetch<2>(strip_.panel(panel), next_);
    }
  }

  WHIMBREL_INLINE void fetch_outputs(int row, int rows) const {
    for (int byte = 0; byte < out_bytes_; byte += kLine) {
      for (int r = row; r < row + rows; ++r) prefetch<2>(strip_.out[r], byte);
    }
  }

 private:
  const Strip& strip_;
  ptrdiff_t next_;
  int left_, lines_, out_bytes_;
};

// Runs `tile(first row, row count)` over all the rows of one chunk, and prefetches the next.
template <int MaxRows, class Tile>
WHIMBREL_INLINE void for_fetching_tiles(const Strip& strip, Span blocks, Tile tile) {
  Fetcher fetcher(strip, blocks, divide_up(strip.rows, MaxRows));
  for_row_tiles<MaxRows>(strip.rows, [&](int row, auto rows) {
    fetcher.fetch_weights(), fetcher.fetch_outputs(row, rows);
    tile(row, rows);
  });
}

template <class Body>
WHIMBREL_INLINE void for_chunks(int blocks, int largest, Body body) {
  const Split chunks{blocks, divide_up(blocks, max(largest, 1))};
  for (int i = 0; i < chunks.parts; ++i) body(chunks[i]);
}

// Runs `tile(blocks, blocks ahead to prefetch, first row, row count)` straight on packed weights.
// With one tile of rows, all panels advance together: most cores read memory a quarter faster
// as eight streams than as one.
template <int MaxRows, class Tile>
WHIMBREL_INLINE void sweep(const Strip& strip, Tile tile) {
  const int block_bytes = strip.matrix.block_bytes;
  const int near = divide_up(strip.one_stream ? kLoneStreamAhead : kStreamAhead, block_bytes);
  if (strip.rows <= MaxRows) {
    const Span all{0, strip.matrix.blocks};
    return with_count<MaxRows>(strip.rows, [&](auto rows) { tile(all, near, 0, rows); });
  }
  for_chunks(strip.matrix.blocks, kChunkBytes / (strip.panels * block_bytes), [&](Span blocks) {
    const int ahead = max(near, blocks.size());
    for_row_tiles<MaxRows>(strip.rows, [&](int row, auto rows) { tile(blocks, ahead, row, rows); });
  });
}

// The rows of a tile of one panel. With more, it would spend too long loading inputs.
constexpr int kPanelRows = 4;

// AVX-512's twelve heights of tile are slow to compile, so other codes go a panel at a time.
constexpr bool has_tall_tiles(Codes codes) {
  return codes == Codes::kInt4 || codes == Codes::kInt6 || codes == Codes::kInt8 ||
         codes == Codes::kFp4;
}

// The GEMM routines. Each adds the strip's products to its sums. Those that expand weights take at
// most kStripPanels. With AVX-512 they need exactly that many, which is the grain of a GEMM of more
// than kFewRows.
void multiply_integers(const Strip& strip);           // with AVX-512, only for `has_tall_tiles`
void multiply_panels(const Strip& strip);             // integers on AVX-512
void multiply_expanded_integers(const Strip& strip);  // x86 only
void multiply_bytes(const Strip& strip);              // `Scales::kIntegers` on VNNI and AMX
void multiply_nibbles(const Strip& strip);            // int4 on AVX2 without VNNI only
void multiply_floats(const Strip& strip);
void multiply_expanded_floats(const Strip& strip);
void multiply_bfloats(const Strip& strip);  // AVX-512 with BF16, and AMX

// Runs `routine`, one of those above, on a lattice's codes. It takes at most kStripPanels.
void multiply_lattice(const Strip& strip, void (*routine)(const Strip&));

}  // namespace whimbrel::WHIMBREL_ISA
