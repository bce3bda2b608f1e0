// The LoRA family: low-rank adapters, of which each row of a batch may use its own.
//
// An adapter is two products. `shrink` makes a row's few inner values, and `expand` adds their
// product to the base model's outputs. A task takes the rows of one adapter among `kLoraRows`.
#pragma once

#include "ops/family.h"

namespace whimbrel {

constexpr int kLoraParts = 8;  // the most that a GEMM's outputs may have
constexpr int kLoraRows = 64;

// The adapters of one GEMM, as in the Python class of this name. It owns nothing.
struct LoraStack {
  const void *down, *up;
  Element element;
  const int32_t* ranks;
  int slots, parts, max_rank, columns;
  int borders[kLoraParts + 1];
  int outputs() const { return borders[parts]; }
};

// What the LoRA kernels share. Tasks go by chunk of rows, then slot, then part, then piece.
struct LoraWork {
  LoraStack stack;
  const int32_t* slots;  // of each row, or -1
  Rows<float> inner;     // [rows, parts * max_rank]
  int rows, pieces;
  int tasks() const { return divide_up(rows, kLoraRows) * stack.slots * stack.parts * pieces; }
};

// `inner = scale * x * down^T`, in pieces of ranks.
struct ShrinkArgs {
  LoraWork work;
  Rows<const float> x;
  float scale;
};

// `inner = scale * up[:, token]`, for an embedding.
struct LookUpArgs {
  LoraWork work;
  const int32_t* tokens;
  float scale;
};

// `out += inner * up`, in pieces of outputs.
struct ExpandLoraArgs {
  LoraWork work;
  Rows<float> out;
};

#ifndef WHIMBREL_ISA
void bind_lora(nb::module_& module, nb::class_<Cpu>& cpu);
#endif

}  // namespace whimbrel
