// Rotates, quantises and stores the vectors of MLA and of the indexer, in the arithmetic of the
// reference back end. A vector in scratch is followed by zeros.
#include "ops/mla/entries.h"

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr float kSmallestPeak = 1e-4f;

// Lays out one position's angles so that a rotated value is `x * cos + partner * sin`.
class Angles {
 public:
  Angles(const PartialRope& rope, int position, float direction, float* scratch)
      : size_(rope.size), interleaved_(rope.interleaved), cos_(scratch), sin_(scratch + size_) {
    check_index("position", position, rope.positions);
    const float* table = rope.cos_sin[position];
    for (int pair = 0, half = size_ / 2; pair < half; ++pair) {
      const int a = interleaved_ ? 2 * pair : pair, b = interleaved_ ? a + 1 : a + half;
      cos_[a] = cos_[b] = table[pair];
      sin_[b] = direction * table[half + pair];
      sin_[a] = -sin_[b];
    }
  }

  void apply(float* x) const {
    const int count = interleaved_ ? size_ : size_ / 2;
    for (int i = 0; i < count; i += kLanes) {
      const int left = count - i;
      const auto write = [&](int at, Floats own, Floats partner) {
        store_first(x + at, left,
                    own * load_first(cos_ + at, left) + partner * load_first(sin_ + at, left));
      };
      const Floats a = load_first(x + i, left);
      if (interleaved_) {
        write(i, a, swap_lanes<1>(a));
      } else {
        const Floats b = load_first(x + count + i, left);
        write(i, a, b), write(count + i, b, a);
      }
    }
  }

 private:
  int size_;
  bool interleaved_;
  float *cos_, *sin_;
};

// Copies `x` and pads it with zeros. Returns the end of the padding.
float* copy_padded(const float* x, int width, float* out) {
  for (int i = 0; i < width; i += kLanes, out += kLanes) {
    prefetch(x + i, kStreamAhead);
    store(out, load_first(x + i, width - i));
  }
  store(out, Floats{});
  return out + kLanes;
}

void round_to_bfloats(float* x, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const auto bits = cast_bits<Words>(load_first(x + i, count - i));
    store_first(x + i, count - i, (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  }
}

template <int Distance = 1>
WHIMBREL_INLINE Floats butterflies(Floats x, int width) {
  if constexpr (Distance < kLanes) {
    if (Distance < width) {
      const Floats partner = swap_lanes<Distance>(x);
      return butterflies<2 * Distance>(lane_indices() & Distance ? partner - x : x + partner,
                                       width);
    }
  }
  return x;
}

void hadamard(float* x, int width) {
  for (int i = 0; i < width; i += kLanes) store(x + i, butterflies(load(x + i), width));
  for (int span = kLanes; span < width; span *= 2) {
    for (int i = 0; i < width; i += kLanes) {
      if (i & span) continue;
      const Floats a = load(x + i), b = load(x + i + span);
      store(x + i, a + b), store(x + i + span, a - b);
    }
  }
  const auto scale = static_cast<float>(1 / __builtin_sqrt(width));
  for (int i = 0; i < width; i += kLanes) store(x + i, load(x + i) * scale);
}

float peak_of(const float* x, int count, float least) {
  Floats peak = splat(least);
  for (int i = 0; i < count; i += kLanes) peak = max(peak, abs(load_first(x + i, count - i)));
  return max_lanes(peak)[0];
}

float power_of_two_above(float x) {
  return cast_bits<float>((cast_bits<uint32_t>(x) + 0x7fffff) & 0x7f800000);
}

template <class T>
void narrow_all(const float* x, int count, float factor, uint8_t* out) {
  for (int i = 0; i < count; i += kLanes) {
    store_first(out + i * sizeof(T), count - i, narrow(load(x + i) * factor, T{}));
  }
}

// Rounds to FP4 (e2m1) codes, ties to even.
WHIMBREL_INLINE Ints to_fp4(Floats x) {
  const Floats size = abs(x);
  const Ints passed = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                      (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return -passed | (cast_bits<Ints>(x) >> 28 & 8);
}

void encode_fp4(const float* x, int width, uint8_t* values, uint8_t* exponents) {
  std::memset(exponents, 127, 4);
  for (int first = 0; first < width; first += kFp4Group) {
    const float scale = power_of_two_above(peak_of(x + first, kFp4Group, 0x6p-126f) / 6);
    *exponents++ = cast_bits<uint32_t>(scale) >> 23;
    uint8_t codes[kFp4Group];
    for (int i = 0; i < kFp4Group; i += kLanes) {
      store(codes + i, narrow_to_bytes(to_fp4(load(x + first + i) * (1 / scale))));
    }
    for (int i = 0; i < kFp4Group; i += 2) *values++ = codes[i] | codes[i + 1] << 4;
  }
}

// Quantises one of the indexer's vectors. Returns its scale, which is 1 for MXFP4.
float encode_index(const float* x, const IndexFormat& format, uint8_t* values, uint8_t* scales) {
  if (format.encoding == Encoding::kFp4) return encode_fp4(x, format.width, values, scales), 1;
  float scale = 1;
  if (format.encoding == Encoding::kFloat32) {
    std::memcpy(values, x, format.value_bytes());
  } else {
    scale = power_of_two_above(peak_of(x, format.width, kSmallestPeak) / kLargestFloat8);
    narrow_all<Float8>(x, format.width, 1 / scale, values);
  }
  store(scales, scale);
  return scale;
}

void encode_latent(const float* x, const LatentFormat& format, uint8_t* out) {
  if (format.element != Element::kFloat8) {
    return with_element(format.element,
                        [&]<class T>(T) { narrow_all<T>(x, format.width(), 1, out); });
  }
  for (int first = 0; first < format.plain; first += kLatentGroup) {
    const int count = min(kLatentGroup, format.plain - first);
    const float scale = peak_of(x + first, count, kSmallestPeak) / kLargestFloat8;
    narrow_all<Float8>(x + first, count, 1 / scale, out + first);
    store(out + format.plain + first / kLatentGroup * sizeof scale, scale);
  }
  narrow_all<BFloat>(x + format.plain, format.rotary, 1, out + format.rotary_at());
}

}  // namespace

template <>
void kernel(const RotateArgs& args, int task, std::byte* scratch) {
  for (int token = args.tokens[task].begin; token < args.tokens[task].end; ++token) {
    const Angles angles(args.rope, args.positions[token], args.inverse ? -1 : 1,
                        reinterpret_cast<float*>(scratch));
    for (int head = 0; head < args.heads; ++head)
      angles.apply(args.x[token][head] + args.rope.offset);
  }
}

template <>
void kernel(const QueryArgs& args, int task, std::byte* scratch) {
  const IndexFormat format = args.format;
  float *x = reinterpret_cast<float*>(scratch), *rotated = x + args.rope.offset;
  for (int token = args.tokens[task].begin; token < args.tokens[task].end; ++token) {
    const Angles angles(args.rope, args.positions[token], 1, x + format.width + 2 * kLanes);
    for (int head = 0; head < args.heads; ++head) {
      copy_padded(args.q[token][head], format.width, x);
      angles.apply(rotated);
      if (format.encoding != Encoding::kFloat32) round_to_bfloats(rotated, args.rope.size);
      if (format.hadamard) hadamard(x, format.width);
      const float scale =
          encode_index(x, format, args.out.values[token][head], args.out.scales[token][head]);
      args.folded[token][head] =
          args.weights[token][head] * scale * args.softmax_scale * args.head_scale;
    }
  }
}

template <>
void kernel(const StoreArgs& args, int task, std::byte* scratch) {
  auto* x = reinterpret_cast<float*>(scratch);
  for (int token = args.tokens[task].begin; token < args.tokens[task].end; ++token) {
    const int slot = args.slots[token], position = args.positions[token];
    if (slot == -1 || position % args.ratio != args.ratio - 1) continue;
    check_index("cache slot", slot, long{args.pages} * kPageSize);
    float* spare = copy_padded(args.x[token], args.width, x);
    apply(args.norm, x, x);
    Angles(args.rope, position - (args.ratio - 1), 1, spare).apply(x + args.rope.offset);

    const int page = slot / kPageSize, row = slot % kPageSize / args.ratio;
    if (!args.cache.scales.data) {
      encode_latent(x, args.latent, args.cache.values[page][row]);
      continue;
    }
    if (args.index.hadamard) hadamard(x, args.width);
    if (args.index.encoding != Encoding::kFloat32) round_to_bfloats(x, args.width);
    encode_index(x, args.index, args.cache.values[page][row], args.cache.scales[page][row]);
  }
}

// Needs three rows of `size` floats as scratch.
template <>
void kernel(const CompressArgs& args, int task, std::byte* scratch) {
  const int size = args.size, padded = round_up(size, kLanes), ratio = args.ratio;
  float *peaks = reinterpret_cast<float*>(scratch), *masses = peaks + padded,
        *sums = masses + padded;
  for (int token = args.tokens[task].begin; token < args.tokens[task].end; ++token) {
    const int end = args.ranges.range(token).end;
    std::memset(args.out[token], 0, size * sizeof(float));
    if (end % ratio || !end) continue;
    const int begin = max(end - ratio * (args.width / size), 0);
    for (int position = begin; position < end; ++position) {
      const auto [page, row] = args.ranges.find(token, position);
      const int channel = position < end - ratio ? 0 : args.width - size;
      const float *values = args.state[page][row] + channel, *gates = values + args.width;
      const float* bias = args.bias[position % ratio] + channel;
      for (int i = 0; i < size; i += kLanes) {
        const Floats logit = load_first(gates + i, size - i) + load_first(bias + i, size - i);
        const Floats value = load_first(values + i, size - i);
        if (position == begin) {
          store(peaks + i, logit), store(masses + i, splat(1.0f)), store(sums + i, value);
          continue;
        }
        const Floats peak = max(load(peaks + i), logit);
        const Floats keep = exp(load(peaks + i) - peak), weight = exp(logit - peak);
        store(peaks + i, peak);
        store(masses + i, fma(load(masses + i), keep, weight));
        store(sums + i, fma(load(sums + i), keep, weight * value));
      }
    }
    for (int i = 0; i < size; i += kLanes) {
      store_first(args.out[token] + i, size - i, load(sums + i) / load(masses + i));
    }
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {

void submit_store(Cpu& cpu, StoreArgs args, int entries, const Floats2& x, nb::handle norm,
                  nb::handle rope, nb::handle batch, int ratio) {
  const int tokens = extent(x, 0);
  require(ratio > 0 && entries == divide_up(kPageSize, ratio),
          "the cache's pages do not suit the ratio");
  args.x = rows_of(x, "x", {tokens, args.width});
  args.norm = read_norm(norm);
  require(args.norm.width <= args.width, "the norm's weight is wider than x");
  args.rope = read_rope(rope, args.width);
  args.positions = vector_field<int32_t>(batch, "positions", tokens);
  args.slots = vector_field<int32_t>(batch, "slots", tokens);
  args.ratio = ratio;
  args.tokens = cpu.split(tokens, args.width);
  cpu.dispatch(args, args.tokens.parts, entry_scratch(args.width));
}

}  // namespace whimbrel

#endif
