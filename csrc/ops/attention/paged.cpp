// Paged attention. The query heads that share a key head are rows of one small matrix product, so
// prefill and decode are the same code, and a row's arithmetic never depends on its neighbours.
#ifdef WHIMBREL_ISA
#include "ops/attention/runs.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kTileRows = kRegisters == 32 ? kMaxTileRows : 5;
constexpr int kBlockPages = kKeyBlock / kPageSize;

// Whether this instruction set has the kernels for `AttentionArgs::in_bfloats`. Beside AMX, the
// vector unit multiplies BF16 no faster than floats.
#if defined(WHIMBREL_AVX512) && !defined(WHIMBREL_AMX)
constexpr bool kCanPair = true;
#else
constexpr bool kCanPair = false;
#endif

// The places in its page table of the pages that an item reads.
WHIMBREL_INLINE Span pages_of(const AttentionItem& item) {
  const int end = min(item.blocks.end * kBlockPages, divide_up(item.keys, kPageSize));
  return {item.blocks.begin * kBlockPages, end};
}

// Prefetches as many pages as a key block has, up to a block ahead of it, and on into the next
// item. The keys and the values of each page are a stream, and the streams are interleaved line by
// line. If the core prefers one stream, and a stream is a power of two of lines, they are fetched
// one after another.
class Prefetcher {
 public:
  template <class T>
  void start(const AttentionArgs& args, const AttentionItem& item, const AttentionItem* next,
             int block) {
    const Cache& cache = args.cache;
    const Span own = pages_of(item), later = next ? pages_of(*next) : Span{};
    const int first = block * kBlockPages + min(own.size(), kBlockPages);
    const int wanted = min(own.end - block * kBlockPages, kBlockPages);
    const int pages = min(wanted, own.end + later.size() - first);
    if (pages <= 0) return;
    for (int i = 0; i < kBlockPages; ++i) {
      const int place = first + min(i, pages - 1);
      const AttentionItem& owner = place < own.end ? item : *next;
      const int page = owner.pages[place < own.end ? place : place - own.end + later.begin];
      streams_[2 * i] = cache.keys<T>(page, owner.head);
      streams_[2 * i + 1] = cache.values<T>(page, owner.head);
    }
    // Such a core also reads faster into L1. With several tiles, the lines would not stay there.
    into_l1_ = args.prefers_one_stream && item.tokens.size() * args.group <= kTileRows;
    const int lines = divide_up(cache.head_dim * kRun * sizeof(T), kLine);
    const int shift = pages > 2 ? 3 : pages;  // log2 of the streams in use
    next_ = 0;
    if (args.prefers_one_stream && (lines & (lines - 1)) == 0) {
      stream_ = {__builtin_ctz(lines), ~0u}, line_ = {0, lines - 1u}, end_ = 2 * pages * lines;
    } else {
      stream_ = {0, (1u << shift) - 1}, line_ = {shift, ~0u}, end_ = lines << shift;
    }
  }

  // Takes the next `count` lines, as indices for `fetch`.
  WHIMBREL_INLINE Span take(int count) {
    const int begin = next_;
    return {begin, next_ = min(end_, begin + count)};
  }
  WHIMBREL_INLINE void fetch(unsigned index) const {
    const void* stream = streams_[stream_.of(index)];
    const ptrdiff_t offset = line_.of(index) * kLine;
    into_l1_ ? prefetch<1>(stream, offset) : prefetch_stream(stream, offset);
  }
  void fetch_rest() {
    for (; next_ < end_; ++next_) fetch(next_);
  }

 private:
  struct Bits {
    int shift;
    unsigned mask;
    WHIMBREL_INLINE unsigned of(unsigned index) const { return index >> shift & mask; }
  };

  static_assert(kBlockPages == 4);
  const void* streams_[2 * kBlockPages];
  Bits stream_{}, line_{};  // within an index
  int next_ = 0, end_ = 0;
  bool into_l1_ = false;
};

// A register tile of `Height` rows by one pair of vectors.
template <int Height>
struct Sums {
  VectorPair rows[Height] = {};

  // Adds `factors[row * RowStep + i * Step] * runs[i * stride]` for each i below `count`.
  template <int RowStep, int Step, class T>
  WHIMBREL_INLINE void add(const float* factors, const T* runs, int stride, int lane, int count,
                           Prefetcher& prefetcher) {
    const auto add_run = [&]() __attribute__((always_inline)) {
      const VectorPair run = read_run(runs, lane);
      WHIMBREL_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Floats factor = splat(factors[r * RowStep]);
        rows[r] = {fma(run.low, factor, rows[r].low), fma(run.high, factor, rows[r].high)};
      }
      factors += Step;
      runs += stride;
    };
    const Span lines = prefetcher.take(count);
    for (int line = lines.begin; line < lines.end; ++line) prefetcher.fetch(line), add_run();
    for (int i = lines.size(); i < count; ++i) add_run();
  }

#ifdef WHIMBREL_AVX512
  // Adds two runs, each times its half of `factors[row * RowStep]`, which are two values in BF16.
  template <int RowStep>
  WHIMBREL_INLINE void add_pair(const float* factors, const BFloat* first, const BFloat* second) {
    const Words a = load<Words>(first), b = load<Words>(second);
    const Words low = (a & 0xffff) | b << 16, high = a >> 16 | (b & 0xffff0000);
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) {
      const Words pair = splat(load<uint32_t>(factors + r * RowStep));
      rows[r] = {dot_bfloats(rows[r].low, low, pair), dot_bfloats(rows[r].high, high, pair)};
    }
  }

  // As `add`, for `count` such pairs.
  template <int RowStep, int Step>
  WHIMBREL_INLINE void add_pairs(const float* factors, const BFloat* runs, int stride, int count,
                                 Prefetcher& prefetcher) {
    const auto add_next = [&]() __attribute__((always_inline)) {
      add_pair<RowStep>(factors, runs, runs + stride);
      factors += Step;
      runs += 2 * stride;
    };
    const Span lines = prefetcher.take(2 * count);
    int line = lines.begin;
    for (; line + 1 < lines.end; line += 2, --count) {
      prefetcher.fetch(line), prefetcher.fetch(line + 1), add_next();
    }
    if (line < lines.end) prefetcher.fetch(line);
    for (; count > 0; --count) add_next();
  }
#endif

  WHIMBREL_INLINE void write(float* out, int stride) const {
    WHIMBREL_UNROLL
    for (int r = 0; r < Height; ++r) {
      store(out + r * stride, rows[r].low);
      store(out + r * stride + kHalfRun, rows[r].high);
    }
  }
};

// Turns the first `visible` scores into weights of type `W`, and the rest of `count` into zeros.
template <class W>
WHIMBREL_INLINE void softmax(float* scores, int visible, int count, float* peak_and_mass) {
  Floats peak = splat(-kInfinity), mass{};
  int i = 0;
  for (; i + kLanes <= visible; i += kLanes) peak = max(peak, load(scores + i));
  for (; i < count; i += kLanes) {  // slots that were never written may hold NaN
    const Floats masked = lane_indices() < visible - i ? load(scores + i) : splat(-kInfinity);
    store(scores + i, masked);
    peak = max(peak, masked);
  }
  // Finite, since `max` passes over NaN, and minus infinity would drop the block as an empty one.
  peak = max(max_lanes(peak), splat(-1e38f));
  for (i = 0; i < count; i += kLanes) {
    const Floats weights = exp(load(scores + i) - peak);
    store(reinterpret_cast<W*>(scores) + i, narrow(weights, W{}));
    mass += weights;
  }
  peak_and_mass[0] = peak[0];
  peak_and_mass[1] = sum_lanes(mass)[0];
}

// Merges a later block's state into `state`. A peak of minus infinity marks one with no keys.
WHIMBREL_INLINE void absorb(float* state, const float* later, int dim) {
  if (later[dim] == -kInfinity) return;
  if (state[dim] == -kInfinity) {
    for (int i = 0; i <= dim; i += kLanes) store(state + i, load(later + i));
    return;
  }
  const float peak = max(state[dim], later[dim]);
  const Floats both = exp((lane_indices() == 0 ? splat(state[dim]) : splat(later[dim])) - peak);
  const float keep = both[0], add = both[1];
  for (int i = 0; i < dim; i += kLanes) {
    store(state + i, fma(load(later + i), splat(add), load(state + i) * keep));
  }
  state[dim] = peak;
  state[dim + 1] = state[dim + 1] * keep + later[dim + 1] * add;
}

// The factor that undoes the scaling in `widen_float8`.
float widening(const Cache& cache) { return cache.element == Element::kFloat8 ? kFloat8Shrink : 1; }

void write_row(const AttentionArgs& args, const AttentionItem& item, int row, const float* state) {
  const int dim = args.cache.head_dim, head = item.head * args.group + row % args.group;
  float* out = args.out[item.tokens.begin + row / args.group] + head * dim;
  const float peak = state[args.cache.padded_dim()];
  if (peak == -kInfinity) return void(std::memset(out, 0, dim * sizeof(float)));
  const float sunk = args.sinks ? exp(splat(args.sinks[head] - peak))[0] : 0;
  const float scale =
      args.value_scale * widening(args.cache) / (state[args.cache.padded_dim() + 1] + sunk);
  for (int i = 0; i < dim; i += kLanes) store_first(out + i, dim - i, load(state + i) * scale);
}

// Attends to a cache of `T`. Queries and weights are of type `W`: float, or BF16 in pairs.
template <class T, class W>
class Attender {
  static constexpr bool kPaired = std::is_same_v<W, BFloat>;

 public:
  Attender(const AttentionArgs& args, const AttentionItem& item, float* scratch)
      : args_(args),
        item_(item),
        rows_(item.tokens.size() * args.group),
        dim_(args.cache.head_dim),
        padded_(args.cache.padded_dim()),
        stride_(args.state_floats()),
        scores_(scratch),
        fresh_(scores_ + kMaxTileRows * kKeyBlock),
        queries_(fresh_ + kMaxTileRows * stride_),
        states_(item.partial < 0 ? queries_ + rows_ * padded_
                                 : args.partials + ptrdiff_t{item.partial} * args.group * stride_) {
  }

  void run(const AttentionItem* next) {
    for_row_tiles<kTileRows>(rows_, [&](int row, int height) { gather_queries(row, height); });
    for (int row = 0; row < rows_; ++row) states_[row * stride_ + padded_] = -kInfinity;
    for (int block = item_.blocks.begin; block < item_.blocks.end; ++block) {
      prefetcher_.start<T>(args_, item_, next, block);
      for_row_tiles<kTileRows>(rows_, [&](int row, auto height) { tile<height>(block, row); });
      prefetcher_.fetch_rest();
    }
    for (int row = 0; row < rows_ && item_.partial < 0; ++row) {
      write_row(args_, item_, row, states_ + row * stride_);
    }
  }

 private:
  // Scales the queries, and transposes them to `[dimension][row]` within the tile.
  void gather_queries(int first, int height) {
    const float scale = args_.scale * widening(args_.cache);
    for (int r = 0; r < height; ++r) {
      const int row = first + r, head = item_.head * args_.group + row % args_.group;
      const float* q = args_.q[item_.tokens.begin + row / args_.group] + head * dim_;
      float* out = queries_ + first * padded_ + r;
      constexpr int kEach = kPaired ? 2 : 1;  // values in a float's room
      for (int i = 0, dim = dim_; i < dim; i += kLanes) {
        float scaled[kLanes];
        store(scaled, narrow(load_first(q + i, dim - i) * scale, W{}));
        for (int j = 0; j < min(kLanes, dim - i) / kEach; ++j, out += height) {
          std::memcpy(out, scaled + j, sizeof(float));
        }
      }
    }
  }

  // The keys of a block that one row attends to, counted from the block's start.
  struct VisibleKeys {
    Span keys;
    Path path;
  };

  // Turns a row's scores into weights. They are undefined if the row attends to no key.
  WHIMBREL_INLINE void weigh(float* scores, const VisibleKeys& ranges, int count,
                             float* peak_and_mass) {
    if (ranges.keys.size() <= 0) return void(*peak_and_mass = -kInfinity);
    for (int i = ranges.keys.begin / kLanes * kLanes; args_.soft_cap && i < count; i += kLanes) {
      store(scores + i, soft_cap(load(scores + i), args_.soft_cap));
    }
    for (int i = 0; i < ranges.keys.begin; ++i) scores[i] = -kInfinity;
    for (uint32_t rest = ranges.path.mask; rest; rest &= rest - 1) {
      const int hidden = ranges.path.own - 1 - __builtin_ctz(rest);
      if (hidden >= 0 && hidden < kKeyBlock) scores[hidden] = -kInfinity;
    }
    softmax<W>(scores, ranges.keys.end, count, peak_and_mass);
  }

  // Adds the weighted `runs` of `keys`, which lie in one page.
  template <int Height>
  WHIMBREL_INLINE void add_values(Sums<Height>& sums, Span keys, const T* runs, int lane) {
    if constexpr (kPaired) {
      // A lone key's partner may never have been written. Its weight is zero, so any run will do.
      if (keys.begin % 2) {
        sums.template add_pair<kKeyBlock>(scores_ + keys.begin++ / 2, runs, runs);
        runs += padded_;
      }
      const int pairs = keys.size() / 2;
      sums.template add_pairs<kKeyBlock, 1>(scores_ + keys.begin / 2, runs, padded_, pairs,
                                            prefetcher_);
      runs += 2 * pairs * padded_;
      if (keys.size() % 2) sums.template add_pair<kKeyBlock>(scores_ + keys.end / 2, runs, runs);
    } else {
      sums.template add<kKeyBlock, 1>(scores_ + keys.begin, runs, padded_, lane, keys.size(),
                                      prefetcher_);
    }
  }

  template <int Height>
  [[gnu::noinline]] void tile(int block, int first) {
    VisibleKeys row_ranges[Height];
    Span keys{kKeyBlock, 0};  // that any row attends to
    const int base = block * kKeyBlock;
    for (int r = 0, token = first / args_.group, head = first % args_.group; r < Height; ++r) {
      const Path path = args_.path(item_, item_.tokens.begin + token);
      const Span all = args_.ranges(item_, item_.tokens.begin + token, path);
      const Span own{max(all.begin - base, 0), min(all.end - base, kKeyBlock)};
      row_ranges[r] = {own, {path.own - base, path.mask}};
      if (own.size() > 0) keys = {min(keys.begin, own.begin), max(keys.end, own.end)};
      if (++head == args_.group) head = 0, ++token;
    }
    if (keys.size() <= 0) return;
    const int32_t* pages = item_.pages + block * kBlockPages;
    const Span page_range{keys.begin / kPageSize, divide_up(keys.end, kPageSize)};

    for (int page = page_range.begin; page < page_range.end; ++page) {
      const T* runs = args_.cache.template keys<T>(pages[page], item_.head);
      for (int lane = 0; lane < kHalfRun; lane += kLanes) {
        Sums<Height> sums;
        const float* queries = queries_ + first * padded_;
        if constexpr (kPaired) {
          sums.template add_pairs<1, Height>(queries, runs, kRun, dim_ / 2, prefetcher_);
        } else {
          sums.template add<1, Height>(queries, runs, kRun, lane, dim_, prefetcher_);
        }
        sums.write(scores_ + page * kPageSize + lane, kKeyBlock);
      }
    }
    for (int r = 0; r < Height; ++r) {
      weigh(scores_ + r * kKeyBlock, row_ranges[r], keys.end, fresh_ + r * stride_ + padded_);
    }
    for (int run = 0; run < padded_; run += kRun) {
      for (int lane = 0; lane < kHalfRun; lane += kLanes) {
        Sums<Height> sums;
        for (int page = page_range.begin; page < page_range.end; ++page) {
          const int key = max(keys.begin, page * kPageSize);
          const T* values = args_.cache.template values<T>(pages[page], item_.head);
          add_values(sums, {key, min(keys.end, (page + 1) * kPageSize)},
                     values + key % kPageSize * padded_ + run, lane);
        }
        sums.write(fresh_ + run + lane, stride_);
      }
    }
    for (int r = 0; r < Height; ++r) {
      absorb(states_ + (first + r) * stride_, fresh_ + r * stride_, padded_);
    }
  }

  const AttentionArgs& args_;
  const AttentionItem item_;
  const int rows_, dim_, padded_, stride_;
  float *const scores_, *const fresh_, *const queries_, *const states_;
  Prefetcher prefetcher_;
};

}  // namespace

template <>
void kernel(const AttentionArgs& args, int task, std::byte* scratch) {
  const AttentionItem* next = task + 1 < args.plan->items ? &args.items[task + 1] : nullptr;
  auto* floats = reinterpret_cast<float*>(scratch);
  with_cache_element(args.cache.element, [&]<class T>(T) {
    if constexpr (kCanPair && std::is_same_v<T, BFloat>) {
      if (args.in_bfloats) return Attender<T, BFloat>(args, args.items[task], floats).run(next);
    }
    Attender<T, float>(args, args.items[task], floats).run(next);
  });
}

template <>
void kernel(const MergeArgs& args, int task, std::byte*) {
  const AttentionItem& item = args.merges[task];
  const int rows = item.tokens.size() * args.group;
  const ptrdiff_t stride = args.state_floats(), block_stride = rows * stride;
  for (int row = 0; row < rows; ++row) {
    float* state = args.partials + (ptrdiff_t{item.partial} * args.group + row) * stride;
    for (int block = 1; block < item.blocks.size(); ++block) {
      absorb(state, state + block * block_stride, args.cache.padded_dim());
    }
    write_row(args, item, row, state);
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
