// GEMMs with float32 inputs: on float weights, and weight-only on quantised ones.
#ifdef WHIMBREL_ISA
#include "ops/linear/strip.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kTileRows = kRegisters == 32 ? 12 : 5;
constexpr int kTileVectors = 2;
constexpr int kLineFloats = kLine / sizeof(float);

template <Codes C, int Height>
[[gnu::noinline]] void tile(const Strip& shared, Span blocks, int ahead, int row) {
  constexpr int kPairBytes = 2 * kPanel * bits(C) / 8;
  const Matrix m = shared.matrix;  // copies, which the stores below cannot alias
  const Strip strip = shared;

  for (int index = blocks.begin; index < blocks.end; ++index) {
    const ptrdiff_t distance = ahead ? strip.distance_ahead(index, ahead) : 0;
    for (int first = 0; first < strip.panels * kPanelVectors; first += kTileVectors) {
      Floats sums[kTileVectors][Height], scales[kTileVectors];
      const std::byte* codes[kTileVectors];
      float* outs[kTileVectors];
      WHIMBREL_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Block block(m, strip.weights + (first + v) / kPanelVectors * m.panel_bytes, index);
        codes[v] = block.codes();
        if constexpr (C == Codes::kFloat8) {
          prefetch_stream(block.data, distance);
          scales[v] = block.scales(Strip::lane_of(first + v)) * kFloat8Shrink;
        }
        outs[v] = strip.sums_at(first + v, row);
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) sums[v][r] = load(outs[v] + r * kPanel);
      }

      size_t input = index * m.block;
      const size_t end = input + m.block;
      do {
        const auto* x = reinterpret_cast<const float*>(strip.x.at(row, input * sizeof(float)));
        WHIMBREL_UNROLL
        for (int k = 0; k < 2; ++k) {
          Floats weights[kTileVectors];
          WHIMBREL_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            if (v % kPanelVectors == 0 && k * kLine < kPairBytes) {
              prefetch_stream(codes[v], distance + k * kLine);
            }
            weights[v] = read_floats<C>(codes[v], Strip::lane_of(first + v), k);
            if constexpr (C == Codes::kFloat8) weights[v] *= scales[v];
          }
          WHIMBREL_UNROLL
          for (int r = 0; r < Height; ++r) {
            const Floats value = splat(x[r * kLineFloats + k]);
            WHIMBREL_UNROLL
            for (int v = 0; v < kTileVectors; ++v) sums[v][r] = fma(weights[v], value, sums[v][r]);
          }
        }
        WHIMBREL_UNROLL
        for (int v = 0; v < kTileVectors; ++v) codes[v] += kPairBytes;
      } while ((input += 2) < end);

      WHIMBREL_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        WHIMBREL_UNROLL
        for (int r = 0; r < Height; ++r) store(outs[v] + r * kPanel, sums[v][r]);
      }
    }
  }
}

}  // namespace

void multiply_floats(const Strip& strip) {
  with_float_codes(strip.matrix.codes, [&](auto codes) {
    sweep<kTileRows>(strip, [&](Span blocks, int ahead, int row, auto rows) {
      tile<decltype(codes)::value, rows>(strip, blocks, ahead, row);
    });
  });
}

// Widens a chunk to a float32 matrix of a single block, and multiplies by that.
void multiply_expanded_floats(const Strip& strip) {
  const Matrix& m = strip.matrix;
  for_chunks(m.blocks, kLargestBlock / m.block, [&](Span blocks) {
    const int inputs = blocks.size() * m.block;
    const Format format{Codes::kFloat32, Scales::kNone, inputs, 0, false, false, false, false};
    const Matrix wide(format, 1, kStripPanels * kPanel, inputs);
    for (int panel = 0; panel < strip.panels; ++panel) {
      auto* out = reinterpret_cast<float*>(strip.expanded + panel * wide.panel_bytes);
      for (int index = blocks.begin; index < blocks.end; ++index, out += m.block * kPanel) {
        dequantize(Block(m, strip.panel(panel), index), out);
      }
    }
    Prepared x = strip.x;
    x.values = x.at(0, blocks.begin * m.block * sizeof(float));
    const Strip chunk{wide,       strip.expanded,    strip.panels, x,  strip.rows,
                      strip.sums, strip.sums_stride, nullptr,      {}, 0};
    for_fetching_tiles<kTileRows>(strip, blocks, [&](int row, auto rows) {
      tile<Codes::kFloat32, rows>(chunk, {0, 1}, 0, row);
    });
  });
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
