#include "kernels/attention.h"

#include <algorithm>

namespace whimbrel {
namespace {

constexpr int kLongBlocks = 16;  // a request this long could hold up a whole crowded batch
constexpr int kFewQueries = 8;   // as in decoding, or in checking a draft

// Returns the request's page table.
const int32_t* check_request(const AttentionArgs& args, int request) {
  const int begin = args.query_starts[request], end = args.query_starts[request + 1];
  const int keys = args.key_lengths[request], table = args.page_starts[request];
  check_index("query offset", end, args.tokens + 1L);
  check_index("query offset", begin, end + 1L);
  check_index("page table offset", table, args.page_table_size + 1L);
  check_index("key length", keys, long{args.page_table_size - table} * kPageSize + 1);
  if (args.causal) check_index("query count", end - begin, keys + 1L);
  for (int i = 0; i < divide_up(keys, kPageSize); ++i) {
    check_index("page", args.pages[table + i], args.cache.pages);
  }
  return args.pages + table;
}

// The blocks that any of the item's tokens sees.
Span blocks_seen(const AttentionArgs& args, const AttentionItem& item) {
  int first = item.keys;
  for (int token = item.tokens.begin; token < item.tokens.end && first > 0; ++token) {
    first = std::min(first, args.ranges(args.path(item, token)).begin);
  }
  return {first / kKeyBlock, divide_up(item.keys, kKeyBlock)};
}

}  // namespace

void plan_attention(const AttentionArgs& args, int, std::byte*) {
  AttentionPlan plan{};
  int partials = 0;
  for (int request = 0; request < args.requests; ++request) {
    const int32_t* pages = check_request(args, request);
    const Span queries{args.query_starts[request], args.query_starts[request + 1]};
    for (int head = 0; head < args.cache.kv_heads; ++head) {
      for (int first = queries.begin; first < queries.end; first += args.tile) {
        const Span tokens{first, std::min(first + args.tile, queries.end)};
        const int keys = args.key_lengths[request] - (args.causal ? queries.end - tokens.end : 0);
        AttentionItem item{tokens, {}, head, keys, pages, -1};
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
        for (int block = blocks.begin; block < blocks.end; ++block, partials += tokens.size()) {
          args.items[plan.items++] = {tokens, {block, block + 1}, head, keys, pages, partials};
        }
      }
    }
  }
  *args.plan = plan;
}

size_t attention_scratch(const AttentionArgs& args) {
  const size_t rows = round_up(args.tile * args.group, kMaxTileRows) + kMaxTileRows;
  const size_t tile = kMaxTileRows * (kKeyBlock + args.state_floats());
  return (rows * (args.cache.padded_dim() + args.state_floats()) + tile) * sizeof(float);
}

}  // namespace whimbrel
