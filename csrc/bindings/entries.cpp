// The ops that make and store the vectors of latent attention and the indexer.
#include "bindings/entries.h"

#include <nanobind/stl/tuple.h>

#include "bindings/cpu.h"

namespace whimbrel {
namespace {

using namespace nb::literals;
using Floats2 = Array<const float, 2>;
using Indices = Array<const int32_t, 1>;

auto key_ranges(Cpu& cpu, nb::handle batch, int ratio, int window) {
  const int tokens = extent(field<Indices>(batch, "positions"), 0);
  const int requests = extent(field<Indices>(batch, "key_lengths"), 0);
  require(ratio > 0 && window >= 0, "the ratio or the window is out of range");
  const auto column = [&] { return cpu.result<int32_t>({size_t(tokens)}); };
  const auto starts = column(), ends = column(), tables = column();
  const KeyRangeArgs args{vector_field<int32_t>(batch, "positions", tokens),
                          vector_field<int32_t>(batch, "query_starts", requests + 1),
                          vector_field<int32_t>(batch, "page_starts", requests + 1),
                          starts.data(),
                          ends.data(),
                          tables.data(),
                          tokens,
                          requests,
                          ratio,
                          window};
  cpu.submit(find_key_ranges, args, 1);
  return std::tuple(starts, ends, tables);
}

void rotate(Cpu& cpu, const Array<float, 3>& x, const Indices& positions, nb::handle rope,
            bool inverse) {
  const int tokens = extent(x, 0), heads = extent(x, 1), width = extent(x, 2);
  const RotateArgs args{grid_of(x, "x", {tokens, heads, width}),
                        contiguous(positions, "positions", {tokens}),
                        read_turn(rope, width),
                        inverse,
                        heads,
                        cpu.split(tokens, int64_t{heads} * width)};
  cpu.submit(cpu.kernels.rotate, args, args.tokens.parts, entry_scratch(width));
}

auto index_queries(Cpu& cpu, const Array<const float, 3>& q, const Floats2& weights,
                   const Indices& positions, nb::handle rope, nb::handle given_format,
                   float softmax_scale, float head_scale) {
  const IndexFormat format = read_index_format(given_format);
  const int tokens = extent(q, 0), heads = extent(q, 1);
  const auto values = cpu.result<uint8_t>({q.shape(0), q.shape(1), size_t(format.value_bytes())});
  const auto scales = cpu.result<uint8_t>({q.shape(0), q.shape(1), 4});
  const auto folded = cpu.result<float>({q.shape(0), q.shape(1)});
  const QueryArgs args{grid_of(q, "q", {tokens, heads, format.width}),
                       rows_of(weights, "weights", {tokens, heads}),
                       contiguous(positions, "positions", {tokens}),
                       read_turn(rope, format.width),
                       format,
                       softmax_scale,
                       head_scale,
                       {grid_of(values), grid_of(scales)},
                       rows_of(folded),
                       heads,
                       cpu.split(tokens, int64_t{heads} * format.width)};
  cpu.submit(cpu.kernels.index_queries, args, args.tokens.parts, entry_scratch(format.width));
  return std::tuple(values, scales, folded);
}

// `args` has its format, cache and width.
void store(Cpu& cpu, StoreArgs args, int entries, const Floats2& x, nb::handle norm,
           nb::handle rope, nb::handle batch, int ratio) {
  const int tokens = extent(x, 0);
  require(ratio > 0 && entries == divide_up(kPageSize, ratio),
          "the cache's pages do not suit the ratio");
  args.x = rows_of(x, "x", {tokens, args.width});
  args.norm = read_norm(norm);
  require(args.norm.width <= args.width, "the norm's weight is wider than x");
  args.rope = read_turn(rope, args.width);
  args.positions = vector_field<int32_t>(batch, "positions", tokens);
  args.slots = vector_field<int32_t>(batch, "slots", tokens);
  args.ratio = ratio;
  args.tokens = cpu.split(tokens, args.width);
  cpu.submit(cpu.kernels.store_entries, args, args.tokens.parts, entry_scratch(args.width));
}

void store_latents(Cpu& cpu, const Floats2& x, nb::handle norm, nb::handle rope, nb::handle format,
                   const Array<uint8_t, 3>& cache, nb::handle batch, int ratio) {
  StoreArgs args{};
  args.latent = read_latent_format(format);
  args.width = args.latent.width();
  args.pages = extent(cache, 0);
  args.cache.values =
      grid_of(cache, "cache", {args.pages, extent(cache, 1), args.latent.row_bytes()});
  store(cpu, args, extent(cache, 1), x, norm, rope, batch, ratio);
}

void store_index_keys(Cpu& cpu, const Floats2& x, nb::handle norm, nb::handle rope,
                      nb::handle format, nb::handle keys, nb::handle batch, int ratio) {
  StoreArgs args{};
  args.index = read_index_format(format);
  args.width = args.index.width;
  const ShapedVectors cache = read_vectors<uint8_t>(keys, args.index, true);
  args.pages = cache.outer;
  args.cache = cache.vectors;
  store(cpu, args, cache.inner, x, norm, rope, batch, ratio);
}

Result<float> compress(Cpu& cpu, const Floats2& values, const Floats2& gates, const Floats2& bias,
                       const Array<float, 3>& state, const Indices& slots, nb::handle ranges,
                       bool overlap) {
  const int tokens = extent(values, 0), width = extent(values, 1), ratio = extent(bias, 0);
  const int size = overlap ? width / 2 : width, pages = extent(state, 0);
  require(ratio > 0 && size > 0 && width % size == 0,
          "a compressor's ratio or width is out of range");
  const auto out = cpu.result<float>({values.shape(0), size_t(size)});
  const CompressArgs args{rows_of(values, "values", {tokens, width}),
                          rows_of(gates, "gates", {tokens, width}),
                          rows_of(bias, "bias", {ratio, width}),
                          grid_of(state, "state", {pages, kPageSize, 2 * width}),
                          contiguous(slots, "slots", {tokens}),
                          read_key_ranges(ranges, tokens, pages, kPageSize),
                          rows_of(out),
                          width,
                          size,
                          ratio,
                          cpu.split(tokens, 4 * int64_t{width})};
  cpu.submit(keep_state, args, args.tokens.parts);
  cpu.submit(cpu.kernels.compress, args, args.tokens.parts, entry_scratch(size));
  return out;
}

}  // namespace

void bind_entries(nb::class_<Cpu>& cpu) {
  cpu.def("key_ranges", key_ranges)
      .def("rotate", rotate, "x"_as_is, "positions"_as_is, "rope"_a, "inverse"_a)
      .def("index_queries", index_queries, "q"_as_is, "weights"_as_is, "positions"_as_is, "rope"_a,
           "format"_a, "softmax_scale"_a, "head_scale"_a)
      .def("store_latents", store_latents, "x"_as_is, "norm"_a, "rope"_a, "format"_a, "cache"_as_is,
           "batch"_a, "ratio"_a)
      .def("store_index_keys", store_index_keys, "x"_as_is, "norm"_a, "rope"_a, "format"_a,
           "keys"_a, "batch"_a, "ratio"_a)
      .def("compress", compress, "values"_as_is, "gates"_as_is, "bias"_as_is, "state"_as_is,
           "slots"_as_is, "ranges"_a, "overlap"_a);
}

}  // namespace whimbrel
