// The tensor family: scratch memory, and copying, adding and scaling rows.
#ifndef WHIMBREL_ISA
#include "ops/activation.h"

namespace whimbrel {
namespace {

// Gathers, scatters or adds rows. `indices` must be below `available`.
struct TakeArgs {
  Rows<const float> x;
  const int32_t* indices;
  Rows<float> out;
  int width, available;
  Split rows;
};

void copy_rows(const TakeArgs& args, int task, std::byte*) {
  for (int row = args.rows[task].begin; row < args.rows[task].end; ++row) {
    check_index("row", args.indices[row], args.available);
    std::copy_n(args.x[args.indices[row]], args.width, args.out[row]);
  }
}

Result<float> take_rows(Cpu& cpu, const Floats2& x, const Indices& indices) {
  const int rows = extent(indices, 0), available = extent(x, 0), width = extent(x, 1);
  const auto out = cpu.result<float>({indices.shape(0), x.shape(1)});
  const TakeArgs args{rows_of(x, "x", {available, width}),
                      contiguous(indices, "rows", {rows}),
                      rows_of(out),
                      width,
                      available,
                      cpu.split(rows, width)};
  cpu.submit(copy_rows, args, args.rows.parts);
  return out;
}

void scatter_rows(const TakeArgs& args, int task, std::byte*) {
  for (int row = args.rows[task].begin; row < args.rows[task].end; ++row) {
    const int target = args.indices ? args.indices[row] : row;
    check_index("row", target, args.available);
    std::copy_n(args.x[row], args.width, args.out[target]);
  }
}

void put_rows(Cpu& cpu, const Floats2& x, const Array<float, 2>& target,
              const std::optional<Array<const int32_t, 1>>& indices) {
  const int rows = extent(x, 0), width = extent(x, 1);
  const int available = indices ? extent(target, 0) : rows;
  const TakeArgs args{rows_of(x, "x", {rows, width}),
                      indices ? contiguous(*indices, "rows", {rows}) : nullptr,
                      rows_of(target, "target", {available, width}),
                      width,
                      available,
                      cpu.split(rows, width)};
  cpu.submit(scatter_rows, args, args.rows.parts);
}

void add_rows(const TakeArgs& args, int task, std::byte*) {
  for (int row = args.rows[task].begin; row < args.rows[task].end; ++row) {
    std::transform(args.x[row], args.x[row] + args.width, args.out[row], args.out[row],
                   std::plus{});
  }
}

void add(Cpu& cpu, const Floats2& x, const Array<float, 2>& total) {
  const int rows = extent(x, 0), width = extent(x, 1);
  const TakeArgs args{
      rows_of(x, "x", {rows, width}), nullptr, rows_of(total, "total", {rows, width}), width, rows,
      cpu.split(rows, width)};
  cpu.submit(add_rows, args, args.rows.parts);
}

Result<float> scale_rows(Cpu& cpu, const Floats2& x, const Floats2& factors) {
  return map_rows(cpu, x, rows_of(factors, "factors", {extent(x, 0), 1}));
}

Result<float> scratch(Cpu& cpu, uint32_t rows, uint32_t width) {
  return cpu.result<float>({rows, width});
}

}  // namespace

void bind_tensor(nb::class_<Cpu>& cpu) {
  cpu.def("add", add, "x"_as_is, "total"_as_is)
      .def("scale_rows", scale_rows, "x"_as_is, "factors"_as_is)
      .def("scratch", scratch, "rows"_a, "width"_a)
      .def("put_rows", put_rows, "x"_as_is, "target"_as_is, "rows"_as_is.none())
      .def("take_rows", take_rows, "x"_as_is, "rows"_as_is);
}

}  // namespace whimbrel

#endif
