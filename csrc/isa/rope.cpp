// RoPE on queries and keys, and the write to the cache. Needs two padded heads of floats as
// scratch.
#include "isa/kernels.h"
#include "isa/runs.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

void rotate(const float* x, const Norm& norm, const float* cos_sin, int dim, float* out) {
  if (norm.width) {
    apply(norm, x, out);
    x = out;
  }
  if (!cos_sin) return void(std::memmove(out, x, dim * sizeof(float)));
  const int half = dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats a = load_first(x + i, left), b = load_first(x + half + i, left);
    const Floats cos = load_first(cos_sin + i, left), sin = load_first(cos_sin + half + i, left);
    store_first(out + i, left, a * cos - b * sin);
    store_first(out + half + i, left, b * cos + a * sin);
  }
}

// Pads to whole runs with zeros.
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
  check_index("cache slot", slot, long{cache.pages} * kPageSize);
  const float* cos_sin = args.cos_sin.data ? args.cos_sin[position] : nullptr;
  for (int i = 0; i < args.group; ++i) {
    float* q = args.q[token] + (head * args.group + i) * dim;
    rotate(q, args.query_norm, cos_sin, dim, q);
    for (int j = 0; args.query_scales && j < dim; ++j) q[j] *= args.query_scales[position];
  }

  const int page = slot / kPageSize, row = slot % kPageSize;
  auto* narrowed = reinterpret_cast<T*>(scratch + padded);
  rotate(args.k[token] + head * dim, args.key_norm, cos_sin, dim, scratch);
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

void rope_store(const RopeArgs& args, int task, std::byte* scratch) {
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
