// RoPE and the write to the KV cache, the planning of attention, and their bindings. The attention
// kernels are in `attention/`.
#include "ops/attention.h"

#ifdef WHIMBREL_ISA
#include "ops/attention/runs.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

// Norms a head of `dim` values, and rotates the first `width` of them.
void rotate(const float* x, const Norm& norm, const float* cos_sin, int width, int dim,
            float* out) {
  if (norm.width) {
    apply(norm, x, out);
    x = out;
  }
  if (x != out) std::memcpy(out + width, x + width, (dim - width) * sizeof(float));
  const int half = width / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats a = load_first(x + i, left), b = load_first(x + half + i, left);
    const Floats cos = load_first(cos_sin + i, left), sin = load_first(cos_sin + half + i, left);
    store_first(out + i, left, a * cos - b * sin);
    store_first(out + half + i, left, b * cos + a * sin);
  }
}

// Converts a head to the cache's element type, and pads it to whole runs with zeros.
template <class T>
void narrow_head(const float* x, int dim, float factor, T* out) {
  for (int i = 0; i < round_up(dim, kRun); i += kLanes) {
    store(out + i, narrow(load_first(x + min(i, dim), dim - i) * factor, T{}));
  }
}

template <class T>
void store_token(const RopeArgs& args, int token, int head, float* scratch) {
  const Cache& cache = args.cache;
  const int dim = cache.head_dim, padded = cache.padded_dim();
  const int position = args.positions[token], slot = args.slots[token];
  check_index("position", position, args.table_rows);
  const float* cos_sin = args.cos_sin.data ? args.cos_sin[position] : nullptr;
  for (int i = 0; i < args.group; ++i) {
    float* q = args.q[token] + (head * args.group + i) * dim;
    rotate(q, args.query_norm, cos_sin, args.rotary_dim, dim, q);
    for (int j = 0; args.query_scales && j < dim; ++j) q[j] *= args.query_scales[position];
  }
  if (args.rotated_keys.data) {
    float* out = args.rotated_keys[token] + head * dim;
    return rotate(args.k[token] + head * dim, args.key_norm, cos_sin, args.rotary_dim, dim, out);
  }

  check_index("cache slot", slot, long{cache.pages} * kPageSize);
  const int page = slot / kPageSize, row = slot % kPageSize;
  auto* narrowed = reinterpret_cast<T*>(scratch + padded);
  rotate(args.k[token] + head * dim, args.key_norm, cos_sin, args.rotary_dim, dim, scratch);
  narrow_head(scratch, dim, args.key_factor, narrowed);
  T* keys = cache.keys<T>(page, head) + place_in_run<T>(row);
  for (int i = 0; i < dim; ++i) keys[i * kRun] = narrowed[i];

  narrow_head(args.v[token] + head * dim, dim, args.value_factor, narrowed);
  T* __restrict values = cache.values<T>(page, head) + row * padded;
  for (int run = 0; run < padded; run += kRun) {
    for (int i = 0; i < kHalfRun; ++i) {
      values[run + place_in_run<T>(i)] = narrowed[run + i];
      values[run + place_in_run<T>(i + kHalfRun)] = narrowed[run + i + kHalfRun];
    }
  }
}

}  // namespace

template <>
void kernel(const RopeArgs& args, int task, std::byte* scratch) {
  const Span items = args.items[task];
  with_cache_element(args.cache.element, [&]<class T>(T) {
    // Token by token, since a token's heads lie together.
    const int heads = args.cache.kv_heads;
    for (int tile = items.begin / heads; tile * heads < items.end; ++tile) {
      const Span own{max(items.begin - tile * heads, 0), min(items.end - tile * heads, heads)};
      for (int token = tile * args.tile; token < min((tile + 1) * args.tile, args.tokens);
           ++token) {
        for (int head = own.begin; head < own.end; ++head) {
          store_token<T>(args, token, head, reinterpret_cast<float*>(scratch));
        }
      }
    }
  });
}

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {
namespace {

constexpr int kItemRows = 96;        // query rows that share one pass over the keys
constexpr int kMaxPartials = 16384;  // past this many blocks there is enough work without splitting
constexpr int kLongBlocks = 16;      // a request this long could delay even a large batch
constexpr int kFewQueries = 8;       // as in decode, or in verifying draft tokens

// Checks a request's offsets and page ids, and returns its page table.
const int32_t* check_request(const AttentionArgs& args, int request) {
  const int begin = args.query_starts[request], end = args.query_starts[request + 1];
  const int keys = args.key_lengths[request], table = args.page_starts[request];
  check_index("query offset", end, args.tokens + 1L);
  check_index("query offset", begin, end + 1L);
  check_index("page table offset", table, args.page_table_size + 1L);
  check_index("key length", keys, long{args.page_table_size - table} * kPageSize + 1);
  if (args.causal || args.window) check_index("query count", end - begin, keys + 1L);
  for (int i = 0; i < divide_up(keys, kPageSize); ++i) {
    check_index("page", args.pages[table + i], args.cache.pages);
  }
  return args.pages + table;
}

// The key blocks that any of the item's tokens attends to.
Span blocks_seen(const AttentionArgs& args, const AttentionItem& item) {
  int first = item.keys;
  for (int token = item.tokens.begin; token < item.tokens.end && first > 0; ++token) {
    first = std::min(first, args.ranges(item, token, args.path(item, token)).begin);
  }
  return {first / kKeyBlock, divide_up(item.keys, kKeyBlock)};
}

// Lists an item for each key block of one request's split heads, which are the merges from `first`
// on. They are in the order of memory, where a page's heads lie together.
void list_blocks(const AttentionArgs& args, int first, AttentionPlan& plan) {
  if (first == plan.merges) return;
  const Span blocks = args.merges[first].blocks;
  for (int block = blocks.begin; block < blocks.end; ++block) {
    for (int merge = first; merge < plan.merges; ++merge) {
      AttentionItem& item = args.items[plan.items++] = args.merges[merge];
      item.blocks = {block, block + 1};
      item.partial += (block - blocks.begin) * item.tokens.size();
    }
  }
}

// Checks the batch and lists its items. One task.
void plan_attention(const AttentionArgs& args, int, std::byte*) {
  AttentionPlan plan{};
  int partials = 0;
  for (int request = 0; request < args.requests; ++request) {
    const int32_t* pages = check_request(args, request);
    const Span queries{args.query_starts[request], args.query_starts[request + 1]};
    const int first_merge = plan.merges;
    for (int head = 0; head < args.cache.kv_heads; ++head) {
      for (int first = queries.begin; first < queries.end; first += args.tile) {
        const Span tokens{first, std::min(first + args.tile, queries.end)};
        const int length = args.key_lengths[request], later = queries.end - tokens.end;
        const int ahead = args.causal ? 0 : args.window ? args.window - 1 : later;
        const int keys = length - std::max(later - ahead, 0), shift = length - queries.end;
        AttentionItem item{tokens, {}, head, keys, pages, -1, shift};
        for (int token = first; args.masks && token < tokens.end; ++token) {
          if (!args.path(item, token).is_valid()) throw_out_of_range("mask", args.masks[token], 0);
        }
        const Span blocks = item.blocks = blocks_seen(args, item);
        const bool worth_splitting = queries.size() <= std::min(kFewQueries, args.tile) &&
                                     blocks.size() > (args.few_heads ? 1 : kLongBlocks);
        if (!worth_splitting || partials + blocks.size() * tokens.size() > args.max_partials) {
          args.items[plan.items++] = item;
          continue;
        }
        item.partial = partials;
        args.merges[plan.merges++] = item;
        partials += blocks.size() * tokens.size();
      }
    }
    list_blocks(args, first_merge, plan);
  }
  *args.plan = plan;
}

size_t attention_scratch(const AttentionArgs& args) {
  const size_t rows = round_up(args.tile * args.group, kMaxTileRows) + kMaxTileRows;
  const size_t tile = kMaxTileRows * (kKeyBlock + args.state_floats());
  return (rows * (args.cache.padded_dim() + args.state_floats()) + tile) * sizeof(float);
}

int group_size(int heads, const Cache& cache) {
  require(heads > 0 && heads % cache.kv_heads == 0, "the heads are no multiple of the key heads");
  return heads / cache.kv_heads;
}

RopeArgs read_rope(Cpu& cpu, const Array<float, 3>& q, const Floats3& k, const Floats3& v,
                   nb::handle rotary, const Cache& cache, nb::handle batch) {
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
  if (const auto table = field<std::optional<Floats2>>(rotary, "cos_sin")) {
    args.table_rows = extent(*table, 0);
    args.rotary_dim = extent(*table, 1);
    require(args.rotary_dim <= dim && args.rotary_dim % 2 == 0, "cos_sin does not fit a head");
    args.cos_sin = rows_of(*table, "cos_sin", {args.table_rows, args.rotary_dim});
  }
  if (const auto table = field<std::optional<Array<const float, 1>>>(rotary, "query_scales")) {
    args.table_rows = std::min(args.table_rows, extent(*table, 0));
    args.query_scales = contiguous(*table, "query_scales", {extent(*table, 0)});
  }
  args.positions = vector_field<int32_t>(batch, "positions", tokens);
  args.slots = vector_field<int32_t>(batch, "slots", tokens);
  args.cache = cache;
  args.tokens = tokens;
  args.group = group_size(heads, cache);
  // The tokens of a page share cache lines, so in prefill they go to one thread.
  args.tile = field<int>(batch, "max_queries") > 1 ? kPageSize : 1;
  const int items = divide_up(tokens, args.tile) * cache.kv_heads;
  args.items = cpu.split(items, int64_t{args.tile} * dim * (args.group + kPageSize));
  return args;
}

void rope_store(Cpu& cpu, const Array<float, 3>& q, const Floats3& k, const Floats3& v,
                nb::handle rotary, OwnedCache& owned, nb::handle batch, nb::handle scales) {
  RopeArgs args = read_rope(cpu, q, k, v, rotary, owned.layout, batch);
  args.key_factor = 1 / field<double>(scales, "key");
  args.value_factor = 1 / field<double>(scales, "value");
  cpu.dispatch(args, args.items.parts, 2 * args.cache.padded_dim() * sizeof(float));
}

Result<float> encoder_attention(Cpu& cpu, const Array<float, 3>& q, const Floats3& k,
                                const Floats3& v, nb::handle rotary, const OwnedCache& owned,
                                nb::handle batch, float scale, int window) {
  RopeArgs rope = read_rope(cpu, q, k, v, rotary, owned.layout, batch);
  const int tokens = rope.tokens, heads = extent(q, 1), dim = rope.cache.head_dim;
  const int requests = extent(field<Indices>(batch, "key_lengths"), 0);
  require(window >= 0, "the window is negative");
  const auto out = cpu.result<float>({q.shape(0), q.shape(1), q.shape(2)});
  EncoderArgs args{
      .q = {rope.q.data, rope.q.stride},
      .k = rope.k,
      .v = rope.v,
      .out = rows_of(out),
      .query_starts = vector_field<int32_t>(batch, "query_starts", requests + 1),
      .tokens = tokens,
      .requests = requests,
      .heads = heads,
      .group = rope.group,
      .head_dim = dim,
      .window = window,
      .scale = scale,
      .in_bfloats = owned.layout.element == Element::kBFloat16 && cpu.isa.multiplies_bfloats};
  Temporary<float> keys;
  if (rope.cos_sin.data || rope.query_scales || rope.query_norm.width || rope.key_norm.width) {
    // An odd number of lines keeps the rows out of each other's cache sets.
    const ptrdiff_t stride = (divide_up(rope.cache.kv_heads * dim, 16) | 1) * 16;
    keys = cpu.temporary<float>(tokens * stride);
    rope.rotated_keys = {keys.get(), stride};
    args.k = {keys.get(), stride};
    cpu.dispatch(rope, rope.items.parts);
  }
  const size_t scratch = (3 * dim + kEncoderKeys) * kEncoderQueries * sizeof(float);
  cpu.dispatch(args, divide_up(tokens, kEncoderSpan) * heads, scratch);
  return out;
}

Result<float> attention(Cpu& cpu, const Floats3& q, const OwnedCache& owned, nb::handle batch,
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
  require(args.causal || !args.chunk, "a chunk must be causal");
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
  args.prefers_one_stream = cpu.isa.prefers_one_stream;
  args.in_bfloats = cpu.isa.multiplies_bfloats;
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
  cpu.dispatch(args, &args.plan->items, attention_scratch(args));
  cpu.dispatch(MergeArgs{args}, &args.plan->merges);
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
      .def("encoder_attention", encoder_attention, "q"_as_is, "k"_as_is, "v"_as_is, "rotary"_a,
           "cache"_a, "batch"_a, "scale"_a, "window"_a)
      .def("attention", attention, "q"_as_is, "cache"_a, "batch"_a, "scale"_a, "variant"_a);
}

}  // namespace whimbrel

#endif
