// The linear family: GEMMs on packed weights, and the embedding lookup.
//
// A GEMM takes two launches: `PrepareArgs` lays out its input, and `GemmArgs` multiplies. A dense
// layer is one segment of rows; a mixture of experts is one segment for each expert.
#pragma once

#include "ops/activation.h"
#include "ops/linear/weights.h"

namespace whimbrel {

constexpr int kSegmentRows = 256;  // at most; their inputs should stay in L2
constexpr int kFewRows = 16;       // up to here a GEMM is bound by memory bandwidth
constexpr int kSweepPanels = 8;    // panels that such a GEMM reads side by side
constexpr int kSpareRows = 32;     // an AMX tile may read this far past a segment
constexpr size_t kGemmScratch = 192 << 10;

// The type in which a GEMM multiplies.
enum class Arithmetic { kFloat32, kBFloat16, kInt8 };

// The scale and the sums of one block of one row of int8 inputs.
struct BlockStats {
  float scale;
  int32_t minus_sum;
  float scaled_sum;
  // The initial values of the expanded GEMMs' sums. With VNNI, the first is -128 * sum, which for
  // integer sums is the whole row's, in its first block. Without, each is -8 * the sum of 64
  // inputs, in two 16-bit parts: inputs 0 and 1 of every four, then 2 and 3.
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
  bool one_scale;                // for all of a row's blocks
  const int32_t* input_order;    // of the matrix, or null
  const uint16_t* input_scales;  // the same
  const int32_t* sources;        // the row of `x` behind each row, or null for the same
  const int32_t* experts;        // the expert of each row and -1 for unused ones, or null
};

// The rows that are multiplied by one expert's matrix.
struct Segment {
  int expert;
  Span rows;
};

// What is applied to a GEMM's sums: the activation if the matrix is gated, else scale and soft cap.
struct Epilogue {
  float scale = 1;
  float soft_cap = 0;  // 0 for none
  Activation activation{};
};

struct GemmArgs {
  Matrix matrix;
  Prepared prepared;
  Rows<float> out;
  ptrdiff_t expert_shift;  // moves the results of expert e by e times this many elements
  Epilogue epilogue;
  const Segment* segments;  // or null, for `rows` of expert 0
  Split rows;
  Split strips;  // of `grain` panels; task = segment * strips.parts + strip
  int grain;
  bool prefers_one_stream;  // as in `Isa`
};

struct EmbedArgs {
  Matrix matrix;
  const int32_t* tokens;
  Rows<float> out;
  float scale;
  Split rows;
};

#ifndef WHIMBREL_ISA
// How the rows of a GEMM are spread over experts. Empty for a dense layer.
struct Sorting {
  const int32_t *sources = nullptr, *experts = nullptr;
  const Segment* segments = nullptr;
  const int* tasks = nullptr;
  ptrdiff_t expert_shift = 0;
};

// Splits one GEMM of `rows` input rows, in about `segments` segments, into tasks and submits it.
class Gemm {
 public:
  Gemm(Cpu& cpu, const OwnedMatrix& matrix, int rows, int segments);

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
