// The sampling family: choosing tokens, and their logprobs. The Python class `SamplerState`
// describes the tables that it reads.
#pragma once

#include "ops/family.h"

namespace whimbrel {

struct FloatParams {
  float temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
};

struct IntParams {
  static constexpr uint32_t kBias = 1, kCounts = 2, kAllowed = 4;
  uint32_t top_k, seed_low, seed_high, uses;
};

// Stands for the token of a row whose logits are not finite. Equals `NOT_FINITE` in Python.
constexpr int32_t kNotFinite = -2;

// Samples a token from each row of logits or, without `tokens`, writes the logits that it would be
// drawn from to `processed`. One task for each row.
struct SampleArgs {
  Rows<const float> logits;
  const int32_t *req_indices, *positions;
  int32_t* tokens;
  int vocab, req_count;
  const FloatParams* floats;
  const IntParams* ints;
  Rows<const float> bias;
  Rows<int32_t> counts;
  Rows<const int32_t> allowed;
  int32_t* last_tokens;
  Rows<float> processed;
};

// Computes a token's logprob and rank, and the `top` likeliest tokens. One task for each row.
struct LogprobArgs {
  Rows<const float> logits;
  const int32_t* tokens;
  int vocab, top;
  Rows<int32_t> ids;
  Rows<float> logprobs;
  int32_t* ranks;
};

// Both kernels work on copies of a row, padded to a multiple of this.
constexpr int kVocabPadding = 64;

constexpr size_t sampling_scratch(int vocab) {
  return 3 * sizeof(float) * round_up(vocab, kVocabPadding);
}

}  // namespace whimbrel
