// Dequantises packed weights, for weight-only GEMMs and for the embedding lookup.
#ifdef WHIMBREL_ISA
#include "ops/linear/decode.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

template <Codes C>
void dequantize_integers(const Block& block, int lane, float* out) {
  const Ints zeros = block.zeros(lane);
  const Floats scales = block.scales(lane);
  const Floats offsets = block.matrix.has_offsets ? block.offsets(lane) : Floats{};
  for (int step = 0; step < block.matrix.block / 4; ++step) {
    const std::byte* unit = block.codes() + step / unit_steps(C) * unit_bytes(C);
    const Words codes = read_codes<C>(block.matrix, unit, lane, step % unit_steps(C));
    for (int byte = 0; byte < 4; ++byte) {
      const Floats values = to_floats(Ints(codes >> 8 * byte & 255) - zeros) * scales + offsets;
      store(out + (step * 4 + byte) * kPanel + lane, values);
    }
  }
}

template <Codes C>
void dequantize_floats(const Block& block, int lane, float* out) {
  const Floats scales = C == Codes::kFloat8 ? block.scales(lane) * kFloat8Shrink : splat(1.0f);
  const std::byte* codes = block.codes();
  for (int pair = 0, pairs = block.matrix.block / 2; pair < pairs; ++pair) {
    for (int input : {2 * pair, 2 * pair + 1}) {
      store(out + input * kPanel + lane, read_floats<C>(codes, lane, input) * scales);
    }
  }
}

// Copies one channel of all the blocks of a panel to the inputs of `out` from column `first` on.
void copy_channel(const EmbedArgs& args, const Matrix& m, const std::byte* panel, int channel,
                  int first, float* out) {
  alignas(kLine) float values[kLargestBlock * kPanel];
  const int32_t* order = args.matrix.input_order;
  for (int index = 0; index < m.blocks; ++index) {
    dequantize(Block(m, panel, index), values);
    for (int i = 0, column = index * m.block; i < m.block && column < m.columns; ++i, ++column) {
      out[order ? order[first + column] : first + column] =
          values[i * kPanel + channel] * args.scale;
    }
  }
}

}  // namespace

void dequantize(const Block& block, float* out) {
  const Codes codes = block.matrix.codes;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    if (is_integer(codes)) {
      with_integer_codes(codes, [&](auto c) { dequantize_integers<c>(block, lane, out); });
    } else {
      with_float_codes(codes, [&](auto c) { dequantize_floats<c>(block, lane, out); });
    }
  }
}

// Looks up embeddings in a packed matrix, so that a model with tied weights keeps only one copy.
template <>
void kernel(const EmbedArgs& args, int task, std::byte*) {
  const Matrix& m = args.matrix;
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    const int token = args.tokens[row];
    check_index("token id", token, m.rows);
    const std::byte* panel = m.panel(0, token / kPanel);
    if (m.codes != Codes::kLattice) {
      copy_channel(args, m, panel, token % kPanel, 0, args.out[row]);
      continue;
    }
    LatticeCodes codes(m);
    for (int first = 0; first < m.columns; first += kSuperGroup) {
      codes.read(panel, first / kSuperGroup, 0);
      copy_channel(args, codes.matrix(), codes.matrix().data, token % kPanel, first, args.out[row]);
    }
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#endif
