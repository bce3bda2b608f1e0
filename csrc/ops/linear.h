// The arguments of a matrix product, which takes two launches: `prepare`, then `multiply`.
// A dense layer is one segment of rows; a mixture of experts is one for each expert.
#pragma once

#include "ops/activation.h"
#include "ops/linear/weights.h"

namespace whimbrel {

constexpr int kSegmentRows = 256;  // at most; their inputs should stay in L2
constexpr int kFewRows = 16;       // up to here a product is bound by reading the weights
constexpr int kSweepPanels = 8;    // that such a product reads side by side
constexpr int kSpareRows = 32;     // an AMX tile may read this far past a segment
constexpr size_t kProductScratch = 192 << 10;

enum class Arithmetic { kFloat32, kBFloat16, kInt8 };

// What int8 inputs keep for each block of each row.
struct BlockStats {
  float scale;
  int32_t minus_sum;
  // What the sums of expanded products start from. With VNNI, the first is -128 * sum. Without,
  // each is -8 * the sum of 64 inputs, in halves: the inputs 0 and 1 of every four, then 2 and 3.
  uint32_t starts[2];
};

// Input rows, cut into slabs of one cache line: `[slab][row][64 bytes]`. The rows of a tile are
// then a constant distance apart, whatever the width.
struct Prepared {
  Arithmetic arithmetic;
  int capacity;  // rows
  std::byte* values;
  BlockStats* stats;  // [block][row]

  std::byte* at(ptrdiff_t row, size_t byte) const {
    return values + (byte / kLine * capacity + row) * kLine + byte % kLine;
  }
  BlockStats* stats_at(int row, int block) const {
    return stats + ptrdiff_t{block} * capacity + row;
  }
};

struct PrepareArgs {
  Rows<const float> x;
  Prepared prepared;
  Split rows;  // of `prepared`
  int columns, block;
  const int32_t* input_order;  // of the matrix, or null
  const int32_t* sources;      // the row of `x` behind each row, or null for the same
  const int32_t* experts;      // the expert of each row and -1 for unused ones, or null
};

struct Segment {
  int expert;
  Span rows;
};

// What becomes of a sum: a gated matrix applies the activation, and any other the rest.
struct Epilogue {
  float scale = 1;
  float soft_cap = 0;  // for none
  Activation activation{};
};

struct MultiplyArgs {
  Matrix matrix;
  Prepared prepared;
  Rows<float> out;
  ptrdiff_t expert_shift;  // moves the results of expert e by e times this many elements
  Epilogue epilogue;
  const Segment* segments;  // or null, for `rows` of expert 0
  Split rows;
  Split strips;  // of `grain` panels; task = segment * strips.parts + strip
  int grain;
  bool prefers_one_stream;  // as in the kernel table
};

struct EmbedArgs {
  Matrix matrix;
  const int32_t* tokens;
  Rows<float> out;
  float scale;
  Split rows;
};

#ifndef WHIMBREL_ISA
// How the rows of a product are spread over experts. Empty for a dense layer.
struct Sorting {
  const int32_t *sources = nullptr, *experts = nullptr;
  const Segment* segments = nullptr;
  const int* tasks = nullptr;
  ptrdiff_t expert_shift = 0;
};

// One product of `rows` input rows, in about `segments` segments.
class Product {
 public:
  Product(Cpu& cpu, const OwnedMatrix& matrix, int rows, int segments);

  int strips() const { return strips_.parts; }
  void submit(Rows<const float> x, Rows<float> out, const Epilogue& epilogue,
              const Sorting& sorting = {});

 private:
  Cpu& cpu_;
  const Matrix& m_;
  Arithmetic arithmetic_;
  int rows_, grain_;
  Split segments_, strips_;
};

void bind_probes(nb::class_<Cpu>& cpu);
#endif

}  // namespace whimbrel
