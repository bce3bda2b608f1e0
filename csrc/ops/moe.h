// The mixture-of-experts family: routing, sorting rows by expert, and summing their outputs.
#pragma once

#include "ops/linear.h"

namespace whimbrel {

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// Chooses and weighs each token's experts. The fields are those of the Python class `Routing`.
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

// Gives each (token, slot) a row, so that every expert's rows lie together.
struct SortArgs {
  Rows<const int32_t> ids;
  int tokens, top_k, experts;
  int strips[2];       // of the two GEMMs
  int32_t* row_of;     // [tokens, top_k]; -1 where the id is -1
  int32_t* token_of;   // [rows]
  int32_t* expert_of;  // [rows]; -1 for the unused rows at the end
  Segment* segments;
  int* tasks;  // [2], for the two GEMMs
};

// Sums the weighted outputs of each token's experts, and the shared expert's.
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
