// Lays out, and for integer GEMMs quantises, the input rows of a GEMM.
#ifdef WHIMBREL_ISA
#include "ops/linear.h"
#include "ops/linear/hadamard.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

// The largest magnitude in so many `blocks`, but at least a tiny one.
template <int Size>
WHIMBREL_INLINE float limit_of(const float* x, int blocks) {
  Floats largest = splat(1e-7f);
  for (; blocks; --blocks, x += Size) {
    WHIMBREL_UNROLL
    for (int i = 0; i < Size; i += kLanes) largest = larger(largest, abs(load(x + i)));
  }
  return reduce(largest, larger)[0];
}

// Returns the sum of the block's codes.
template <int Size>
WHIMBREL_INLINE int quantize_block(const float* x, float limit, const Prepared& out, int row,
                                   int index) {
  const float factor = 127.0f / limit, scale = limit / 127.0f;
  Words sums[2] = {};  // unsigned, so that the garbage from a NaN cannot overflow
  WHIMBREL_UNROLL
  for (int i = 0; i < Size; i += kLanes) {
    const Ints steps = round_to_ints(load(x + i) * factor);
    sums[i / kLine] += Words(steps);
    store(out.at(row, index * Size + i), narrow_to_bytes(steps));
  }
  const int sum = static_cast<int16_t>(sum_lanes(sums[0] + sums[1])[0]);
  BlockStats stats{scale, -sum, scale * sum, {static_cast<uint32_t>(-128 * sum)}};
#if defined(WHIMBREL_AVX2) && !defined(WHIMBREL_VNNI)
  for (int run = 0; run * kLine < Size; ++run) {
    const Words s = sums[run] * -8u;
    stats.starts[run] = ((s[0] + s[1] + s[4] + s[5]) & 0xffff) | (s[2] + s[3] + s[6] + s[7]) << 16;
  }
#endif
  *out.stats_at(row, index) = stats;
  return sum;
}

void quantize_row(const float* x, int blocks, const Prepared& shared, int row) {
  const Prepared out = shared;  // a copy, which the stores cannot alias
  const float limit = limit_of<kLine>(x, blocks);
  [[maybe_unused]] uint32_t sum = 0;
  for (int i = 0; i < blocks; ++i) sum += quantize_block<kLine>(x + i * kLine, limit, out, row, i);
#ifdef WHIMBREL_VNNI
  out.stats_at(row, 0)->starts[0] = -128 * sum;
#endif
}

template <int Size>
void prepare_row(const float* x, int blocks, const Prepared& shared, int row) {
  const Prepared out = shared;  // a copy, which the stores cannot alias
  if (out.arithmetic == Arithmetic::kInt8) {
    for (int i = 0; i < blocks; ++i, x += Size) {
      quantize_block<Size>(x, limit_of<Size>(x, 1), out, row, i);
    }
  } else if (out.arithmetic == Arithmetic::kBFloat16) {
    for (int i = 0; i < blocks * Size; i += kLanes) {
      store(out.at(row, i * 2), narrow(load(x + i), BFloat{}));
    }
  } else {
    for (int i = 0; i < blocks * Size; i += kLanes) store(out.at(row, i * 4), load(x + i));
  }
}

void rotate_row(const float* x, const BFloat* scales, int columns, float* out) {
  // An expert's scales come from main memory, so they are all asked for at once.
  for (int i = 0; i < columns; i += kLine / sizeof(BFloat)) prefetch(scales + i, 0);
  for (int at = 0; at < columns; at += kRotatedBlock) {
    hadamard([&](int i) { return load(x + at + i) * widen(scales + at + i); }, out + at);
  }
}

}  // namespace

template <>
void kernel(const PrepareArgs& args, int task, std::byte* scratch) {
  const int blocks = divide_up(args.columns, args.block), padded = blocks * args.block;
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    const int expert = args.experts ? args.experts[row] : 0;
    if (expert < 0) return;
    const float* x = args.x[args.sources ? args.sources[row] : row];
    if (args.input_order || args.input_scales || padded != args.columns) {
      auto* copy = reinterpret_cast<float*>(scratch);
      if (args.input_scales) {
        const uint16_t* scales = args.input_scales + ptrdiff_t{expert} * args.columns;
        rotate_row(x, reinterpret_cast<const BFloat*>(scales), args.columns, copy);
      } else if (args.input_order) {
        const int32_t* order = args.input_order + ptrdiff_t{expert} * args.columns;
        for (int i = 0; i < args.columns; ++i) copy[i] = x[order[i]];
      } else {
        std::memcpy(copy, x, args.columns * sizeof(float));
      }
      for (int i = args.columns; i < padded; ++i) copy[i] = 0;
      x = copy;
    }
    if (args.one_scale && args.prepared.arithmetic == Arithmetic::kInt8) {
      quantize_row(x, blocks, args.prepared, row);
      continue;
    }
    with_one_of<64, 128, 32, 16>(
        args.block, [&](auto size) { prepare_row<size>(x, blocks, args.prepared, row); });
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
