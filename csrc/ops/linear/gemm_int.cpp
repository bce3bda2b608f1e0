// Integer GEMMs that read the packed codes directly.
#ifdef WHIMBREL_ISA
#include "ops/linear/integer_sum.h"
#include "ops/linear/strip.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kTileRows = kLanes == 16 ? 12 : kRegisters == 32 ? 8 : 4;

template <Codes C, int Height>
[[gnu::noinline]] void tile(const Strip& shared, Span blocks, int ahead, int row) {
  constexpr int kSteps = unit_steps(C);
  constexpr int kWidth = Height == 1 && kLanes < 16 ? 4 : 2;  // in vectors
  const Matrix m = shared.matrix;  // copies, which the stores below cannot alias
  const Strip strip = shared;

  for (int index = blocks.begin; index < blocks.end; ++index) {
    const BlockStats* stats = strip.x.stats_at(row, index);
    const ptrdiff_t distance = strip.distance_ahead(index, ahead);
    for (int first = 0; first < strip.panels * kPanelVectors; first += kWidth) {
      const auto block = [&](int v) {
        return Block(m, strip.weights + (first + v) / kPanelVectors * m.panel_bytes, index);
      };
      const auto lane = [&](int v) { return Strip::lane_of(first + v); };

      IntegerSum<C> sums[kWidth][Height];
      const std::byte* units[kWidth];
      WHIMBREL_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        units[v] = block(v).codes() + lane(v) * 4;
        prefetch_stream(block(v).data, distance);
        if (m.outer_bytes) prefetch_stream(block(v).data, distance - kLine);
        const Ints zeros = block(v).zeros(lane(v));
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) sums[v][r].start(zeros, stats[r]);
      }

      size_t input = index * m.block;
      do {
        const std::byte* x = strip.x.at(row, input);
        WHIMBREL_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          Words codes[kWidth];
          WHIMBREL_UNROLL
          for (int v = 0; v < kWidth; ++v) {
            if (v % kPanelVectors == 0 && step * kLine < unit_bytes(C)) {
              prefetch_stream(units[v], distance + step * kLine);
            }
            codes[v] =
                IntegerSum<C>::operand(read_codes<C>(m, units[v] - lane(v) * 4, lane(v), step));
          }
          WHIMBREL_UNROLL
          for (int r = 0; r < Height; ++r) {
            const Words inputs = splat(load<uint32_t>(x + r * kLine + step * 4));
            WHIMBREL_UNROLL
            for (int v = 0; v < kWidth; ++v) sums[v][r].add(codes[v], inputs, step);
          }
        }
        WHIMBREL_UNROLL
        for (int v = 0; v < kWidth; ++v) units[v] += unit_bytes(C);
        input += kSteps * 4;
      } while (input & (m.block - 1));

      WHIMBREL_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        float* out = strip.sums_at(first + v, row);
        if (C == Codes::kInt4 && m.has_integer_sums()) {
          const IntegerFactors factors = block(v).integer_factors(lane(v));
          WHIMBREL_UNROLL
          for (int r = 0; r < Height; ++r, out += kPanel) {
            store(out, add_exactly(load(out), sums[v][r].total(), factors, stats[r]));
          }
          continue;
        }
        const Floats scales = block(v).scales(lane(v));
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) {
          float* at = out + r * kPanel;
          store(at, add_scaled(load(at), sums[v][r].total(), scales, stats[r]));
        }
        if (m.has_offsets) add_offsets(out, block(v).offsets(lane(v)), stats, Height);
      }
    }
  }
}

}  // namespace

void multiply_integers(const Strip& strip) {
  const auto multiply = [&](auto codes) {
    sweep<kTileRows>(strip, [&](Span blocks, int ahead, int row, auto rows) {
      tile<decltype(codes)::value, rows>(strip, blocks, ahead, row);
    });
  };
#ifdef WHIMBREL_AVX512
  with_one_of<Codes::kInt4, Codes::kInt8, Codes::kInt6, Codes::kFp4>(strip.matrix.codes, multiply);
#else
  with_integer_codes(strip.matrix.codes, multiply);
#endif
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
