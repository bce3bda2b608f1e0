// The activation family: gated activations and GELU.
#pragma once

#include "ops/family.h"

namespace whimbrel {

// The parameters of a gated activation, as in the Python class of this name.
struct Activation {
  float slope, cubic, limit, shift;
};

// `out = activation(gate) * up` or, if `up` is null, the squared ReLU of `gate`.
struct GateArgs {
  Rows<const float> gate, up;
  Rows<float> out;
  Activation activation;
  int width;
  Split rows;
};

// `out = gate * x`, or `sigmoid(gate) * x`.
struct MultiplyArgs {
  Rows<const float> gate, x;
  Rows<float> out;
  bool sigmoid;
  int width;
  Split rows;
};

// Multiplies each row by its factor or, if `factors` is null, applies GELU.
struct MapArgs {
  Rows<const float> x, factors;
  Rows<float> out;
  bool tanh;  // whether GELU is the tanh approximation
  int width;
  Split rows;
};

// `out = min(max(x, low), high)`.
struct ClampArgs {
  Rows<const float> x;
  Rows<float> out;
  float low, high;
  int width;
  Split rows;
};

#ifndef WHIMBREL_ISA
Activation read_activation(nb::handle activation);
// Submits `MapArgs` for `x`, and returns the output.
Result<float> map_rows(Cpu& cpu, const Floats2& x, Rows<const float> factors, bool tanh = false);
#endif

}  // namespace whimbrel

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {

WHIMBREL_INLINE Floats activate(Floats gate, Floats up, const Activation& how) {
  const Floats g = min(splat(how.limit), gate), u = clamp(up, -how.limit, how.limit);
  return g / (1.0f + exp(-g * fma(g * how.cubic, g, splat(how.slope)))) * (u + how.shift);
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
