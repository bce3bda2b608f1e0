// Exact top-k, by finding the k-th largest logit one digit at a time.
#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/latent.h"

namespace whimbrel {
namespace {

// Unsigned integers in the order of the floats. Adding zero makes both zeros equal.
uint32_t rank(float logit) {
  const auto bits = std::bit_cast<uint32_t>(logit + 0.0f);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 1u << 31);
}

struct Threshold {
  uint32_t rank;
  int ties;  // of those that are equal to it, how many are chosen
};

// Reorders `ranks`, of which there are more than `wanted`.
Threshold find_threshold(uint32_t* ranks, int count, int wanted, int* histogram) {
  constexpr int kDigits = 1 << kDigitBits;
  for (int shift : {32 - kDigitBits, 32 - 2 * kDigitBits, 0}) {
    const auto digit_of = [=](uint32_t value) { return int(value >> shift & (kDigits - 1)); };
    std::fill_n(histogram, kDigits, 0);
    for (int i = 0; i < count; ++i) ++histogram[digit_of(ranks[i])];
    int digit = kDigits - 1;
    for (; histogram[digit] < wanted; --digit) wanted -= histogram[digit];
    int kept = 0;
    for (int i = 0; i < count; ++i) {
      ranks[kept] = ranks[i];
      kept += digit_of(ranks[i]) == digit;
    }
    count = kept;
  }
  return {ranks[0], wanted};
}

}  // namespace

void select_keys(const IndexArgs& args, int task, std::byte* scratch) {
  const int row = args.rows.begin + task;
  const Span keys = args.ranges.range(row);
  // In unsigned arithmetic, since a start may be any int.
  const auto relative = [start = args.ranges.start(row)](int key) {
    return int32_t(uint32_t(key) - start);
  };
  int32_t* out = args.chosen[row];
  if (keys.size() <= args.count) {
    for (int i = 0; i < args.count; ++i) out[i] = i < keys.size() ? relative(keys.begin + i) : -1;
    return;
  }
  const float* logits = args.logits[task];
  auto* ranks = reinterpret_cast<uint32_t*>(scratch + kSelectScratch);
  std::transform(logits + keys.begin, logits + keys.end, ranks, rank);
  auto [least, ties] =
      find_threshold(ranks, keys.size(), args.count, reinterpret_cast<int*>(scratch));
  for (int key = keys.begin; key < keys.end; ++key) {
    const uint32_t own = rank(logits[key]);
    if (own > least || (own == least && ties-- > 0)) *out++ = relative(key);
  }
}

}  // namespace whimbrel
