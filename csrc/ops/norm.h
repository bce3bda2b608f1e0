// The norm family: RMS norm and layer norm.
#pragma once

#include "ops/family.h"

namespace whimbrel {

// A norm's parameters. It normalises each `group_width` of a row's `width` elements on their own.
struct Norm {
  const float *weight, *bias;  // the bias may be null
  float eps;
  int width, group_width;
  bool centered;
};

struct NormArgs {
  Rows<const float> x;
  Rows<float> residual;  // if not null, `residual += scale * x` is normed instead of `x`
  Rows<float> out;
  Norm norm;
  float scale;
  Split rows;
};

#ifndef WHIMBREL_ISA
// Reads a Python `Norm`. None gives a norm of width 0.
Norm read_norm(nb::handle norm);
#endif

}  // namespace whimbrel

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {

// `out = x / sqrt(mean(x^2) + eps) * weight`. `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, float eps, int width, float* out) {
  Floats squares{}, others{};  // two chains of additions, which overlap
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = load_first(x + i, width - i);
    squares = std::exchange(others, fma(value, value, squares));
  }
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares + others)[0] / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_first(out + i, left, load_first(x + i, left) * scale * load_first(weight + i, left));
  }
}

// Normalises one row. `out` may be `x`.
inline void apply(const Norm& norm, const float* x, float* out) {
  for (int first = 0, width = norm.group_width; first < norm.width; first += width) {
    const float* in = x + first;
    if (norm.centered) {
      Floats sum{};
      for (int i = 0; i < width; i += kLanes) sum += load_first(in + i, width - i);
      const Floats mean = sum_lanes(sum) / static_cast<float>(width);
      for (int i = 0; i < width; i += kLanes) {
        store_first(out + first + i, width - i, load_first(in + i, width - i) - mean);
      }
      in = out + first;
    }
    rms_norm(in, norm.weight + first, norm.eps, width, out + first);
  }
  for (int i = 0; norm.bias && i < norm.width; i += kLanes) {
    const int left = norm.width - i;
    store_first(out + i, left, load_first(out + i, left) + load_first(norm.bias + i, left));
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
