#include "ops/norm.h"

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {

template <>
void kernel(const NormArgs& args, int task, std::byte*) {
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

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {
namespace {

Result<float> norm(Cpu& cpu, const Floats2& x, const std::optional<Array<float, 2>>& residual,
                   nb::handle norm, float scale) {
  const int rows = extent(x, 0), width = extent(x, 1);
  const auto out = cpu.result<float>({x.shape(0), x.shape(1)});
  const NormArgs args{rows_of(x, "x", {rows, width}),
                      residual ? rows_of(*residual, "residual", {rows, width}) : Rows<float>{},
                      rows_of(out),
                      read_norm(norm),
                      scale,
                      cpu.split(rows, width)};
  require(args.norm.width == width, "the norm's weight is not as wide as x");
  cpu.dispatch(args, args.rows.parts);
  return out;
}

}  // namespace

Norm read_norm(nb::handle norm) {
  if (norm.is_none()) return {};
  using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
  const auto weight = field<Floats>(norm, "weight");
  const auto bias = field<std::optional<Floats>>(norm, "bias");
  require(weight.ndim() > 0 && weight.size() > 0 && weight.size() <= INT_MAX / 4,
          "a norm's weight is empty, or too long");
  require(!bias || bias->size() == weight.size(), "a norm's bias differs from its weight in size");
  return {weight.data(),
          bias ? bias->data() : nullptr,
          field<float>(norm, "eps"),
          static_cast<int>(weight.size()),
          extent(weight, weight.ndim() - 1),
          field<bool>(norm, "centered")};
}

void bind_norm(nb::class_<Cpu>& cpu) {
  cpu.def("norm", norm, "x"_as_is, "residual"_as_is.none(), "norm"_a, "scale"_a);
}

}  // namespace whimbrel

#endif
