#include "kernels/entries.h"

#include <algorithm>

namespace whimbrel {

void find_key_ranges(const KeyRangeArgs& args, int, std::byte*) {
  for (int token = 0, request = 0; token < args.tokens; ++token) {
    while (request + 1 < args.requests && token >= args.query_starts[request + 1]) ++request;
    check_index("position", args.positions[token], INT32_MAX);
    args.ends[token] = (args.positions[token] + 1) / args.ratio;
    args.starts[token] = args.window ? std::max(args.ends[token] - args.window, 0) : 0;
    args.tables[token] = args.page_starts[request];
  }
}

void keep_state(const CompressArgs& args, int task, std::byte*) {
  for (int token = args.tokens[task].begin; token < args.tokens[task].end; ++token) {
    const int slot = args.slots[token];
    check_index("cache slot", slot, long{args.ranges.page_count} * kPageSize);
    float* row = args.state[slot / kPageSize][slot % kPageSize];
    std::copy_n(args.values[token], args.width, row);
    std::copy_n(args.gates[token], args.width, row + args.width);
  }
}

}  // namespace whimbrel
