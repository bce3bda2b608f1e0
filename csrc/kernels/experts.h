// The steps of a mixture of experts around its two products.
#pragma once

#include "kernels/product.h"

namespace whimbrel {

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// As `whimbrel.ops.params.Routing` has it.
struct RouteArgs {
  Rows<const float> logits;
  Rows<float> weights;
  Rows<int32_t> ids;
  int experts, top_k, groups, kept_groups;
  bool normalize;
  Scoring scoring;
  float scale;
  const float* bias;          // or null
  Rows<const int32_t> table;  // or null
  const int32_t* tokens;
  int vocab;
  Split rows;
};

// Needs `3 * experts` words of scratch.
void route(const RouteArgs& args, int task, std::byte* scratch);

// Gives each (token, slot) a row, so that every expert's rows lie together.
struct SortArgs {
  Rows<const int32_t> ids;
  int tokens, top_k, experts;
  int strips[2];       // of the two products
  int32_t* row_of;     // [tokens, top_k]; -1 where the id is
  int32_t* token_of;   // [rows]
  int32_t* expert_of;  // [rows]; -1 for the unused rows at the end
  Segment* segments;
  int* tasks;  // [2], for the two products
};

// One task. Needs `experts` ints of scratch.
void sort_by_expert(const SortArgs& args, int, std::byte* scratch);

// The same for a product in which every token goes to each of `groups` experts, with its own input.
struct GroupArgs {
  int tokens, groups;
  int token_step, group_step;  // the rows of the input from one to the next
  int32_t *sources, *expert_of;
  Segment* segments;
};

// One task.
void sort_by_group(const GroupArgs& args, int, std::byte*);

struct CombineArgs {
  Rows<const float> terms;  // by sorted row
  Rows<const float> weights;
  const int32_t* row_of;
  Rows<const float> shared;  // may be null
  Rows<float> out;
  int top_k, width;
  Split rows, panels;  // task = part of the rows * panels.parts + part of the panels
};

}  // namespace whimbrel
