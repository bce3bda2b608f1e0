// The hyper-connection family, from DeepSeek-V4: a layer reads a mixture of several residual
// streams, and writes to them all.
#pragma once

#include "ops/family.h"

namespace whimbrel {

constexpr int kMaxStreams = 8;

struct ReadStreamsArgs {
  Grid<const float> streams;
  Rows<const float> logits;
  const float *scales, *bias;
  float norm_eps, eps;
  int iterations;
  Rows<float> out, routes;
  int count, hidden, logit_count;
  Split tokens;
};

struct WriteStreamsArgs {
  Rows<const float> x;
  Grid<const float> streams;
  Rows<const float> routes;  // if null, every stream becomes `x`
  Grid<float> out;
  int count, hidden;
  Split tokens;
};

}  // namespace whimbrel
