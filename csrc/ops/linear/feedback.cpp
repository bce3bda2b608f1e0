#include "ops/linear/feedback.h"

#ifdef WHIMBREL_ISA
#include "ops/linear/hadamard.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kBlock = kRotatedBlock, kTile = kFeedbackTile;

// A block of weights, transposed: each lane is a row.
using Tile = float[kBlock][kTile];

template <int Height>
WHIMBREL_INLINE void add_rows(Strided a, Rows<const float> b, Rows<float> out, int inner,
                              int width) {
  constexpr int kVectors = Height == 1 || kRegisters == 32 ? 4 : 2;
  for (int first = 0; first < width; first += kVectors * kLanes) {
    Floats sums[Height][kVectors];
    const auto for_cells = [&](auto body) __attribute__((always_inline)) {
      WHIMBREL_UNROLL
      for (int r = 0; r < Height; ++r) {
        WHIMBREL_UNROLL
        for (int v = 0; v < kVectors; ++v) body(sums[r][v], r, first + v * kLanes);
      }
    };
    for_cells([&](Floats& sum, int r, int at) { sum = load(out[r] + at); });
    for (int k = 0; k < inner; ++k) {
      for_cells([&](Floats& sum, int r, int at) {
        sum = fma(splat(a.data[r * a.row_step + k * a.column_step]), load(b[k] + at), sum);
      });
    }
    for_cells([&](Floats& sum, int r, int at) { store(out[r] + at, sum); });
  }
}

// Adds `a b` to `rows` of `out`. The `width` of `b` is a multiple of kTile.
[[gnu::noinline, gnu::flatten]] void add_product(Strided a, Rows<const float> b, Rows<float> out,
                                                 Span rows, int inner, int width) {
  for (int row = rows.begin; row < rows.end;) {
    const Strided from{a.data + row * a.row_step, a.row_step, a.column_step};
    if (rows.end - row >= 4) {
      add_rows<4>(from, b, {out[row], out.stride}, inner, width);
      row += 4;
    } else {
      add_rows<1>(from, b, {out[row++], out.stride}, inner, width);
    }
  }
}

// `out += factor * x`, in whole vectors.
WHIMBREL_INLINE void add_multiple(float factor, const float* x, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(out + i, fma(splat(factor), load(x + i), load(out + i)));
  }
}

// Writes the rotated `U` of the block at column `first` to the plan, and its rotated `D` to `out`.
void rotate_hessian(const PlanArgs& args, int first, Rows<float> out) {
  alignas(kLine) float values[kBlock];
  for (int j = 0; j < args.plan.rank; ++j) {
    for (int i = 0; i < kBlock; ++i) values[i] = args.factor[first + i][j];
    hadamard([&](int i) { return load(values + i) / 8.0f; }, values);
    for (int i = 0; i < kBlock; ++i) args.plan.factor(first + i)[j] = values[i];
  }
  hadamard([&](int i) { return load(args.diagonal + first + i) / float{kBlock}; }, values);
  for (int i = 0; i < kBlock; ++i) {
    for (int j = 0; j < kBlock; ++j) out[i][j] = values[i ^ j];
  }
}

// Reads, scales and rotates a block of the rows from `top` on. Past the end, the last one repeats.
void read_tile(const FeedbackArgs& args, int top, int first, Tile& out) {
  alignas(kLine) float values[kBlock];
  for (int lane = 0; lane < kTile; ++lane) {
    with_element(args.element, [&]<class T>(T) {
      const T* row =
          reinterpret_cast<const T*>(args.source[min(top + lane, args.rows - 1)]) + first;
      for (size_t byte = 0; byte < kBlock * sizeof(T); byte += kLine)
        prefetch<2>(row + kBlock, byte);
      hadamard([&](int i) { return widen(row + i) * load(args.column_scales + first + i); },
               values);
    });
    if (!(abs(load(values))[0] < kInfinity)) throw_not_finite();  // it is the sum of them all
    for (int i = 0; i < kBlock; ++i) out[i][lane] = values[i];
  }
}

// Each row's unit: the outer scale with which its weights are about as large as a byte can be.
void find_units(const FeedbackArgs& args, int top, Tile& weights, float* units) {
  constexpr float kLargest = 135;  // so the largest weight is clipped a little, as any block's is
  std::memset(units, 0, kTile * sizeof(float));
  for (int first = 0; first < args.columns; first += kBlock) {
    read_tile(args, top, first, weights);
    for (int lane = 0; lane < kTile; lane += kLanes) {
      Floats largest = splat(1e-30f);
      for (const auto& column : weights) largest = max(largest, abs(load(column + lane)));
      store(units + lane, max(load(units + lane), largest / kLargest));
    }
  }
}

// One way to round a tile. A row's values are `(code - 8) * step + middle`, in its units.
struct alignas(kLine) Rounding {
  Tile errors;
  float steps[kTile], middles[kTile], costs[kTile];

  // `starts` is what `weights` have become with the feedback from earlier blocks.
  void make(const Tile& weights, const Tile& starts, const Plan& plan, int first, GridChoice grid) {
    alignas(kLine) float inverses[kTile];
    for (int lane = 0; lane < kTile; lane += kLanes) {
      Floats low = load(weights[0] + lane), high = low;
      for (const auto& column : weights) {
        low = min(low, load(column + lane));
        high = max(high, load(column + lane));
      }
      const Floats step = nearest(clamp((high - low) * (grid.span / 15), 1, 17));
      const Floats middle = nearest(fma(step, splat(0.5f + grid.shift), (low + high) * 0.5f));
      store(steps + lane, step);
      store(inverses + lane, 1.0f / step);
      store(middles + lane, min(max(middle, 8 * step - 128), 127 - 7 * step));  // all fit a byte
      store(costs + lane, Floats{});
    }
    for (int k = 0; k < kBlock; ++k) {
      const float* feedback = plan.feedback(first + k) + plan.rank;
      std::memcpy(errors[k], starts[k], sizeof errors[k]);
      add_rows<1>({feedback, 0, 1}, {errors[0], kTile}, {errors[k], 0}, k, kTile);
      for (int lane = 0; lane < kTile; lane += kLanes) {
        const Floats target = load(errors[k] + lane), middle = load(middles + lane);
        const Floats code = nearest(clamp((target - middle) * load(inverses + lane), -8, 7));
        const Floats value = fma(code, load(steps + lane), middle), miss = value - target;
        store(errors[k] + lane, value - load(weights[k] + lane));
        store(costs + lane, fma(miss * feedback[k], miss, load(costs + lane)));
      }
    }
  }

  // Takes over the rows that cost less in `other`.
  void keep_best(const Rounding& other) {
    for (int lane = 0; lane < kTile; lane += kLanes) {
      const Ints is_better = load(other.costs + lane) < load(costs + lane);
      const auto choose = [&](const float* theirs, float* ours) {
        store(ours + lane, is_better ? load(theirs + lane) : load(ours + lane));
      };
      for (int k = 0; k < kBlock; ++k) choose(other.errors[k], errors[k]);
      choose(other.steps, steps);
      choose(other.middles, middles);
      choose(other.costs, costs);
    }
  }

  void write(const Tile& weights, const FeedbackArgs& args, int top, int first) const {
    const int rows = min(kTile, args.rows - top);
    for (int lane = 0; lane < rows; lane += kLanes) {
      const Floats inverse = 1.0f / load(steps + lane), middle = load(middles + lane);
      alignas(kLine) uint32_t words[kBlock / 8][kLanes];
      for (int word = 0; word < kBlock / 8; ++word) {
        Words nibbles{};
        for (int k = 8 * word + 7; k >= 8 * word; --k) {
          const Floats value = load(weights[k] + lane) + load(errors[k] + lane);
          nibbles =
              nibbles << 4 | Words(round_to_ints(clamp((value - middle) * inverse + 8, 0, 15)));
        }
        store(words[word], nibbles);
      }
      for (int i = 0; i < min(kLanes, rows - lane); ++i) {
        const int row = top + lane + i;
        for (int word = 0; word < kBlock / 8; ++word) {
          store(args.codes[row] + first / 2 + 4 * word, words[word][i]);
        }
        args.scales[row][first / kBlock] = static_cast<int8_t>(steps[lane + i]);
        args.offsets[row][first / kBlock] = static_cast<int8_t>(middles[lane + i]);
      }
    }
  }

  WHIMBREL_INLINE static Floats nearest(Floats x) { return to_floats(round_to_ints(x)); }
};

}  // namespace

template <>
void kernel(const ProductArgs& args, int task, std::byte*) {
  add_product(args.a, args.b, args.out, args.rows[task], args.inner, args.rank);
}

// Modified Gram-Schmidt. Needs `2 * rank` floats of scratch.
template <>
void kernel(const BasisArgs& args, int, std::byte* scratch) {
  const Rows<float> vectors = args.vectors;
  float *dots = reinterpret_cast<float*>(scratch), *squares = dots + args.rank;  // at the start
  std::memset(squares, 0, args.rank * sizeof(float));
  for (int row = 0; row < args.rows; ++row) {
    for (int j = 0; j < args.rank; ++j) squares[j] += vectors[row][j] * vectors[row][j];
  }
  for (int j = 0; j < args.rank; ++j) {
    std::memset(dots, 0, args.rank * sizeof(float));
    const Strided column{vectors.data + j, 0, vectors.stride};
    add_product(column, {vectors.data, vectors.stride}, {dots, 0}, {0, 1}, args.rows, args.rank);
    const float square = dots[j];
    const float inverse = square > 1e-6f * squares[j] ? 1 / __builtin_sqrtf(square) : 0;
    std::memset(dots, 0, (j + 1) * sizeof(float));
    for (int row = 0; row < args.rows; ++row) {
      const float unit = vectors[row][j] * inverse;
      add_multiple(-unit * inverse, dots, vectors[row], args.rank);
      vectors[row][j] = unit;
    }
  }
}

// Works back from the last block. `cost` is the quadratic form of the state and of one block's
// errors, once all later columns have made up for them. Eliminating those errors from it gives
// their feedback, and leaves the form of the state alone. Needs `cost` as scratch.
template <>
void kernel(const PlanArgs& args, int, std::byte* scratch) {
  const Plan plan = args.plan;
  const int rank = plan.rank, size = rank + kBlock;
  const Rows<float> cost{reinterpret_cast<float*>(scratch), size};
  const Rows<float> mixed{cost[rank], size}, own{cost[rank] + rank, size};
  std::memset(scratch, 0, size_t{1} * size * size * sizeof(float));
  for (int i = 0; i < rank; ++i) cost[i][i] = 1;

  for (int first = args.columns - kBlock; first >= 0; first -= kBlock) {
    std::memset(cost[rank], 0, size_t{1} * kBlock * size * sizeof(float));
    rotate_hessian(args, first, own);
    const Strided factor{plan.factor(first), plan.rows.stride, 1};
    add_product(factor, {cost[0], size}, mixed, {0, kBlock}, rank, rank);
    for (int i = 0; i < rank; ++i) {
      for (int k = 0; k < kBlock; ++k) cost[i][rank + k] = mixed[k][i];
    }
    add_product(factor, {cost[0] + rank, size}, own, {0, kBlock}, rank, kBlock);

    for (int k = kBlock - 1; k >= 0; --k) {
      const int last = rank + k;
      const float* row = cost[last];
      float* feedback = plan.feedback(first + k);
      const float inverse = row[last] > 0 ? -1 / row[last] : 0;
      for (int i = 0; i < last; ++i) feedback[i] = row[i] * inverse;
      for (int i = 0; i < last; ++i) add_multiple(row[i], feedback, cost[i], last);
      feedback[last] = row[last];
    }
  }
}

// Needs the state, `[rank, kTile]`, as scratch.
template <>
void kernel(const FeedbackArgs& args, int task, std::byte* scratch) {
  const Plan plan = args.plan;
  const int top = task * kTile, rank = plan.rank;
  auto* state = reinterpret_cast<float*>(scratch);
  std::memset(state, 0, size_t{1} * rank * kTile * sizeof(float));
  alignas(kLine) Tile weights, starts;
  alignas(kLine) float units[kTile];
  find_units(args, top, weights, units);
  std::memcpy(args.units + top, units, min(kTile, args.rows - top) * sizeof(float));
  Rounding best, other;
  for (int first = 0; first < args.columns; first += kBlock) {
    read_tile(args, top, first, weights);
    for (int lane = 0; lane < kTile; lane += kLanes) {
      const Floats inverse = 1.0f / load(units + lane);
      for (auto& column : weights) store(column + lane, load(column + lane) * inverse);
    }
    std::memcpy(starts, weights, sizeof starts);
    const Strided feedback{plan.feedback(first), plan.rows.stride, 1};
    add_product(feedback, {state, kTile}, {starts[0], kTile}, {0, kBlock}, rank, kTile);
    for (int i = 0; i < args.tries; ++i) {
      (i ? other : best).make(weights, starts, plan, first, args.grids[i]);
      if (i) best.keep_best(other);
    }
    best.write(weights, args, top, first);
    const Strided transposed{plan.factor(first), 1, plan.rows.stride};
    add_product(transposed, {best.errors[0], kTile}, {state, kTile}, {0, rank}, kBlock, kTile);
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {
namespace {

using Floats1 = Array<const float, 1>;

// A matrix of zeros. It is not from the arena, which would keep the memory for ever.
template <class T>
Result<T> new_array(size_t rows, size_t columns) {
  return wrap<T>(allocate(rows * columns * sizeof(T)), {rows, columns});
}

int checked_rank(int rank) {
  require(rank > 0 && rank <= 1024 && rank % kFeedbackTile == 0, "unsupported rank");
  return rank;
}

int checked_columns(int columns) {
  require(columns > 0 && columns % kRotatedBlock == 0, "the columns must be whole blocks");
  return columns;
}

Result<float> thin_product(Cpu& cpu, const Floats2& a, const Floats2& b) {
  const int rows = extent(a, 0), inner = extent(a, 1), rank = checked_rank(extent(b, 1));
  check_layout(a, "a", {rows, inner}, 2);
  const auto out = new_array<float>(rows, rank);
  const ProductArgs args{{a.data(), a.stride(0), a.stride(1)},
                         rows_of(b, "b", {inner, rank}),
                         rows_of(out),
                         inner,
                         rank,
                         {rows, divide_up(rows, kFeedbackTile)}};
  cpu.dispatch(args, args.rows.parts);
  return out;
}

void orthonormalize(Cpu& cpu, const Array<float, 2>& vectors) {
  const int rows = extent(vectors, 0), rank = checked_rank(extent(vectors, 1));
  const BasisArgs args{rows_of(vectors, "vectors", {rows, rank}), rows, rank};
  cpu.dispatch(args, 1, 2 * rank * sizeof(float));
}

Result<float> plan_feedback(Cpu& cpu, const Floats1& diagonal, const Floats2& factor) {
  const int columns = checked_columns(extent(factor, 0)), rank = checked_rank(extent(factor, 1));
  const auto out = new_array<float>(columns, Plan{{}, rank}.width());
  const PlanArgs args{contiguous(diagonal, "diagonal", {columns}),
                      rows_of(factor, "factor", {columns, rank}),
                      {rows_of(out), rank},
                      columns};
  const size_t size = rank + kRotatedBlock;
  cpu.dispatch(args, 1, size * size * sizeof(float));
  return out;
}

auto round_with_feedback(Cpu& cpu, const Array<const uint8_t, 2>& source, Element element,
                         const Floats1& column_scales, const Array<float, 2>& plan_rows,
                         const Floats2& grids) {
  require(element != Element::kFloat8, "FP8 weights are not rounded again");
  const int rows = extent(source, 0), columns = checked_columns(extent(plan_rows, 0));
  const int tries = extent(grids, 0), groups = columns / kRotatedBlock;
  require(tries > 0, "there is no grid to try");
  Plan plan{{}, checked_rank((extent(plan_rows, 1) - kRotatedBlock) / 2)};
  plan.rows = rows_of(plan_rows, "plan", {columns, plan.width()});
  const auto values = rows_of(source, "a weight", {rows, columns * bytes(element)});
  const auto codes = new_array<uint8_t>(rows, columns / 2);
  const auto scales = new_array<int8_t>(rows, groups), offsets = new_array<int8_t>(rows, groups);
  const auto units = new_array<float>(rows, 1);
  const FeedbackArgs args{
      {reinterpret_cast<const std::byte*>(values.data), values.stride},
      element,
      contiguous(column_scales, "column_scales", {columns}),
      plan,
      reinterpret_cast<const GridChoice*>(contiguous(grids, "grids", {tries, 2})),
      tries,
      rows,
      columns,
      rows_of(codes),
      rows_of(scales),
      rows_of(offsets),
      units.data()};
  cpu.dispatch(args, divide_up(rows, kFeedbackTile), plan.rank * kFeedbackTile * sizeof(float));
  return std::tuple(codes, scales, offsets, units);
}

}  // namespace

void bind_feedback(nb::class_<Cpu>& cpu) {
  cpu.def("thin_product", thin_product, "a"_as_is, "b"_as_is)
      .def("orthonormalize", orthonormalize, "vectors"_as_is)
      .def("plan_feedback", plan_feedback, "diagonal"_as_is, "factor"_as_is)
      .def("round_with_feedback", round_with_feedback, "source"_as_is, "element"_a,
           "column_scales"_as_is, "plan"_as_is, "grids"_as_is);
}

}  // namespace whimbrel

#endif
