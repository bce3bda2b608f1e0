// Cuts a task into strips, picks the routine that suits their row count, and writes the result.
#include "isa/kernels.h"
#include "isa/strip.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kOneTile = 12;  // rows; more than that pass over a chunk several times
// Up to here, unpacking the codes for each tile costs less than expanding them once.
[[maybe_unused]] constexpr int kPackedRows = kHasTiles ? 4 : kLanes == 16 ? 2 * kFewRows : kFewRows;

bool reads_one_stream(const MultiplyArgs& args, int rows) {
  return args.prefers_one_stream && rows <= kOneTile;
}

struct Routine {
  void (*run)(const Strip&);
  int panels;  // at a time
};

Routine choose(const MultiplyArgs& args, int rows) {
  const Matrix& m = args.matrix;
  const int together = reads_one_stream(args, rows) ? 2 : kSweepPanels;
  const int panels = rows <= kFewRows ? together : kStripPanels;
#ifdef WHIMBREL_AVX512
  if (args.prepared.arithmetic == Arithmetic::kBFloat16) return {multiply_bfloats, panels};
#endif
  if (args.prepared.arithmetic == Arithmetic::kFloat32) {
    const bool widening_pays = rows > 2 * kFewRows && m.codes != Codes::kFloat32;
    if (is_integer(m.codes) || widening_pays) return {multiply_expanded_floats, kStripPanels};
    return {multiply_floats, panels};
  }
#ifdef WHIMBREL_VNNI
  const bool fits_a_byte = m.codes != Codes::kInt8 || (!m.has_zeros && m.zero == 128);
  if (fits_a_byte && rows > kPackedRows) {
    return {multiply_expanded_integers, kStripPanels};
  }
#elif defined(WHIMBREL_AVX2)
  if (rows > 12) return {multiply_expanded_integers, kStripPanels};
  if (m.codes == Codes::kInt4) return {multiply_nibbles, panels};
#endif
  return {multiply_integers, panels};
}

void write_out(const Strip& strip, const Epilogue epilogue) {
  const Matrix& m = strip.matrix;
  if (m.has_bias) {
    for (int vector = 0; vector < strip.panels * kPanelVectors; ++vector) {
      const std::byte* biases = strip.panel(vector / kPanelVectors) + m.bias_at;
      const Floats bias = load(biases + Strip::lane_of(vector) * sizeof(float));
      for (int row = 0; row < strip.rows; ++row) {
        store(strip.sums_at(vector, row), load(strip.sums_at(vector, row)) + bias);
      }
    }
  }
  const bool gated = m.gated;
  const int step = gated ? 2 : 1, width = strip.width;
  const ptrdiff_t stride = strip.sums_stride;
  for (int row = 0; row < strip.rows; ++row) {
    float* out = strip.out[row];
    const float* sums = strip.sums_at(0, row);
    for (int i = 0; i < width; i += kLanes) {
      const float* sum = sums + i / kPanel * step * stride + i % kPanel;
      const Floats value = gated ? activate(load(sum), load(sum + stride), epilogue.activation)
                                 : load(sum) * epilogue.scale;
      store_first(out + i, width - i,
                  epilogue.soft_cap ? soft_cap(value, epilogue.soft_cap) : value);
    }
  }
}

}  // namespace

void multiply(const MultiplyArgs& args, int task, std::byte* scratch) {
  const Matrix& m = args.matrix;
  const int index = task / args.strips.parts;
  const Segment segment = args.segments ? args.segments[index] : Segment{0, args.rows[index]};
  const Span grains = args.strips[task % args.strips.parts];
  const int rows = segment.rows.size(), end = grains.end * args.grain;
  const Routine routine = choose(args, rows);

  Prepared x = args.prepared;
  x.values = x.at(segment.rows.begin, 0);
  x.stats = x.stats_at(segment.rows.begin, 0);
  auto* sums = reinterpret_cast<float*>(scratch + kExpandedBytes);
  // An odd number of lines keeps the panels' sums out of each other's cache sets.
  const ptrdiff_t stride = ((kHasTiles ? round_up(rows, 16) : rows) | 1) * kPanel;
  const int channels = m.gated ? kPanel / 2 : kPanel;  // of the result, for each panel
  float* results =
      args.out.data + (segment.rows.begin * args.out.stride + segment.expert * args.expert_shift);
  for (int first = grains.begin * args.grain; first < end; first += routine.panels) {
    const int panels = min(routine.panels, end - first);
    const int width = min(panels * channels, m.outputs() - first * channels);
    if (width <= 0) return;
    const Rows<float> out{results + first * channels, args.out.stride};
    const Strip strip{
        m,     m.panel(segment.expert, first), panels, x, rows, sums, stride, scratch, out,
        width, reads_one_stream(args, rows)};
    std::memset(sums, 0, panels * stride * sizeof(float));
    routine.run(strip);
    write_out(strip, args.epilogue);
  }
}

}  // namespace whimbrel::WHIMBREL_ISA
