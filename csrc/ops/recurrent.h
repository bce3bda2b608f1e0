// The recurrent family: the causal convolution, Gated DeltaNet and Mamba-2.
//
// Prompts run the same token recurrence as decodes, and a page holds exactly the floats that one
// token leaves for the next. So the bits do not depend on where a request's chunks end.
#pragma once

#include "ops/family.h"

namespace whimbrel {

// One request's rows in a batch, and its state.
struct Sequence {
  Span rows;
  int kept;      // the row before which the state is stored
  bool resumes;  // from `state`, and not from zero
  float* state;
};

// The requests of a batch, and the cache of their states.
struct Sequences {
  const int32_t *query_starts, *key_lengths, *page_starts, *pages;
  const int32_t* keep;  // or null
  Rows<float> states;
  int count, tokens, page_table_size, state_pages;

  // Always inlined, so that no ISA's copy is shared with the others.
  [[gnu::always_inline]] Sequence operator[](int request) const {
    const Span rows{query_starts[request], query_starts[request + 1]};
    check_index("query offset", rows.end, tokens + 1L);
    check_index("query offset", rows.begin, rows.end + 1L);
    if (rows.size() == 0) return {rows, rows.end, false, nullptr};
    const int kept = keep ? keep[request] : rows.size();
    check_index("count of kept rows", kept, rows.size() + 1L);
    check_index("page table offset", page_starts[request], page_table_size);
    const int page = pages[page_starts[request]];
    check_index("page", page, state_pages);
    return {rows, rows.begin + kept, key_lengths[request] > rows.size(), states[page]};
  }
};

constexpr int kMaxTaps = 16;
constexpr int kConvRows = 16, kConvChannels = 512;  // of an item

// The causal convolution. A state is the last inputs, `[taps - 1][channels]`.
struct ConvArgs {
  Rows<const float> x, weight;
  const float* bias;  // or null
  Rows<float> out;
  Sequences sequences;
  int channels, taps;
  bool silu;
  Split items;  // item = tile of rows * blocks of channels + block
};

// Gated DeltaNet or Mamba-2. A task is one of the `parts` of one head of one request, and needs a
// head's state as scratch.
//
// A head's state is cut along the values into strips of two vectors, each `[key_dim][its width]`.
// Strips do not depend on each other, so one stays in L1 while the tokens go by. Its products with
// a key or a query add `scalar * vector` in a fixed order, and never sum across lanes.
struct ScanArgs {
  Grid<const float> q, k, v;
  Rows<const float> dt, beta;  // `beta` is DeltaNet's
  const float *rate, *bias;
  const float* skip;  // Mamba-2's, and null for DeltaNet
  Grid<float> out;
  Sequences sequences;
  float least_step, most_step;
  int heads, group, key_dim, value_dim;  // `group` heads share a key head
  int parts;
  // Whether consecutive tasks are of different requests, so that every thread starts with its share
  // of a prompt. If not, a thread reads each state from end to end.
  bool interleaved;
};

#ifndef WHIMBREL_ISA
void bind_recurrent(nb::class_<Cpu>& cpu);
#endif

}  // namespace whimbrel
