// Loops that do nothing but read memory or multiply, to measure the machine's limits.
#include "ops/linear.h"

namespace whimbrel {

// Measures a limit of the machine. A task reads its share of `data`, or else runs `operations`
// multiplies and adds in the ISA's fastest instructions.
struct ProbeArgs {
  const std::byte* data;
  size_t bytes_each;
  int streams;  // read side by side
  Arithmetic arithmetic;
  int64_t operations;
};

}  // namespace whimbrel

#ifdef WHIMBREL_ISA
#include "ops/linear/integer_sum.h"

#ifdef WHIMBREL_AMX
#include "simd/amx.h"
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

// Repeats `add`, which does `each` operations in each lane.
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

template <>
void kernel(const ProbeArgs& args, int task, std::byte* scratch) {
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

#else

namespace whimbrel {
namespace {

void probe_memory(Cpu& cpu, const Array<const uint8_t, 1>& data, int streams) {
  const int tasks = 8 * cpu.pool.threads();  // so that a slow thread's share goes to the others
  require(data.stride(0) == 1 && data.size() / tasks >= 1 << 16, "data is too small to time");
  require(streams == 1 || streams == 4 || streams == 16, "streams must be 1, 4 or 16");
  const auto* bytes = reinterpret_cast<const std::byte*>(data.data());
  cpu.dispatch(ProbeArgs{bytes, data.size() / tasks, streams, {}, 0}, tasks, kLine);
}

void probe_arithmetic(Cpu& cpu, Arithmetic arithmetic, int64_t operations) {
  require(arithmetic != Arithmetic::kBFloat16 || cpu.isa.multiplies_bfloats,
          "this machine has no BF16 products");
  const int tasks = cpu.pool.threads();
  cpu.dispatch(ProbeArgs{nullptr, 0, 0, arithmetic, operations / tasks}, tasks, 16 * kLine);
}

}  // namespace

void bind_probes(nb::class_<Cpu>& cpu) {
  cpu.def("probe_memory", probe_memory).def("probe_arithmetic", probe_arithmetic);
}

}  // namespace whimbrel

#endif
