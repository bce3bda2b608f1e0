// Quantises float weights while they load.
#ifdef WHIMBREL_ISA
#include "ops/linear/weights.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

template <class T>
void widen_row(const T* source, int columns, int padded, float* out) {
  int i = 0;
  for (; i + kLanes <= columns; i += kLanes) store(out + i, widen(source + i));
  for (; i < padded; i += kLanes) {
    T last[kLanes] = {};
    if (i < columns) std::memcpy(last, source + i, (columns - i) * sizeof(T));
    store(out + i, widen(last));
  }
}

// The largest negative, positive and absolute magnitude in `x`, in every lane. None is below 0.
struct Range {
  Range(const float* x, int count) {
    for (int i = 0; i < count; i += kLanes) {
      below = max(below, -load(x + i));
      above = max(above, load(x + i));
      largest = larger(largest, abs(load(x + i)));
    }
    below = max_lanes(below);
    above = max_lanes(above);
    largest = reduce(largest, larger);
  }
  Floats below{}, above{}, largest{};
};

Floats to_half_scale(Floats step) {
  return widen_halves(narrow_to_halves(clamp(step, 0x1p-24f, kLargestHalf)));
}

// Writes a code for each of `count` values, one to a byte.
void round_group(const RoundArgs& args, const float* x, int count, int row, int group,
                 uint8_t* codes) {
  const Range range(x, count);
  const Floats largest = range.largest;
  if (!(largest[0] < kInfinity)) throw_not_finite();
  const auto encode = [&](Floats scale, auto to_code) {
    const Floats inverse = 1.0f / scale;
    args.scales[row][group] = scale[0];
    for (int i = 0; i < count; i += kLanes) {
      store(codes + i, narrow_to_bytes(to_code(load(x + i) * inverse)));
    }
  };
  if (args.scheme == Scheme::kFloat8) {
    encode(max(largest, splat(1e-12f)) / kLargestFloat8, [](Floats v) { return to_float8(v); });
  } else if (args.scheme == Scheme::kInt8) {
    encode(to_half_scale(largest / 127.0f),
           [](Floats steps) { return round_to_ints(clamp(steps, -127, 127)) + 128; });
  } else {
    const Floats scale = to_half_scale((range.above + range.below) / 15.0f);
    const Ints zero = round_to_ints(clamp(range.below * (1.0f / scale), 0, 15));
    args.zeros[row][group] = zero[0];
    encode(scale,
           [&](Floats steps) { return min(max(round_to_ints(steps) + zero, Ints{}), splat(15)); });
  }
}

}  // namespace

template <>
void kernel(const RoundArgs& args, int task, std::byte* scratch) {
  const int groups = divide_up(args.columns, args.group), size = round_up(args.group, kLanes);
  auto* values = reinterpret_cast<float*>(scratch);
  auto* codes = reinterpret_cast<uint8_t*>(values + groups * size);
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    with_element(args.element, [&]<class T>(T) {
      widen_row(reinterpret_cast<const T*>(args.source[row]), args.columns, groups * size, values);
    });
    for (int group = 0; group < groups; ++group) {
      round_group(args, values + group * size, size, row, group, codes + group * size);
    }
    uint8_t* out = args.codes[row];
    if (args.scheme == Scheme::kInt4) {
      for (int i = 0, n = args.columns / 2; i < n; ++i)
        out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    } else {
      std::memcpy(out, codes, args.columns);
    }
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
