#include "ops/lora.h"

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {
namespace {

// A tile is so many rows by four ranks, or by four vectors of outputs.
constexpr int kTileRows = kRegisters / 8, kTileWidth = 4;

// One task's adapter, part and piece, with the rows that use that adapter.
struct Task {
  Task(const LoraWork& work, int index) {
    const LoraStack& stack = work.stack;
    piece = index % work.pieces, index /= work.pieces;
    part = index % stack.parts, index /= stack.parts;
    slot = index % stack.slots, index /= stack.slots;
    rank = stack.ranks[slot * stack.parts + part];
    check_index("an adapter's rank", rank, stack.max_rank + 1);
    const int end = rank ? min(work.rows, (index + 1) * kLoraRows) : 0;
    for (int row = index * kLoraRows; row < end; ++row) {
      if (work.slots[row] == slot) rows[count++] = row;
    }
  }

  // This piece of `length` items, which starts at a multiple of `unit`.
  Span span(const LoraWork& work, int length, int unit) const {
    const Span units = Split{divide_up(length, unit), work.pieces}[piece];
    return {units.begin * unit, min(units.end * unit, length)};
  }

  int piece, part, slot, rank, count = 0;
  int rows[kLoraRows];
};

template <class T>
WHIMBREL_INLINE Floats widen_first(const T* at, int count) {
  if (count >= kLanes) [[likely]] {
#ifdef WHIMBREL_X86
    if constexpr (std::is_same_v<T, BFloat>) {  // GCC 12 makes four instructions of this one
      return low_bfloats(Words(WHIMBREL_X86(cvtepu16_epi32)(load<HalfRaw>(at))));
    }
#endif
    return widen(at);
  }
  T lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = at[i];
  return widen(lanes);
}

// Multiplies `Height` rows by `ranks` rows of `down`, from 1 to `kTileWidth`.
template <int Height, class T>
void shrink_tile(const ShrinkArgs& args, const int* rows, const T* down, int ranks, int place) {
  const int columns = args.work.stack.columns;
  const float* x[Height];
  for (int m = 0; m < Height; ++m) x[m] = args.x[rows[m]];
  const T* weights[kTileWidth];
  for (int r = 0; r < kTileWidth; ++r) weights[r] = down + ptrdiff_t{min(r, ranks - 1)} * columns;

  Floats sums[Height][kTileWidth] = {};
  const auto step = [&](int k, int left) __attribute__((always_inline)) {
    WHIMBREL_UNROLL
    for (int r = 0; r < kTileWidth; ++r) {
      prefetch_stream(weights[r] + k, ptrdiff_t{kTileWidth} * columns * sizeof(T));  // next tile
      const Floats weight = widen_first(weights[r] + k, left);
      WHIMBREL_UNROLL
      for (int m = 0; m < Height; ++m) {
        sums[m][r] = fma(load_first(x[m] + k, left), weight, sums[m][r]);
      }
    }
  };
  int k = 0;
  for (; k + kLanes <= columns; k += kLanes) step(k, kLanes);
  if (k < columns) step(k, columns - k);

  WHIMBREL_UNROLL
  for (int m = 0; m < Height; ++m) {
    WHIMBREL_UNROLL
    for (int r = 0; r < kTileWidth; ++r) {
      if (r < ranks) args.work.inner[rows[m]][place + r] = sum_lanes(sums[m][r])[0] * args.scale;
    }
  }
}

// Adds to `Height` rows of `out` the outputs from `first` on: `Width` vectors, or the `left` lanes.
template <int Height, int Width, class T>
WHIMBREL_INLINE void expand_tile(const ExpandLoraArgs& args, const Task& task, const int* rows,
                                 const T* up, int first, int left) {
  const LoraStack& stack = args.work.stack;
  const float* inner[Height];
  for (int m = 0; m < Height; ++m) inner[m] = args.work.inner[rows[m]] + task.part * stack.max_rank;

  Floats sums[Height][Width] = {};
  up += first;
  for (int r = 0; r < task.rank; ++r, up += stack.outputs()) {
    WHIMBREL_UNROLL
    for (int v = 0; v < Width; ++v) {
      if (v * kLanes * sizeof(T) % kLine == 0) prefetch_stream(up + v * kLanes, 8 * kLine);
      const Floats weight = widen_first(up + v * kLanes, left);
      WHIMBREL_UNROLL
      for (int m = 0; m < Height; ++m) sums[m][v] = fma(splat(inner[m][r]), weight, sums[m][v]);
    }
  }
  WHIMBREL_UNROLL
  for (int m = 0; m < Height; ++m) {
    WHIMBREL_UNROLL
    for (int v = 0; v < Width; ++v) {
      float* out = args.out[rows[m]] + first + v * kLanes;
      store_first(out, left, load_first(out, left) + sums[m][v]);
    }
  }
}

template <class T>
const T* up_of(const LoraStack& stack, int slot) {
  return static_cast<const T*>(stack.up) + ptrdiff_t{slot} * stack.max_rank * stack.outputs();
}

}  // namespace

template <>
void kernel(const ShrinkArgs& args, int index, std::byte*) {
  const LoraStack& stack = args.work.stack;
  const Task task(args.work, index);
  if (!task.count) return;
  const Span ranks = task.span(args.work, task.rank, kTileWidth);
  with_element(stack.element, [&]<class T>(T) {
    const ptrdiff_t first = ptrdiff_t{task.slot * stack.parts + task.part} * stack.max_rank;
    for (int r = ranks.begin; r < ranks.end; r += kTileWidth) {
      const T* down = static_cast<const T*>(stack.down) + (first + r) * stack.columns;
      const int place = task.part * stack.max_rank + r;
      for_row_tiles<kTileRows>(task.count, [&](int row, auto height) {
        shrink_tile<height()>(args, task.rows + row, down, ranks.end - r, place);
      });
    }
  });
}

template <>
void kernel(const LookUpArgs& args, int index, std::byte*) {
  const LoraStack& stack = args.work.stack;
  const Task task(args.work, index);
  with_element(stack.element, [&]<class T>(T) {
    for (int i = 0; i < task.count; ++i) {
      const int row = task.rows[i];
      check_index("a token", args.tokens[row], stack.outputs());
      const T* up = up_of<T>(stack, task.slot) + args.tokens[row];
      for (int r = 0; r < task.rank; ++r, up += stack.outputs()) {
        args.work.inner[row][r] = widen_first(up, 1)[0] * args.scale;
      }
    }
  });
}

template <>
void kernel(const ExpandLoraArgs& args, int index, std::byte*) {
  constexpr int kStep = kTileWidth * kLanes;
  const LoraStack& stack = args.work.stack;
  const Task task(args.work, index);
  if (!task.count) return;
  const int start = stack.borders[task.part];
  const Span span = task.span(args.work, stack.borders[task.part + 1] - start, kStep);
  with_element(stack.element, [&]<class T>(T) {
    const T* up = up_of<T>(stack, task.slot);
    for_row_tiles<kTileRows>(task.count, [&](int row, auto height) {
      const int *rows = task.rows + row, end = start + span.end;
      int n = start + span.begin;
      for (; n + kStep <= end; n += kStep) {
        expand_tile<height(), kTileWidth>(args, task, rows, up, n, kLanes);
      }
      for (; n < end; n += kLanes) expand_tile<height(), 1>(args, task, rows, up, n, end - n);
    });
  });
}

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {
namespace {

void make_stack(LoraStack* self, const Array<const uint8_t, 4>& down,
                const Array<const uint8_t, 3>& up, Element element,
                const Array<const int32_t, 2>& ranks, const std::vector<int>& widths) {
  require(element != Element::kFloat8, "adapters are not kept in FP8");
  require(!widths.empty() && widths.size() <= kLoraParts, "too many parts, or none");
  const int slots = extent(down, 0), parts = static_cast<int>(widths.size());
  const int rank = extent(down, 2), size = bytes(element), columns = extent(down, 3) / size;
  LoraStack stack{contiguous(down, "down", {slots, parts, rank, columns * size}),
                  nullptr,
                  element,
                  contiguous(ranks, "ranks", {slots, parts}),
                  slots,
                  parts,
                  rank,
                  columns,
                  {}};
  for (int part = 0; part < parts; ++part) {
    const int left = extent(up, 2) / size - stack.borders[part];
    require(widths[part] > 0 && widths[part] <= left, "the parts do not fit the outputs");
    stack.borders[part + 1] = stack.borders[part] + widths[part];
  }
  stack.up = contiguous(up, "up", {slots, rank, stack.outputs() * size});
  new (self) LoraStack(stack);
}

// Divides the work so that every thread has some, even if all rows use one adapter.
LoraWork work_for(const Cpu& cpu, const LoraStack& stack, const Indices& slots, float* inner) {
  const int rows = extent(slots, 0), chunks = std::max(divide_up(rows, kLoraRows), 1);
  const int pieces = divide_up(std::min(cpu.pool.threads(), 16), chunks * stack.parts);
  return {stack,
          contiguous(slots, "slots", {rows}),
          {inner, stack.parts * stack.max_rank},
          rows,
          pieces};
}

void add_lora(Cpu& cpu, const Floats2& x, const LoraStack& stack, const Indices& slots,
              const Array<float, 2>& out, float scale) {
  const auto inner = cpu.temporary<float>(slots.size() * stack.parts * stack.max_rank);
  const LoraWork work = work_for(cpu, stack, slots, inner.get());
  const ShrinkArgs shrink{work, rows_of(x, "x", {work.rows, stack.columns}), scale};
  const ExpandLoraArgs expand{work, rows_of(out, "out", {work.rows, stack.outputs()})};
  cpu.dispatch(shrink, work.tasks());
  cpu.dispatch(expand, work.tasks());
}

void add_lora_embedding(Cpu& cpu, const Indices& tokens, const LoraStack& stack,
                        const Indices& slots, const Array<float, 2>& out, float scale) {
  require(stack.parts == 1, "an embedding has one part");
  const auto inner = cpu.temporary<float>(slots.size() * stack.max_rank);
  LoraWork work = work_for(cpu, stack, slots, inner.get());
  work.pieces = 1;
  const LookUpArgs look_up{work, contiguous(tokens, "tokens", {work.rows}), scale};
  work.stack.up = stack.down;  // an embedding's outputs are its table's columns
  work.stack.borders[1] = stack.columns;
  const ExpandLoraArgs expand{work, rows_of(out, "out", {work.rows, stack.columns})};
  cpu.dispatch(look_up, work.tasks());
  cpu.dispatch(expand, work.tasks());
}

}  // namespace

void bind_lora(nb::module_& module, nb::class_<Cpu>& cpu) {
  nb::class_<LoraStack>(module, "LoraStack")
      .def("__init__", make_stack, "down"_as_is, "up"_as_is, "element"_a, "ranks"_as_is,
           "widths"_a);
  cpu.def("add_lora", add_lora, "x"_as_is, "stack"_a, "slots"_as_is, "out"_as_is, "scale"_a);
  cpu.def("add_lora_embedding", add_lora_embedding, "tokens"_as_is, "stack"_a, "slots"_as_is,
          "out"_as_is, "scale"_a);
}

}  // namespace whimbrel

#endif
