// The token recurrence of Gated DeltaNet and Mamba-2.
#include "ops/recurrent.h"

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kStripVectors = 2, kStrip = kStripVectors * kLanes;
constexpr int kBlock = 64;       // tokens whose queries and keys stay in L2 for all strips
constexpr float kL2Eps = 1e-6f;  // `L2_EPS` in Python

// ln(1 + e^x). The last term restores what `1 + small` rounds away.
WHIMBREL_INLINE Floats softplus(Floats x) {
  const Floats small = exp(-abs(x)), sum = 1.0f + small;
  return max(x, Floats{}) + (log(sum) + (small - (sum - 1.0f)) / sum);
}

WHIMBREL_INLINE float inverse_length(const float* x, int size) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats value = load_first(x + i, size - i);
    squares = fma(value, value, squares);
  }
  return 1.0f / __builtin_sqrtf(sum_lanes(squares)[0] + kL2Eps);
}

// The scalars of one head for a block of tokens. With them, and `q` and `k` as given, a token does
//
//     u = gain * (v - recall * S k);   S = fade * S + u k';   out = scale * S q + skip * v
//
// Mamba-2 has no `recall` or `scale`, and DeltaNet no `skip`.
struct Factors {
  float fade[kBlock], gain[kBlock], recall[kBlock], scale[kBlock];
};

void compute_factors(const ScanArgs& args, int head, Span rows, Factors& factors) {
  for (int first = 0; first < rows.size(); first += kLanes) {
    Floats dt{}, beta{};
    for (int i = 0; i < min(kLanes, rows.size() - first); ++i) {
      dt[i] = args.dt[rows.begin + first + i][head];
      if (!args.skip) beta[i] = args.beta[rows.begin + first + i][head];
    }
    const Floats step = clamp(softplus(dt + args.bias[head]), args.least_step, args.most_step);
    store(factors.fade + first, exp(-args.rate[head] * step));
    store(factors.gain + first, args.skip ? step : sigmoid(beta));
  }
  if (args.skip) return;
  const int key_head = head / args.group, size = args.key_dim;
  const float query_length = 1.0f / __builtin_sqrtf(size);
  for (int t = 0; t < rows.size(); ++t) {
    const float key_scale = inverse_length(args.k[rows.begin + t][key_head], size);
    factors.gain[t] *= key_scale;
    factors.recall[t] = factors.fade[t] * key_scale;
    factors.scale[t] = query_length * inverse_length(args.q[rows.begin + t][key_head], size);
  }
}

// The product of a strip with a key or a query. Even and odd rows have a sum each, and so overlap.
struct Product {
  Floats sums[2][kStripVectors] = {};
  WHIMBREL_INLINE Floats operator[](int vector) const { return sums[0][vector] + sums[1][vector]; }
};

// Calls `body(row, its parity)` for each of `count` rows.
template <class Body>
WHIMBREL_INLINE void for_rows(ptrdiff_t count, Body body) {
  ptrdiff_t row = 0;
  for (; row + 1 < count; row += 2) {
    body(row, 0);
    body(row + 1, 1);
  }
  if (row < count) body(row, 0);
}

// Calls `body(vector, its first lane, the lanes left)` for each vector of a strip's row.
template <class Body>
WHIMBREL_INLINE void for_vectors(int width, Body body) {
  body(0, 0, width);
  if (width > kLanes) body(1, kLanes, width - kLanes);
}

// Runs a block of tokens through the strip that starts at the value `first`. The state is read from
// `from` and left in `to`. `Width` is a constant where it is a whole number of vectors.
template <bool Delta, class Width>
[[gnu::flatten, gnu::noinline]] void scan_strip(const ScanArgs& args, int head, Span rows,
                                                const Factors& factors, int first, Width width,
                                                const float* from, float* to) {
  const int key_head = head / args.group, size = args.key_dim;
  // A DeltaNet decode passes over the strip twice, and the second pass reads only L1. To keep
  // memory busy, the first and the last pass each fetch half of the next strip. Mamba-2 needs no
  // help.
  const auto fetch_next_strip = [&, from](int half, ptrdiff_t row) {
    prefetch_stream(from, ((2 + half) * ptrdiff_t{size} + row) * width * sizeof(float) / 2);
  };
  Product recalled;
  if constexpr (Delta) {
    const float* k = args.k[rows.begin][key_head];
    for_rows(size, [&](ptrdiff_t row, int parity) {
      fetch_next_strip(0, row);
      for_vectors(width, [&](int i, int lane, int left) {
        Floats& sum = recalled.sums[parity][i];
        sum = fma(load_first(from + row * width + lane, left), splat(k[row]), sum);
      });
    });
  }
  const auto step = [&](int t, auto is_last) {
    const int token = rows.begin + t;
    const float *q = args.q[token][key_head], *k = args.k[token][key_head];
    const float* next_k = is_last ? k : args.k[token + 1][key_head];
    const float* v = args.v[token][head] + first;
    const Floats fade = splat(factors.fade[t]);
    Floats u[kStripVectors] = {};
    for_vectors(width, [&](int i, int lane, int left) {
      u[i] = load_first(v + lane, left);
      if constexpr (Delta) u[i] = fma(recalled[i], splat(-factors.recall[t]), u[i]);
      u[i] *= factors.gain[t];
    });

    // One pass updates the state, and multiplies it by this query and by the next key.
    Product output;
    recalled = {};
    for_rows(size, [&](ptrdiff_t row, int parity) {
      const Floats key = splat(k[row]), query = splat(q[row]), next_key = splat(next_k[row]);
      if (Delta && is_last) fetch_next_strip(1, row);
      for_vectors(width, [&](int i, int lane, int left) {
        const Floats s = fma(key, u[i], fade * load_first(from + row * width + lane, left));
        store_first(to + row * width + lane, left, s);
        output.sums[parity][i] = fma(s, query, output.sums[parity][i]);
        if (Delta && !is_last)
          recalled.sums[parity][i] = fma(s, next_key, recalled.sums[parity][i]);
      });
    });
    for_vectors(width, [&](int i, int lane, int left) {
      const Floats y = Delta ? output[i] * factors.scale[t]
                             : fma(load_first(v + lane, left), splat(args.skip[head]), output[i]);
      store_first(args.out[token][head] + first + lane, left, y);
    });
    from = to;
  };
  for (int t = 0; t + 1 < rows.size(); ++t) step(t, Constant<false>{});
  step(rows.size() - 1, Constant<true>{});
}

// Runs `rows` through some `values` of a head, whose state is read from `from`, or is zero if that
// is null, and is left in `to`.
template <bool Delta>
void scan(const ScanArgs& args, int head, Span values, Span rows, const float* from, float* to) {
  const ptrdiff_t size = args.key_dim;
  if (!from && rows.size() > 0) {
    std::memset(to + values.begin * size, 0, values.size() * size * sizeof(float));
    from = to;
  }
  for (int begin = rows.begin; begin < rows.end; begin += kBlock, from = to) {
    const Span block{begin, min(begin + kBlock, rows.end)};
    Factors factors;
    compute_factors(args, head, block, factors);
    for (int first = values.begin; first < values.end; first += kStrip) {
      const auto run = [&](auto width) {
        const ptrdiff_t at = first * size;
        scan_strip<Delta>(args, head, block, factors, first, width, from + at, to + at);
      };
      const int left = values.end - first;
      left >= kStrip   ? run(Constant<kStrip>{})
      : left == kLanes ? run(Constant<kLanes>{})
                       : run(left);
    }
  }
}

}  // namespace

template <>
void kernel(const ScanArgs& args, int task, std::byte* scratch) {
  const int requests = args.sequences.count, each = args.heads * args.parts;
  const int request = args.interleaved ? task % requests : task / each;
  const int part = args.interleaved ? task / requests : task % each, head = part / args.parts;
  const auto [rows, kept, resumes, page] = args.sequences[request];
  const Split parts{divide_up(args.value_dim, kStrip), args.parts};
  const Span strips = parts[part % args.parts];
  const Span values{strips.begin * kStrip, min(strips.end * kStrip, args.value_dim)};
  if (rows.size() == 0 || strips.size() == 0) return;

  float* state = page + ptrdiff_t{head} * args.value_dim * args.key_dim;
  const auto run = args.skip ? scan<false> : scan<true>;
  run(args, head, values, {rows.begin, kept}, resumes ? state : nullptr, state);
  run(args, head, values, {kept, rows.end}, resumes || kept > rows.begin ? state : nullptr,
      reinterpret_cast<float*>(scratch));
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
