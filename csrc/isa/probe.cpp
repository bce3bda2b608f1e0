// Loops that do nothing but read memory or multiply, to measure the machine's limits.
#include "isa/integer_sum.h"
#include "isa/kernels.h"

#ifdef WHIMBREL_AMX
#include "isa/tiles.h"
#endif

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kChains = 12;  // independent sums, enough to hide any latency

// Makes the compiler forget what it knows about memory.
WHIMBREL_INLINE void forget(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

template <int Streams>
void read(const std::byte* data, size_t bytes, std::byte* sink) {
  const size_t stream = (bytes / Streams / kLine - 1) * kLine;
  Words sum{};
  for (size_t at = 0; at < stream; at += kLine) {
    WHIMBREL_UNROLL
    for (int i = 0; i < Streams; ++i) {
      prefetch_stream(data, i * stream + at + kStreamAhead);
      sum ^= load<Words>(data + i * stream + at);
    }
  }
  store(sink, sum);
}

// `add` does so many operations in each lane.
template <class Add>
void multiply_floats(int64_t operations, std::byte* scratch, int each, Add add) {
  Floats sums[kChains];
  WHIMBREL_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = splat(1.0f + i);
  for (; operations > 0; operations -= each * kLanes * kChains) {
    forget(scratch);
    const Floats x = load(scratch);
    WHIMBREL_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = add(sums[i], x);
  }
  WHIMBREL_UNROLL
  for (int i = 0; i < kChains; ++i) store(scratch + i * kLine, sums[i]);
}

void multiply_bytes(int64_t operations, std::byte* scratch) {
  constexpr int kSteps = unit_steps(Codes::kInt4), kRows = kRegisters == 32 ? 8 : 5;
  IntegerSum<Codes::kInt4> sums[kRows][2];
  for (; operations > 0; operations -= 2 * 4 * kLanes * 2 * kRows * kSteps) {
    forget(scratch);
    const Words codes[] = {load<Words>(scratch), load<Words>(scratch + kLine)};
    WHIMBREL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      WHIMBREL_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        const Words inputs = splat(load<uint32_t>(scratch + (i / 2 * kSteps + step) * 4));
        sums[i / 2][i % 2].add(codes[i % 2], inputs, step);
      }
    }
  }
  WHIMBREL_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) store(scratch + i * kLine, sums[i / 2][i % 2].total());
}

#ifdef WHIMBREL_AMX
void multiply_tiles(int64_t operations, bool bytes) {
  Tiles tiles(kLine);
  for (; operations > 0; operations -= 4 * 2 * kTileHeight * kPanel * (bytes ? 64 : 32)) {
    if (bytes) {
      tiles.dot_bytes<0, 4, 6>(), tiles.dot_bytes<1, 4, 7>();
      tiles.dot_bytes<2, 5, 6>(), tiles.dot_bytes<3, 5, 7>();
    } else {
      tiles.dot_bfloats<0, 4, 6>(), tiles.dot_bfloats<1, 4, 7>();
      tiles.dot_bfloats<2, 5, 6>(), tiles.dot_bfloats<3, 5, 7>();
    }
  }
}
#endif

}  // namespace

void probe(const ProbeArgs& args, int task, std::byte* scratch) {
  if (args.data) {
    return with_one_of<1, 4, 16>(args.streams, [&](auto streams) {
      read<streams>(args.data + task * args.bytes_each, args.bytes_each, scratch);
    });
  }
  std::memset(scratch, 0, 16 * kLine);
#ifdef WHIMBREL_AMX
  if (args.arithmetic != Arithmetic::kFloat32) {
    return multiply_tiles(args.operations, args.arithmetic == Arithmetic::kInt8);
  }
#elif defined(WHIMBREL_AVX512)
  if (args.arithmetic == Arithmetic::kBFloat16) {
    return multiply_floats(args.operations, scratch, 4, [](Floats sums, Floats x) {
      return dot_bfloats(sums, cast_bits<Words>(x), cast_bits<Words>(x));
    });
  }
#endif
  if (args.arithmetic == Arithmetic::kInt8) return multiply_bytes(args.operations, scratch);
  multiply_floats(args.operations, scratch, 2,
                  [](Floats sums, Floats x) { return fma(sums, x, x); });
}

}  // namespace whimbrel::WHIMBREL_ISA
