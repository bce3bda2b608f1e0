// Rounds weights to 4 bits so that their outputs change least, as GPTQ does.
//
// A row's errors `e` cost `e' H e`, where the Hessian `H = D + U U'` of the inputs is a diagonal
// plus a part of low rank. Columns are rotated a block at a time, and then rounded in order, each
// making up for the errors before it. Those of earlier blocks count only through the *state*
// `U' e`, so a weight takes about `2 * rank` multiplications, however wide its matrix is.
//
// Every sum has one order, so the codes do not depend on the number of threads.
#pragma once

#include "ops/linear/weights.h"

namespace whimbrel {

constexpr int kFeedbackTile = 64;  // rows that are rounded together; ranks are multiples of it

// A matrix with any strides, such as a transposed one.
struct Strided {
  const float* data;
  ptrdiff_t row_step, column_step;
};

// `out += a b`, for `b` of `[inner, rank]`.
struct ProductArgs {
  Strided a;
  Rows<const float> b;
  Rows<float> out;
  int inner, rank;
  Split rows;
};

// Makes the columns of `[rows, rank]` orthonormal, or zero if they depend on earlier ones. One
// task.
struct BasisArgs {
  Rows<float> vectors;
  int rows, rank;
};

// What each rotated column needs for its rounding. These lie side by side, in a row of `width`.
struct Plan {
  Rows<float> rows;
  int rank;

  int width() const { return 2 * rank + kRotatedBlock; }
  // Its row of `U`.
  float* factor(int column) const { return rows[column]; }
  // What it adds to its weight, for each element of the state and then for the error of each
  // earlier column of its block. In its own place is the cost of its own squared error.
  float* feedback(int column) const { return rows[column] + rank; }
};

// Fills a plan of zeros, from `D` and `U` before their rotation. One task.
struct PlanArgs {
  const float* diagonal;
  Rows<const float> factor;
  Plan plan;
  int columns;
};

// A grid for a block to try: the share of the block's range that it spans, and the share of a step
// by which it is moved from that range's middle.
struct GridChoice {
  float span, shift;
};

// Multiplies each column by its scale, applies `hadamard`, and rounds to int4 with
// `Scales::kIntegers`. One task for each tile.
struct FeedbackArgs {
  Rows<const std::byte> source;
  Element element;
  const float* column_scales;
  Plan plan;
  const GridChoice* grids;  // of which each block keeps the best
  int tries, rows, columns;
  Rows<uint8_t> codes;
  Rows<int8_t> scales, offsets;
  float* units;  // the outer scale of each row
};

#ifndef WHIMBREL_ISA
void bind_feedback(nb::class_<Cpu>& cpu);
#endif

}  // namespace whimbrel
