// The indexer's logits and top-k. FP8 and MXFP4 are widened exactly, and multiplied in float32.
#include "ops/indexer.h"

#ifdef WHIMBREL_ISA
#include "ops/mla/shared_keys.h"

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

// Converts a vector to float32. Returns the scale that is still to be applied.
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

// Computes logits for *places*: a row's keys or, if it has candidate blocks, its columns.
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

  // Widens and transposes a row's queries, and stores the heads' weights after them.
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

template <>
void kernel(const IndexArgs& args, int task, std::byte* scratch) {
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

#else
#include <bit>

#include "ops/mla/entries.h"

namespace whimbrel {
namespace {

constexpr size_t kLogitBytes = size_t{16} << 20;  // of scratch, unless one tile of rows needs more
constexpr int kDigitBits = 11;
constexpr size_t kSelectScratch = sizeof(int) << kDigitBits;

// Maps floats to unsigned integers in the same order. Adding zero makes both zeros equal.
uint32_t rank(float logit) {
  const auto bits = std::bit_cast<uint32_t>(logit + 0.0f);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 1u << 31);
}

struct Threshold {
  uint32_t rank;
  int ties;  // of those that are equal to it, how many are chosen
};

// Finds the `wanted`-th largest of `ranks`, which it overwrites. There must be more than `wanted`.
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

// Exact top-k by radix select. Task = row from `rows.begin`. Needs `columns` words of scratch, and
// `kSelectScratch` bytes more.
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

IndexFormat read_index_format(nb::handle given) {
  const auto name = field<std::string>(given, "encoding");
  const Encoding encoding = name == "fp8"     ? Encoding::kFloat8
                            : name == "mxfp4" ? Encoding::kFp4
                                              : Encoding::kFloat32;
  const int width = field<int>(given, "width");
  const bool hadamard = field<bool>(given, "hadamard");
  require(width > 0 && width <= kWidestEntry, "unsupported size of the indexer's heads");
  require(!hadamard || std::has_single_bit(unsigned(width)),
          "the Hadamard transform needs a power of two");
  require(encoding != Encoding::kFp4 || (width % kFp4Group == 0 && width <= 4 * kFp4Group),
          "MXFP4 needs heads of 32, 64, 96 or 128");
  return {encoding, width, hadamard};
}

struct ShapedVectors {
  IndexVectors vectors;
  int outer, inner;
};

// `Byte` is const unless the op writes to them.
template <class Byte>
ShapedVectors read_vectors(nb::handle given, const IndexFormat& format, bool needs_scales) {
  const auto grid = [](const auto& array, const char* name, std::initializer_list<int> shape) {
    const auto bytes = grid_of(array, name, shape);
    return Grid<uint8_t>{const_cast<uint8_t*>(bytes.data), bytes.outer, bytes.inner};
  };
  const auto values = field<Array<Byte, 3>>(given, "values");
  const auto scales = field<std::optional<Array<Byte, 3>>>(given, "scales");
  const int outer = extent(values, 0), inner = extent(values, 1);
  require(scales || !needs_scales, "the scales are missing");
  return {{grid(values, "values", {outer, inner, format.value_bytes()}),
           scales ? grid(*scales, "scales", {outer, inner, 4}) : Grid<uint8_t>{}},
          outer,
          inner};
}

auto index_queries(Cpu& cpu, const Floats3& q, const Floats2& weights, const Indices& positions,
                   nb::handle rope, nb::handle given_format, float softmax_scale,
                   float head_scale) {
  const IndexFormat format = read_index_format(given_format);
  const int tokens = extent(q, 0), heads = extent(q, 1);
  const auto values = cpu.result<uint8_t>({q.shape(0), q.shape(1), size_t(format.value_bytes())});
  const auto scales = cpu.result<uint8_t>({q.shape(0), q.shape(1), 4});
  const auto folded = cpu.result<float>({q.shape(0), q.shape(1)});
  const QueryArgs args{grid_of(q, "q", {tokens, heads, format.width}),
                       rows_of(weights, "weights", {tokens, heads}),
                       contiguous(positions, "positions", {tokens}),
                       read_rope(rope, format.width),
                       format,
                       softmax_scale,
                       head_scale,
                       {grid_of(values), grid_of(scales)},
                       rows_of(folded),
                       heads,
                       cpu.split(tokens, int64_t{heads} * format.width)};
  cpu.dispatch(args, args.tokens.parts, entry_scratch(format.width));
  return std::tuple(values, scales, folded);
}

void store_index_keys(Cpu& cpu, const Floats2& x, nb::handle norm, nb::handle rope,
                      nb::handle format, nb::handle keys, nb::handle batch, int ratio) {
  StoreArgs args{};
  args.index = read_index_format(format);
  args.width = args.index.width;
  const ShapedVectors cache = read_vectors<uint8_t>(keys, args.index, true);
  args.pages = cache.outer;
  args.cache = cache.vectors;
  submit_store(cpu, args, cache.inner, x, norm, rope, batch, ratio);
}

IndexArgs read_index(nb::handle q, const Floats2& weights, nb::handle keys, nb::handle format,
                     nb::handle ranges) {
  IndexArgs args{};
  args.format = read_index_format(format);
  const ShapedVectors queries =
      read_vectors<const uint8_t>(q, args.format, args.format.encoding == Encoding::kFp4);
  const ShapedVectors cache = read_vectors<const uint8_t>(keys, args.format, true);
  args.q = queries.vectors;
  args.keys = cache.vectors;
  args.rows = {0, queries.outer};
  args.heads = queries.inner;
  require(args.heads > 0 && args.heads <= kMaxHeads, "the number of heads is out of range");
  args.weights = rows_of(weights, "weights", {queries.outer, args.heads});
  args.ranges = read_key_ranges(ranges, queries.outer, cache.outer, cache.inner);
  return args;
}

void submit_logits(Cpu& cpu, IndexArgs args) {
  const int tiles = divide_up(args.rows.size(), kIndexRows);
  if (!tiles) return;
  args.parts = divide_up(4 * cpu.pool.threads(), tiles);
  cpu.dispatch(args, tiles * args.parts, args.scratch_bytes());
}

Result<float> index_logits(Cpu& cpu, nb::handle q, const Floats2& weights, nb::handle keys,
                           nb::handle format, nb::handle ranges, nb::handle columns) {
  IndexArgs args = read_index(q, weights, keys, format, ranges);
  args.columns = field<int>(columns, "count");
  args.relative = field<bool>(columns, "relative");
  args.clean = field<bool>(columns, "clean");
  require(args.columns >= 0 && args.columns <= INT_MAX / 4,
          "the number of columns is out of range");
  const auto blocks = field<std::optional<Array<const int32_t, 2>>>(columns, "blocks");
  require(args.relative + args.clean + blocks.has_value() <= 1, "the columns have two layouts");
  if (blocks) {
    args.block_size = field<int>(columns, "block_size");
    require(std::has_single_bit(unsigned(args.block_size)) && args.columns % args.block_size == 0,
            "the block size must be a power of two that divides the columns");
    args.blocks = rows_of(*blocks, "blocks", {args.rows.end, args.columns / args.block_size});
  }
  const auto out = cpu.result<float>({weights.shape(0), size_t(args.columns)});
  args.logits = rows_of(out);
  submit_logits(cpu, args);
  return out;
}

Result<int32_t> select(Cpu& cpu, nb::handle q, const Floats2& weights, nb::handle keys,
                       nb::handle format, nb::handle ranges, int count) {
  require(count > 0, "at least one key must be chosen");
  IndexArgs args = read_index(q, weights, keys, format, ranges);
  const int tokens = args.rows.end;
  const auto chosen = cpu.result<int32_t>({weights.shape(0), size_t(count)});
  const size_t row_bytes = std::max(args.ranges.limit, 1) * sizeof(float);
  const int step = std::max<size_t>(kLogitBytes / row_bytes / kIndexRows, 1) * kIndexRows;
  const auto logits = cpu.temporary<float>(size_t{1} * std::min(step, tokens) * args.ranges.limit);
  args.count = count;
  args.columns = args.ranges.limit;
  args.logits = {logits.get(), args.columns};
  args.chosen = rows_of(chosen);
  for (int first = 0; first < tokens; first += step) {
    args.rows = {first, std::min(first + step, tokens)};
    submit_logits(cpu, args);
    cpu.submit(select_keys, args, args.rows.size(), kSelectScratch + row_bytes);
  }
  return chosen;
}

}  // namespace

void bind_indexer(nb::class_<Cpu>& cpu) {
  cpu.def("index_queries", index_queries, "q"_as_is, "weights"_as_is, "positions"_as_is, "rope"_a,
          "format"_a, "softmax_scale"_a, "head_scale"_a)
      .def("store_index_keys", store_index_keys, "x"_as_is, "norm"_a, "rope"_a, "format"_a,
           "keys"_a, "batch"_a, "ratio"_a)
      .def("index_logits", index_logits, "q"_a, "weights"_as_is, "keys"_a, "format"_a, "ranges"_a,
           "columns"_a)
      .def("select", select, "q"_a, "weights"_as_is, "keys"_a, "format"_a, "ranges"_a, "count"_a);
}

}  // namespace whimbrel

#endif
