// The attention family: the paged KV cache, and the kernels that write and read it.
//
// A cache is `[page][kv head][keys, values]`, all in *runs* of 32 elements. Keys are transposed,
// one run of 32 tokens for each dimension; values are `[token][dimension]`, padded to whole runs.
// Both products of attention then add `scalar * run` in a fixed order, and never sum across lanes.
// In BF16, elements i and i + 16 of a run share a 32-bit word, so that a shift or a mask widens
// them.
#pragma once

#include "ops/norm.h"

namespace whimbrel {

constexpr int kRun = 32;
constexpr int kPageSize = kRun;

// Keys are attended in blocks that begin at multiples of this. Each block is reduced on its own and
// the blocks are merged left to right, so the result is the same however the work is cut.
constexpr int kKeyBlock = 128;

struct Cache {
  std::byte* data;
  Element element;
  int pages, kv_heads, head_dim;

  int padded_dim() const { return round_up(head_dim, kRun); }
  int head_elements() const { return (head_dim + padded_dim()) * kPageSize; }

  template <class T>
  T* keys(int page, int head) const {
    return reinterpret_cast<T*>(data) + (ptrdiff_t{page} * kv_heads + head) * head_elements();
  }
  template <class T>
  T* values(int page, int head) const {
    return keys<T>(page, head) + head_dim * kPageSize;
  }
};

// Applies RoPE to queries and keys, and writes keys and values to the cache. Needs two padded heads
// of floats as scratch.
struct RopeArgs {
  Rows<float> q;
  Rows<const float> k, v;
  Rows<float> rotated_keys;   // if not null, keys go here, and nothing is cached
  Norm query_norm, key_norm;  // of width 0, for none
  Rows<const float> cos_sin;  // or null
  const float* query_scales;  // or null
  float key_factor, value_factor;
  const int32_t *positions, *slots;
  Cache cache;
  int tokens, group, table_rows;  // `group` query heads share a key head
  int rotary_dim;                 // the leading values of a head that are rotated
  int tile;                       // tokens in an item; item = tile index * kv_heads + head
  Split items;
};

// A draft token's path through its request's keys, in a tree of drafts; see `Batch.masks`.
struct Path {
  int own;        // where the token's key is stored, counted from the start of the request
  uint32_t mask;  // bit i hides the key at `own - 1 - i`

  constexpr int position() const { return own - __builtin_popcount(mask); }

  // Where the key at a position up to the token's own is stored.
  constexpr int place(int position) const {
    for (uint32_t rest = mask; rest;) {
      const int bit = 31 - __builtin_clz(rest);
      if (own - 1 - bit > position) break;
      ++position;
      rest ^= 1u << bit;
    }
    return position;
  }

  constexpr bool is_valid() const { return own >= 0 && (own >= 32 || mask >> own == 0); }
};

// One task of attention: some queries of one request, the heads of one group, and some key blocks.
struct AttentionItem {
  Span tokens;
  Span blocks;
  int head;
  int keys;  // how many the last of `tokens` can attend to
  const int32_t* pages;
  int partial;  // in tokens: where a split item stores its partial result, or -1
  int shift;    // a token's position less its index in the batch, if attention is not causal
};

// The task counts that `plan_attention` computes.
struct AttentionPlan {
  int items, merges;
};

struct AttentionArgs {
  Rows<const float> q;
  Rows<float> out;
  Cache cache;
  float scale, value_scale, soft_cap;  // a cap, window or chunk of 0 is none
  int window, chunk;
  bool causal;
  const float* sinks;    // or null
  const int32_t* masks;  // or null
  int tokens, requests, group;
  const int32_t *query_starts, *key_lengths, *page_starts, *pages;
  int page_table_size;
  int tile;                 // tokens in an item
  bool prefers_one_stream;  // as in `Isa`
  bool in_bfloats;          // whether the products may round queries and weights to BF16
  bool few_heads;           // too few to keep every thread busy without splitting keys
  int max_partials;
  AttentionPlan* plan;
  AttentionItem *items, *merges;
  float* partials;

  // A row of a partial result: the weighted sum of values, then the largest score and the mass.
  int state_floats() const { return cache.padded_dim() + kLine / sizeof(float); }

  Path path(const AttentionItem& item, int token) const {
    if (!causal) return {item.keys - 1, 0};
    return {item.keys - (item.tokens.end - token), masks ? static_cast<uint32_t>(masks[token]) : 0};
  }

  // The range of keys that a token attends to, before its tree mask is applied.
  Span ranges(const AttentionItem& item, int token, const Path& path) const {
    if (!causal && window) {
      const int begin = token + item.shift - window + 1, end = token + item.shift + window;
      return {begin > 0 ? begin : 0, end < item.keys ? end : item.keys};
    }
    const int position = path.position();
    const int in_window = window && position >= window ? position - window + 1 : 0;
    const int in_chunk = chunk ? position / chunk * chunk : 0;
    return {path.place(in_window > in_chunk ? in_window : in_chunk), path.own + 1};
  }
};

// Merges the partial results of the items that were split. One task for each.
struct MergeArgs : AttentionArgs {};

constexpr int kEncoderQueries = 64;  // in a tile, at most
constexpr int kEncoderKeys = 60;     // in a block, whose scores stay in L1
constexpr int kEncoderSpan = 256;    // tokens for each task

// Bidirectional attention within each request of a batch. Needs three heads and a block of scores
// for each of a tile's queries as scratch.
struct EncoderArgs {
  Rows<const float> q, k, v;
  Rows<float> out;
  const int32_t* query_starts;
  int tokens, requests, heads, group, head_dim;
  int window;  // or 0
  float scale;
  bool in_bfloats;  // whether the products round their factors to BF16
};

constexpr int kMaxTileRows = 12;  // of the register tile, in any ISA

#ifndef WHIMBREL_ISA
// A KV cache together with the memory that it points to.
struct OwnedCache {
  OwnedCache(int pages, int kv_heads, int head_dim, Element element);
  Cache layout;
  size_t bytes;
  Buffer data;
};
#endif

}  // namespace whimbrel
