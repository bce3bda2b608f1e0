// The activation family: gated activations and GELU.
#pragma once

#include "ops/family.h"

namespace whimbrel {

// As in `whimbrel.ops.params`.
struct Activation {
  float slope, cubic, limit, shift;
};

struct GateArgs {
  Rows<const float> gate, up;
  Rows<float> out;
  Activation activation;
  int width;
  Split rows;
};

// GELU, or else a factor for each row.
struct MapArgs {
  Rows<const float> x, factors;
  Rows<float> out;
  int width;
  Split rows;
};

#ifndef WHIMBREL_ISA
Activation read_activation(nb::handle activation);
// Multiplies each row by its factor or, if `factors` is null, applies GELU.
Result<float> map_rows(Cpu& cpu, const Floats2& x, Rows<const float> factors);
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
