// The indexer's logits. FP8 and MXFP4 are widened exactly, and multiplied in float32.
#include "isa/kernels.h"
#include "isa/shared_keys.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

void widen_fp4(const uint8_t* values, const uint8_t* exponents, int width, float* out) {
  constexpr uint8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, 255, 254, 253, 252, 250, 248, 244};
  uint8_t codes[4 * kFp4Group] = {};
  for (int i = 0; i < width / 2; ++i)
    codes[2 * i] = values[i] & 15, codes[2 * i + 1] = values[i] >> 4;
  for (int i = 0; i < width; i += 4 * kLanes)
    store(codes + i, look_up_bytes(kDoubled, load<Words>(codes + i)));
  for (int i = 0; i < width; i += kLanes) {
    const uint32_t exponent = exponents[i / kFp4Group];
    const float scale = exponent ? cast_bits<float>(exponent << 23) : 0x1p-127f;
    store(out + i, to_floats(load_signed_bytes(codes + i)) * 0.5f * scale);
  }
}

// Returns the scale that is still to be applied.
WHIMBREL_INLINE float widen_vector(const IndexVectors& vectors, int outer, int inner,
                                   const IndexFormat& format, float* out) {
  const uint8_t* values = vectors.values[outer][inner];
  if (format.encoding == Encoding::kFp4) {
    return widen_fp4(values, vectors.scales[outer][inner], format.width, out), 1;
  }
  if (format.encoding == Encoding::kFloat8) {
    widen_all<Float8>(values, format.width, 1, out);
  } else {
    widen_all<float>(values, format.width, 1, out);
  }
  return vectors.scales.data ? load<float>(vectors.scales[outer][inner]) : 1;
}

// Works through *places*: a row's keys or, if it has candidate blocks, its columns.
template <int Vectors>
class Scorer {
 public:
  Scorer(const IndexArgs& args, std::byte* scratch)
      : args_(args),
        groups_(divide_up(args.heads, kHeads)),
        width_(args.padded_width()),
        query_floats_(groups_ * kHeads * (width_ + 1)),
        row_(reinterpret_cast<float*>(scratch)),
        keys_(row_ + width_),
        queries_(keys_ + kKeysAtOnce * width_) {}

  // Scores one share of the places of rows that read the same keys.
  void run(Span rows, int part) {
    Span all{INT32_MAX, 0};
    for (int row = rows.begin; row < rows.end; ++row) {
      const Span own = places(row);
      if (own.size() > 0) all = {min(all.begin, own.begin), max(all.end, own.end)};
    }
    if (all.size() <= 0) return;
    const Span blocks = Split{divide_up(all.size(), kKeysAtOnce), args_.parts}[part];
    if (!blocks.size()) return;
    std::memset(row_, 0, width_ * sizeof(float));
    for (int row = rows.begin; row < rows.end; ++row)
      gather_queries(row, queries_of(row - rows.begin));
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int first = all.begin + block * kKeysAtOnce, end = min(first + kKeysAtOnce, all.end);
      for (int place = first; place < end; ++place) widen_key(rows.begin, place, place - first);
      for (int row = rows.begin; row < rows.end; ++row) {
        const Span own = places(row), wanted{max(own.begin, first), min(own.end, end)};
        if (wanted.size() > 0) score_row(row, queries_of(row - rows.begin), first, wanted);
      }
    }
  }

 private:
  static constexpr int kHeads = Vectors * kLanes;

  float* queries_of(int index) const { return queries_ + index * query_floats_; }
  long first_column(int row) const { return args_.relative ? args_.ranges.start(row) : 0; }

  Span places(int row) const {
    if (args_.blocks.data) return {0, args_.columns};
    const Span keys = args_.ranges.range(row);
    if (keys.size() <= args_.count) return {};
    return {keys.begin,
            static_cast<int>(max(0L, min<long>(keys.end, first_column(row) + args_.columns)))};
  }

  // The heads' weights follow their queries.
  void gather_queries(int row, float* out) {
    std::memset(out, 0, query_floats_ * sizeof(float));
    for (int head = 0; head < args_.heads; ++head) {
      widen_vector(args_.q, row, head, args_.format, row_);
      float* own = out + head / kHeads * width_ * kHeads + head % kHeads;
      for (int i = 0, width = width_; i < width; ++i) own[i * kHeads] = row_[i];
      out[groups_ * kHeads * width_ + head] = args_.weights[row][head];
    }
  }

  void widen_key(int row, int place, int index) {
    long key = place;
    if (args_.blocks.data) {
      const int size = args_.block_size;
      const Span range = args_.ranges.range(row);
      key = long{args_.blocks[row][place / size]} * size + (args_.ranges.start(row) & (size - 1)) +
            place % size;
      if (key < range.begin || key >= range.end) return;
    }
    const auto [page, entry] = args_.ranges.find(row, static_cast<int>(key));
    prefetch(args_.keys.values[page][entry], 8 * args_.keys.values.inner);
    scales_[index] = widen_vector(args_.keys, page, entry, args_.format, row_);
    put_key(row_, width_, index, keys_);
  }

  void score_row(int row, const float* queries, int first, Span wanted) {
    float logits[kKeysAtOnce];
    for (int key = (wanted.begin - first) / kKeyTile * kKeyTile; key < wanted.end - first;
         key += kKeyTile) {
      score(queries, key, logits + key);
    }
    float* out = args_.logits[row - args_.rows.begin] + (wanted.begin - first_column(row));
    for (int key = wanted.begin - first; key < wanted.end - first; ++key)
      *out++ = logits[key] * scales_[key];
  }

  [[gnu::noinline]] void score(const float* queries, int key, float* logits) const {
    Floats totals[kKeyTile] = {};
    for (int group = 0; group < groups_; ++group) {
      HeadTile<Vectors, kKeyTile> tile;
      tile.score(keys_, key, queries + group * width_ * kHeads, width_);
      const float* weights = queries + (groups_ * width_ + group) * kHeads;
      tile.each([&](Floats sum, int r, int v) {
        totals[r] = fma(max(sum, Floats{}), load(weights + v * kLanes), totals[r]);
      });
    }
    for (int r = 0; r < kKeyTile; ++r) logits[r] = sum_lanes(totals[r])[0];
  }

  const IndexArgs& args_;
  const int groups_, width_, query_floats_;
  float *const row_, *const keys_, *const queries_;
  float scales_[kKeysAtOnce] = {};
};

bool share_keys(const IndexArgs& args, int row, int other) {
  const KeyRanges& ranges = args.ranges;
  if (args.blocks.data || ranges.mask(row) || ranges.mask(other)) return false;
  return !ranges.tables || ranges.tables[row] == ranges.tables[other];
}

void clean(const IndexArgs& args, int row) {
  const Span keys = args.ranges.range(row);
  float* out = args.logits[row - args.rows.begin];
  for (int column = 0; column < min(keys.begin, args.columns); ++column) out[column] = -kInfinity;
  for (int column = keys.end; column < args.columns; ++column) out[column] = -kInfinity;
}

}  // namespace

void index_logits(const IndexArgs& args, int task, std::byte* scratch) {
  const int first = args.rows.begin + task / args.parts * kIndexRows, part = task % args.parts;
  const int end = min(first + kIndexRows, args.rows.end);
  for (int row = first; row < end && args.clean && part == 0; ++row) clean(args, row);
  for (Span rows{first, first}; rows.end < end; rows.begin = rows.end) {
    do ++rows.end;
    while (rows.end < end && share_keys(args, rows.begin, rows.end));
    with_group_for(args.heads,
                   [&](auto vectors) { Scorer<vectors>(args, scratch).run(rows, part); });
  }
}

}  // namespace whimbrel::WHIMBREL_ISA
