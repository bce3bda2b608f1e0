// Latent attention, and the indexer's logits and choice.
#include "bindings/cpu.h"
#include "bindings/entries.h"

namespace whimbrel {
namespace {

using namespace nb::literals;
using Heads = Array<const float, 3>;
using Floats2 = Array<const float, 2>;

constexpr int kMaxHeads = 1024;
constexpr size_t kLogitBytes = size_t{16} << 20;  // of scratch, unless one tile of rows needs more

Latents read_latents(nb::handle given, const LatentFormat& format, int tokens) {
  const auto cache = field<Array<const uint8_t, 3>>(given, "cache");
  const int pages = extent(cache, 0), entries = extent(cache, 1);
  Latents keys{grid_of(cache, "cache", {pages, entries, format.row_bytes()}),
               read_key_ranges(given.attr("ranges"), tokens, pages, entries),
               {},
               0};
  if (const auto chosen = field<std::optional<Array<const int32_t, 2>>>(given, "chosen")) {
    keys.chosen_count = extent(*chosen, 1);
    keys.chosen = rows_of(*chosen, "chosen", {tokens, keys.chosen_count});
  }
  return keys;
}

Result<float> attend_latents(Cpu& cpu, const Heads& plain, const Heads& rotary,
                             const nb::list& keys, nb::handle format, float scale,
                             bool whole_values, const std::optional<Array<const float, 1>>& sinks) {
  const int tokens = extent(plain, 0), heads = extent(plain, 1);
  require(heads > 0 && heads <= kMaxHeads, "the number of heads is out of range");
  require(keys.size() == 1 || keys.size() == 2, "there must be one or two sets of keys");
  LatentArgs args{};
  args.format = read_latent_format(format);
  args.plain = grid_of(plain, "plain", {tokens, heads, args.format.plain});
  args.rotary = grid_of(rotary, "rotary", {tokens, heads, args.format.rotary});
  for (nb::handle set : keys) args.keys[args.sets++] = read_latents(set, args.format, tokens);
  args.scale = scale;
  args.sinks = sinks ? contiguous(*sinks, "sinks", {heads}) : nullptr;
  args.heads = heads;
  args.values = whole_values ? args.format.width() : args.format.plain;
  const auto out = cpu.result<float>({plain.shape(0), plain.shape(1), size_t(args.values)});
  args.out = rows_of(out);
  if (cpu.pool.threads() == 1 || tokens >= 4 * cpu.pool.threads()) {
    cpu.submit(cpu.kernels.attend_latents, args, tokens, args.scratch_bytes());
    return out;
  }
  const auto partials = cpu.temporary<float>(tokens * kMaxSegments * args.state_floats());
  args.partials = partials.get();
  cpu.submit(cpu.kernels.attend_latents, args, tokens * kMaxSegments, args.scratch_bytes());
  cpu.submit(cpu.kernels.merge_latents, args, tokens, args.scratch_bytes());
  return out;
}

IndexArgs read_index(nb::handle q, const Floats2& weights, nb::handle keys, nb::handle format,
                     nb::handle ranges) {
  IndexArgs args{};
  args.format = read_index_format(format);
  const ShapedVectors queries =
      read_vectors<const uint8_t>(q, args.format, args.format.encoding == Encoding::kFp4);
  const ShapedVectors cache = read_vectors<const uint8_t>(keys, args.format, true);
  args.q = queries.vectors;
  args.keys = cache.vectors;
  args.rows = {0, queries.outer};
  args.heads = queries.inner;
  require(args.heads > 0 && args.heads <= kMaxHeads, "the number of heads is out of range");
  args.weights = rows_of(weights, "weights", {queries.outer, args.heads});
  args.ranges = read_key_ranges(ranges, queries.outer, cache.outer, cache.inner);
  return args;
}

void submit_logits(Cpu& cpu, IndexArgs args) {
  const int tiles = divide_up(args.rows.size(), kIndexRows);
  if (!tiles) return;
  args.parts = divide_up(4 * cpu.pool.threads(), tiles);
  cpu.submit(cpu.kernels.index_logits, args, tiles * args.parts, args.scratch_bytes());
}

Result<float> index_logits(Cpu& cpu, nb::handle q, const Floats2& weights, nb::handle keys,
                           nb::handle format, nb::handle ranges, nb::handle columns) {
  IndexArgs args = read_index(q, weights, keys, format, ranges);
  args.columns = field<int>(columns, "count");
  args.relative = field<bool>(columns, "relative");
  args.clean = field<bool>(columns, "clean");
  require(args.columns >= 0 && args.columns <= INT_MAX / 4,
          "the number of columns is out of range");
  const auto blocks = field<std::optional<Array<const int32_t, 2>>>(columns, "blocks");
  require(args.relative + args.clean + blocks.has_value() <= 1, "the columns have two layouts");
  if (blocks) {
    args.block_size = field<int>(columns, "block_size");
    require(std::has_single_bit(unsigned(args.block_size)) && args.columns % args.block_size == 0,
            "the block size must be a power of two that divides the columns");
    args.blocks = rows_of(*blocks, "blocks", {args.rows.end, args.columns / args.block_size});
  }
  const auto out = cpu.result<float>({weights.shape(0), size_t(args.columns)});
  args.logits = rows_of(out);
  submit_logits(cpu, args);
  return out;
}

Result<int32_t> select(Cpu& cpu, nb::handle q, const Floats2& weights, nb::handle keys,
                       nb::handle format, nb::handle ranges, int count) {
  require(count > 0, "at least one key must be chosen");
  IndexArgs args = read_index(q, weights, keys, format, ranges);
  const int tokens = args.rows.end;
  const auto chosen = cpu.result<int32_t>({weights.shape(0), size_t(count)});
  const size_t row_bytes = std::max(args.ranges.limit, 1) * sizeof(float);
  const int step = std::max<size_t>(kLogitBytes / row_bytes / kIndexRows, 1) * kIndexRows;
  const auto logits = cpu.temporary<float>(size_t{1} * std::min(step, tokens) * args.ranges.limit);
  args.count = count;
  args.columns = args.ranges.limit;
  args.logits = {logits.get(), args.columns};
  args.chosen = rows_of(chosen);
  for (int first = 0; first < tokens; first += step) {
    args.rows = {first, std::min(first + step, tokens)};
    submit_logits(cpu, args);
    cpu.submit(select_keys, args, args.rows.size(), kSelectScratch + row_bytes);
  }
  return chosen;
}

}  // namespace

void bind_latent(nb::class_<Cpu>& cpu) {
  cpu.def("attend_latents", attend_latents, "plain"_as_is, "rotary"_as_is, "keys"_a, "format"_a,
          "scale"_a, "whole_values"_a, "sinks"_as_is.none())
      .def("index_logits", index_logits, "q"_a, "weights"_as_is, "keys"_a, "format"_a, "ranges"_a,
           "columns"_a)
      .def("select", select, "q"_a, "weights"_as_is, "keys"_a, "format"_a, "ranges"_a, "count"_a);
}

}  // namespace whimbrel
