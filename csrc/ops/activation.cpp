#include "ops/activation.h"

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {
namespace {

WHIMBREL_INLINE Floats relu2(Floats x) { return x < 0 ? Floats{} : x * x; }

// GELU, with Abramowitz and Stegun's formula 7.1.26 for erfc, which is right to within 1.5e-7.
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

WHIMBREL_INLINE Floats gelu_tanh(Floats x) {
  return activate(x, splat(1.0f), {1.595769122f, 0.071354816f, kInfinity, 0});
}

}  // namespace

template <>
void kernel(const GateArgs& args, int task, std::byte*) {
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int i = 0; i < args.width; i += kLanes) {
      const int left = args.width - i;
      const Floats gate = load_first(args.gate[row] + i, left);
      store_first(args.out[row] + i, left,
                  args.up.data ? activate(gate, load_first(args.up[row] + i, left), args.activation)
                               : relu2(gate));
    }
  }
}

template <>
void kernel(const MultiplyArgs& args, int task, std::byte*) {
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int i = 0; i < args.width; i += kLanes) {
      const int left = args.width - i;
      const Floats gate = load_first(args.gate[row] + i, left);
      const Floats x = load_first(args.x[row] + i, left);
      store_first(args.out[row] + i, left, args.sigmoid ? x / (1.0f + exp(-gate)) : gate * x);
    }
  }
}

template <>
void kernel(const MapArgs& args, int task, std::byte*) {
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int i = 0; i < args.width; i += kLanes) {
      const int left = args.width - i;
      const Floats x = load_first(args.x[row] + i, left);
      if (args.factors.data) {
        store_first(args.out[row] + i, left, x * *args.factors[row]);
      } else {
        store_first(args.out[row] + i, left, args.tanh ? gelu_tanh(x) : gelu(x));
      }
    }
  }
}

template <>
void kernel(const ClampArgs& args, int task, std::byte*) {
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int i = 0; i < args.width; i += kLanes) {
      const int left = args.width - i;
      const Floats x = load_first(args.x[row] + i, left);
      store_first(args.out[row] + i, left, clamp(x, args.low, args.high));
    }
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {
namespace {

Result<float> multiply(Cpu& cpu, const Floats2& gate, const Floats2& x, bool sigmoid) {
  const int rows = extent(x, 0), width = extent(x, 1);
  const auto out = cpu.result<float>({x.shape(0), x.shape(1)});
  const MultiplyArgs args{rows_of(gate, "gate", {rows, width}),
                          rows_of(x, "x", {rows, width}),
                          rows_of(out),
                          sigmoid,
                          width,
                          cpu.split(rows, width)};
  cpu.dispatch(args, args.rows.parts);
  return out;
}

Result<float> gate(Cpu& cpu, const Floats2& gate, const Floats2& up, nb::handle activation) {
  const int rows = extent(gate, 0), width = extent(gate, 1);
  const auto out = cpu.result<float>({gate.shape(0), gate.shape(1)});
  const GateArgs args{rows_of(gate, "gate", {rows, width}),
                      rows_of(up, "up", {rows, width}),
                      rows_of(out),
                      read_activation(activation),
                      width,
                      cpu.split(rows, width)};
  cpu.dispatch(args, args.rows.parts);
  return out;
}

Result<float> relu2(Cpu& cpu, const Floats2& x) {
  const int rows = extent(x, 0), width = extent(x, 1);
  const auto out = cpu.result<float>({x.shape(0), x.shape(1)});
  const GateArgs args{rows_of(x, "x", {rows, width}), {}, rows_of(out), {}, width,
                      cpu.split(rows, width)};
  cpu.dispatch(args, args.rows.parts);
  return out;
}

Result<float> gelu(Cpu& cpu, const Floats2& x, bool tanh) { return map_rows(cpu, x, {}, tanh); }

Result<float> clamp(Cpu& cpu, const Floats2& x, float low, float high) {
  const int rows = extent(x, 0), width = extent(x, 1);
  const auto out = cpu.result<float>({x.shape(0), x.shape(1)});
  const ClampArgs args{rows_of(x, "x", {rows, width}), rows_of(out), low, high, width,
                       cpu.split(rows, width)};
  cpu.dispatch(args, args.rows.parts);
  return out;
}

}  // namespace

Result<float> map_rows(Cpu& cpu, const Floats2& x, Rows<const float> factors, bool tanh) {
  const int rows = extent(x, 0), width = extent(x, 1);
  const auto out = cpu.result<float>({x.shape(0), x.shape(1)});
  const MapArgs args{rows_of(x, "x", {rows, width}), factors, rows_of(out), tanh, width,
                     cpu.split(rows, width)};
  cpu.dispatch(args, args.rows.parts);
  return out;
}

Activation read_activation(nb::handle activation) {
  return {field<float>(activation, "slope"), field<float>(activation, "cubic"),
          field<float>(activation, "limit"), field<float>(activation, "shift")};
}

void bind_activation(nb::class_<Cpu>& cpu) {
  cpu.def("gate", gate, "gate"_as_is, "up"_as_is, "activation"_a)
      .def("multiply", multiply, "gate"_as_is, "x"_as_is, "sigmoid"_a)
      .def("relu2", relu2, "x"_as_is)
      .def("gelu", gelu, "x"_as_is, "tanh"_a)
      .def("clamp", clamp, "x"_as_is, "low"_a, "high"_a);
}

}  // namespace whimbrel

#endif
