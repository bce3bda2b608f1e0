// The key-value cache and the two ops on it.
#include "bindings/cpu.h"
#include "bindings/params.h"

namespace whimbrel {
namespace {

using namespace nb::literals;
using Heads = Array<const float, 3>;
using Indices = Array<const int32_t, 1>;

constexpr int kItemRows = 96;        // of queries, which share one pass over the keys
constexpr int kMaxPartials = 16384;  // past this many blocks there is enough work without splitting

int group_size(int heads, const Cache& cache) {
  require(heads > 0 && heads % cache.kv_heads == 0, "the heads are no multiple of the key heads");
  return heads / cache.kv_heads;
}

void rope_store(Cpu& cpu, const Array<float, 3>& q, const Heads& k, const Heads& v,
                nb::handle rotary, OwnedCache& owned, nb::handle batch, nb::handle scales) {
  const Cache& cache = owned.layout;
  const int tokens = extent(q, 0), heads = extent(q, 1), dim = cache.head_dim;
  RopeArgs args{};
  args.q = rows_of(q, "q", {tokens, heads, dim});
  args.k = rows_of(k, "k", {tokens, cache.kv_heads, dim});
  args.v = rows_of(v, "v", {tokens, cache.kv_heads, dim});
  args.query_norm = read_norm(rotary.attr("query_norm"));
  args.key_norm = read_norm(rotary.attr("key_norm"));
  for (const Norm& norm : {args.query_norm, args.key_norm}) {
    require(norm.width == 0 || norm.width == dim, "a head's norm is not as wide as the head");
  }
  args.table_rows = INT_MAX;
  if (const auto table = field<std::optional<Array<const float, 2>>>(rotary, "cos_sin")) {
    args.table_rows = extent(*table, 0);
    args.cos_sin = rows_of(*table, "cos_sin", {args.table_rows, dim});
  }
  if (const auto table = field<std::optional<Array<const float, 1>>>(rotary, "query_scales")) {
    args.table_rows = std::min(args.table_rows, extent(*table, 0));
    args.query_scales = contiguous(*table, "query_scales", {extent(*table, 0)});
  }
  args.key_factor = 1 / field<double>(scales, "key");
  args.value_factor = 1 / field<double>(scales, "value");
  args.positions = vector_field<int32_t>(batch, "positions", tokens);
  args.slots = vector_field<int32_t>(batch, "slots", tokens);
  args.cache = cache;
  args.tokens = tokens;
  args.group = group_size(heads, cache);
  // The tokens of a page share cache lines, so in a prompt they go to one thread.
  args.tile = field<int>(batch, "max_queries") > 1 ? kPageSize : 1;
  const int items = divide_up(tokens, args.tile) * cache.kv_heads;
  args.items = cpu.split(items, int64_t{args.tile} * dim * (args.group + kPageSize));
  cpu.submit(cpu.kernels.rope_store, args, args.items.parts,
             2 * cache.padded_dim() * sizeof(float));
}

Result<float> attention(Cpu& cpu, const Heads& q, const OwnedCache& owned, nb::handle batch,
                        float scale, nb::handle variant) {
  const Cache& cache = owned.layout;
  const auto key_lengths = field<Indices>(batch, "key_lengths"),
             pages = field<Indices>(batch, "pages");
  const int tokens = extent(q, 0), heads = extent(q, 1), requests = extent(key_lengths, 0);
  const auto out = cpu.result<float>({q.shape(0), q.shape(1), q.shape(2)});
  AttentionArgs args{};
  args.q = rows_of(q, "q", {tokens, heads, cache.head_dim});
  args.out = rows_of(out);
  args.cache = cache;
  args.scale = scale * field<float>(variant.attr("scales"), "key");
  args.value_scale = field<float>(variant.attr("scales"), "value");
  args.soft_cap = positive_or_zero<float>(variant, "soft_cap");
  args.window = positive_or_zero<int>(variant, "window");
  args.chunk = positive_or_zero<int>(variant, "chunk");
  args.causal = field<bool>(variant, "causal");
  require(args.causal || !(args.window || args.chunk), "a window or a chunk must be causal");
  args.sinks = optional_vector_field<float>(variant, "sinks", heads);
  args.masks = args.causal ? optional_vector_field<int32_t>(batch, "masks", tokens) : nullptr;
  args.tokens = tokens;
  args.requests = requests;
  args.group = group_size(heads, cache);
  args.query_starts = vector_field<int32_t>(batch, "query_starts", requests + 1);
  args.key_lengths = contiguous(key_lengths, "key_lengths", {requests});
  args.page_starts = vector_field<int32_t>(batch, "page_starts", requests + 1);
  args.page_table_size = extent(pages, 0);
  args.pages = contiguous(pages, "pages", {args.page_table_size});

  const size_t streams = size_t{1} * requests * cache.kv_heads;
  args.tile = std::max(1, kItemRows / args.group);
  args.prefers_one_stream = cpu.kernels.prefers_one_stream;
  args.few_heads = streams < 8u * cpu.pool.threads();
  const size_t blocks = divide_up(field<int>(batch, "max_keys"), kKeyBlock);
  args.max_partials = std::min<size_t>(kMaxPartials, blocks * tokens * cache.kv_heads);
  const size_t whole_items = size_t{1} * (tokens / args.tile) * cache.kv_heads + streams;
  const auto plan = cpu.temporary<AttentionPlan>(1);
  const auto items = cpu.temporary<AttentionItem>(whole_items + args.max_partials);
  const auto merges = cpu.temporary<AttentionItem>(streams);
  const auto partials =
      cpu.temporary<float>(size_t{1} * args.max_partials * args.group * args.state_floats());
  args.plan = plan.get();
  args.items = items.get();
  args.merges = merges.get();
  args.partials = partials.get();

  cpu.submit(plan_attention, args, 1);
  cpu.submit(cpu.kernels.attend, args, &args.plan->items, attention_scratch(args));
  cpu.submit(cpu.kernels.merge, args, &args.plan->merges);
  return out;
}

}  // namespace

OwnedCache::OwnedCache(int pages, int kv_heads, int head_dim, Element element)
    : layout{nullptr, element, pages, kv_heads, head_dim} {
  require(pages > 0 && kv_heads > 0, "a cache cannot be empty");
  require(head_dim > 0 && head_dim <= 4096 && head_dim % 2 == 0, "unsupported head size");
  bytes = size_t{1} * whimbrel::bytes(element) * pages * kv_heads * layout.head_elements();
  data = allocate(bytes);
  layout.data = data.get();
}

void bind_attention(nb::module_& module, nb::class_<Cpu>& cpu) {
  module.attr("PAGE_SIZE") = kPageSize;
  nb::class_<OwnedCache>(module, "Cache")
      .def(nb::init<int, int, int, Element>())
      .def("bytes", [](OwnedCache& cache) { return wrap<uint8_t>(cache.data, {cache.bytes}); });
  cpu.def("rope_store", rope_store, "q"_as_is, "k"_as_is, "v"_as_is, "rotary"_a, "cache"_a,
          "batch"_a, "scales"_a)
      .def("attention", attention, "q"_as_is, "cache"_a, "batch"_a, "scale"_a, "variant"_a);
}

}  // namespace whimbrel
