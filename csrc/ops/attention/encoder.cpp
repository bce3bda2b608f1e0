// An encoder's attention, straight from the projected keys and values, with no cache.
//
// Each lane is one query. Both products then add `scalar * vector`, and the softmax never sums
// across lanes, which is what a row would otherwise spend most of its time on in a short text.
#ifdef WHIMBREL_ISA
#include "ops/attention.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kTileVectors = kRegisters == 32 ? 4 : 2, kTileRows = 6;
constexpr int kTileQueries = kTileVectors * kLanes;
static_assert(kTileQueries <= kEncoderQueries);

// Rounds two vectors to BF16, and puts a value of each into every lane.
WHIMBREL_INLINE Floats pair_up(Floats low, Floats high) {
  const auto rounded = [](Floats x) { return cast_bits<Words>(x) + 0x8000; };
  return cast_bits<Floats>(rounded(low) >> 16 | (rounded(high) & 0xffff0000));
}

// `sums + row * scalar`. If `Paired`, each lane of `row`, and the scalar, are two values in BF16.
template <bool Paired>
WHIMBREL_INLINE Floats add_product(Floats sums, Floats row, const float* scalar) {
#ifdef WHIMBREL_AVX512
  if constexpr (Paired) return dot_bfloats(sums, Words(row), splat(load<uint32_t>(scalar)));
#endif
  return fma(row, splat(*scalar), sums);
}

// `out[r] = out[r] * keep + sum(scalars[r * row_step + i * step] * rows[i])`, for i below `count`.
// A row is `Width` vectors. Without `keep`, `out` starts from zero.
template <int Width, int Height, bool Paired>
[[gnu::noinline]] void multiply(const float* scalars, ptrdiff_t row_step, ptrdiff_t step,
                                const Floats* rows, int count, const Floats* keep, Floats* out) {
  Floats sums[Height][Width];
  const auto for_cells = [](auto body) __attribute__((always_inline)) {
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) {
      WHIMBREL_UNROLL
      for (int v = 0; v < Width; ++v) body(r, v);
    }
  };
  for_cells([&](int r, int v) { sums[r][v] = keep ? out[r * Width + v] * keep[v] : Floats{}; });
  for (int i = 0; i < count; ++i, scalars += step, rows += Width) {
    for_cells([&](int r, int v) {
      sums[r][v] = add_product<Paired>(sums[r][v], rows[v], scalars + r * row_step);
    });
  }
  for_cells([&](int r, int v) { out[r * Width + v] = sums[r][v]; });
}

// Up to `Width` vectors of one request's queries, for one head. If `Paired`, each product takes the
// first half of its terms together with the second, in BF16.
template <int Width, bool Paired>
class QueryTile {
 public:
  QueryTile(const EncoderArgs& args, Span queries, int head, Floats* scratch)
      : args_(args),
        tokens_(queries),
        dim_(args.head_dim),
        column_(head * dim_),
        key_column_(head / args.group * dim_),
        queries_(scratch),
        mixed_(queries_ + dim_ * Width),
        scores_(mixed_ + dim_ * Width),
        pairs_(reinterpret_cast<float*>(scores_ + kEncoderKeys * Width)) {}

  void attend(Span keys) {
    gather_queries();
    for (int v = 0; v < Width; ++v) peak_[v] = splat(kNoScore), mass_[v] = Floats{};
    for (int first = keys.begin; first < keys.end; first += kEncoderKeys) {
      const int count = min(kEncoderKeys, keys.end - first);
      score(first, count);
      if (args_.window) hide_distant(first, count);
      weigh(count);
      mix(first, count, first > keys.begin ? keep_ : nullptr);
    }
    write_out();
  }

 private:
  static constexpr int kQueries = Width * kLanes;
  static constexpr float kNoScore = -1e30f;  // finite, since a query may see none of a block's keys

  // Rows lie kilobytes apart, which the hardware's prefetcher does not follow.
  template <class T>
  WHIMBREL_INLINE void fetch(Rows<T> rows, int first, int count, int column) const {
    for (ptrdiff_t row = first; row < first + count; ++row) {
      for (int i = 0; i < dim_; i += kLine / sizeof(float)) {
        prefetch(rows.data, (row * rows.stride + column + i) * sizeof(float));
      }
    }
  }

  static int terms(int count) { return Paired ? divide_up(count, 2) : count; }

  // Pairs the first half of `count` rows of vectors with the second, in place.
  static void pair_rows(Floats* rows, int count) {
    for (int i = 0, half = terms(count) * Width; i < half; ++i) {
      rows[i] = pair_up(rows[i], half + i < count * Width ? rows[half + i] : Floats{});
    }
  }

  WHIMBREL_INLINE static void pair_floats(const float* low, const float* high, int count,
                                          float* out) {
    for (int i = 0; i < count; i += kLanes) {
      store(out + i, pair_up(load_first(low + i, count - i), load_first(high + i, count - i)));
    }
  }

  void score(int first, int count) {
    const int half = terms(dim_);
    for_row_tiles<kTileRows>(count, [&](int key, auto height) {
      fetch(args_.v, first + key, height, key_column_);
      fetch(args_.k, first + key + 2 * kTileRows, height, key_column_);
      Rows<const float> k{args_.k[first + key] + key_column_, args_.k.stride};
      if (Paired) {
        for (int r = 0; r < height; ++r) {
          pair_floats(k[r], k[r] + half, half, pairs_ + r * half);
        }
        k = {pairs_, half};
      }
      multiply<Width, height, Paired>(k.data, k.stride, 1, queries_, half, nullptr,
                                      scores_ + key * Width);
    });
  }

  void mix(int first, int count, const Floats* keep) {
    const int half = terms(count);
    Rows<const float> v{args_.v[first] + key_column_, args_.v.stride};
    if (Paired) {
      pair_rows(scores_, count);
      for (int key = 0; key < half; ++key) {
        const int other = min(half + key, count - 1);  // if there is none, its weight is zero
        pair_floats(v[key], v[other], dim_, pairs_ + key * dim_);
      }
      v = {pairs_, dim_};
    }
    for_row_tiles<kTileRows>(dim_, [&](int i, auto height) {
      multiply<Width, height, Paired>(v.data + i, 1, v.stride, scores_, half, keep,
                                      mixed_ + i * Width);
    });
  }

  // Scales the queries, and transposes them to `[dimension][query]`.
  void gather_queries() {
    fetch(args_.q, tokens_.begin, tokens_.size(), column_);
    auto* out = reinterpret_cast<float*>(queries_);
    for (int i = 0; i < dim_; ++i) queries_[i * Width + Width - 1] = Floats{};
    for (int query = 0; query < tokens_.size(); ++query) {
      const float* q = args_.q[tokens_.begin + query] + column_;
      for (int i = 0, dim = dim_; i < dim; ++i) out[i * kQueries + query] = q[i];
    }
    for (int i = 0; i < dim_ * Width; ++i) queries_[i] *= args_.scale;
    if (Paired) pair_rows(queries_, dim_);
  }

  void hide_distant(int first, int count) {
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < Width; ++v) {
        const Ints back = lane_indices() + (tokens_.begin + v * kLanes - first - key);
        Floats& scores = scores_[key * Width + v];
        scores = max(back, -back) < args_.window ? scores : splat(-kInfinity);
      }
    }
  }

  // One step of an online softmax: turns a block's scores into weights.
  void weigh(int count) {
    Floats* const scores = scores_;
    Floats peak[Width], mass[Width] = {};
    for (int v = 0; v < Width; ++v) peak[v] = peak_[v];
    for (int key = 0; key < count; ++key) {
      WHIMBREL_UNROLL
      for (int v = 0; v < Width; ++v) peak[v] = max(peak[v], scores[key * Width + v]);
    }
    for (int key = 0; key < count; ++key) {
      WHIMBREL_UNROLL
      for (int v = 0; v < Width; ++v) {
        mass[v] += scores[key * Width + v] = exp(scores[key * Width + v] - peak[v]);
      }
    }
    for (int v = 0; v < Width; ++v) {
      keep_[v] = exp(peak_[v] - peak[v]);
      mass_[v] = fma(mass_[v], keep_[v], mass[v]);
      peak_[v] = peak[v];
    }
  }

  void write_out() {
    fetch(args_.out, tokens_.begin, tokens_.size(), column_);
    for (int v = 0; v < Width; ++v) {
      const Floats scale = 1.0f / mass_[v];
      for (int i = 0; i < dim_; ++i) mixed_[i * Width + v] *= scale;
    }
    const auto* mixed = reinterpret_cast<const float*>(mixed_);
    for (int query = 0; query < tokens_.size(); ++query) {
      float* out = args_.out[tokens_.begin + query] + column_;
      for (int i = 0, dim = dim_; i < dim; ++i) out[i] = mixed[i * kQueries + query];
    }
  }

  const EncoderArgs& args_;
  const Span tokens_;
  const int dim_, column_, key_column_;
  Floats *const queries_, *const mixed_, *const scores_;
  float* const pairs_;  // of a tile of keys, or a block of values
  Floats peak_[Width], mass_[Width], keep_[Width];
};

}  // namespace

// Tiles are cut from their request's start, so that its results cannot depend on the batch. A task
// takes one head of those that begin in its span of tokens.
template <>
void kernel(const EncoderArgs& args, int task, std::byte* scratch) {
  const int begin = task / args.heads * kEncoderSpan, head = task % args.heads;
  for (int index = 0; index < args.requests; ++index) {
    const Span request{args.query_starts[index], args.query_starts[index + 1]};
    check_index("query offset", request.end, args.tokens + 1L);
    check_index("query offset", request.begin, request.end + 1L);
    const int end = min(request.end, begin + kEncoderSpan);
    int first = request.begin + round_up(max(begin - request.begin, 0), kTileQueries);
    for (; first < end; first += kTileQueries) {
      const Span queries{first, min(first + kTileQueries, request.end)};
      const int reach = args.window ? min(args.window - 1, args.tokens) : args.tokens;
      const Span keys{max(request.begin, first - reach), min(request.end, queries.end + reach)};
      with_count<kTileVectors>(divide_up(queries.size(), kLanes), [&](auto width) {
        with_one_of<false, kLanes == 16>(args.in_bfloats, [&](auto paired) {
          QueryTile<decltype(width)::value, paired>(args, queries, head,
                                                    reinterpret_cast<Floats*>(scratch))
              .attend(keys);
        });
      });
    }
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
