// Norms, activations and the weighted sum of experts.
#include "isa/floats.h"
#include "isa/kernels.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

// Abramowitz and Stegun's formula 7.1.26 for erfc, which is right to within 1.5e-7.
WHIMBREL_INLINE Floats gelu(Floats x) {
  const Floats z = abs(x) * 0.707106781f, t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  Floats series = splat(1.061405429f);
  WHIMBREL_UNROLL
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fma(series, t, splat(term));
  }
  const Floats tail = 0.5f * t * series * exp(-z * z);
  return x * (x < 0 ? tail : 1.0f - tail);
}

}  // namespace

void norm(const NormArgs& args, int task, std::byte*) {
  const Span rows = args.rows[task];
  const int width = args.norm.width;
  const float scale = args.scale;
  for (int row = rows.begin; row < rows.end; ++row) {
    const float* x = args.x[row];
    if (args.residual.data) {
      float* sum = args.residual[row];
      for (int i = 0; i < width; i += kLanes) {
        const int left = width - i;
        store_first(sum + i, left, load_first(sum + i, left) + load_first(x + i, left) * scale);
      }
      x = sum;
    }
    apply(args.norm, x, args.out[row]);
  }
}

void gate(const GateArgs& args, int task, std::byte*) {
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int i = 0; i < args.width; i += kLanes) {
      const int left = args.width - i;
      const Floats gate = load_first(args.gate[row] + i, left);
      const Floats up = load_first(args.up[row] + i, left);
      store_first(args.out[row] + i, left, activate(gate, up, args.activation));
    }
  }
}

void map(const MapArgs& args, int task, std::byte*) {
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int i = 0; i < args.width; i += kLanes) {
      const int left = args.width - i;
      const Floats x = load_first(args.x[row] + i, left);
      store_first(args.out[row] + i, left, args.factors.data ? x * *args.factors[row] : gelu(x));
    }
  }
}

void combine(const CombineArgs& args, int task, std::byte*) {
  const Span tokens = args.rows[task / args.panels.parts];
  const Span panels = args.panels[task % args.panels.parts];
  const int first = panels.begin * kPanel, width = min(panels.end * kPanel, args.width) - first;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    float* out = args.out[token] + first;
    const auto add = [&](const float* term, float weight) {
      for (int i = 0; i < width; i += kLanes) {
        const int left = width - i;
        const Floats sum =
            fma(load_first(term + first + i, left), splat(weight), load_first(out + i, left));
        store_first(out + i, left, sum);
      }
    };
    std::memset(out, 0, width * sizeof(float));
    for (int slot = 0; slot < args.top_k; ++slot) {
      const int row = args.row_of[token * args.top_k + slot];
      if (row >= 0) add(args.terms[row], args.weights[token][slot]);
    }
    if (args.shared.data) add(args.shared[token], 1.0f);
  }
}

}  // namespace whimbrel::WHIMBREL_ISA
