// The GEMM's outer loop, which picks a routine from `linear/` by format and row count, and the
// bindings of the linear family.
#include "ops/linear.h"

#ifdef WHIMBREL_ISA
#include "ops/linear/strip.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

#ifdef WHIMBREL_AMX
constexpr bool kHasTiles = true;
#else
constexpr bool kHasTiles = false;
#endif

constexpr int kOneTile = 12;  // rows; more than that pass over a chunk several times
// Up to here, unpacking the codes for each tile costs less than expanding them once.
[[maybe_unused]] constexpr int kPackedRows = kHasTiles ? 4 : kLanes == 16 ? 2 * kFewRows : kFewRows;

bool reads_one_stream(const GemmArgs& args, int rows) {
  return args.prefers_one_stream && rows <= kOneTile;
}

struct Routine {
  void (*run)(const Strip&);
  int panels;  // at a time
};

Routine choose(const GemmArgs& args, int rows) {
  const Matrix& m = args.matrix;
  const int most = m.codes == Codes::kLattice ? kStripPanels : kSweepPanels;
  const int together = reads_one_stream(args, rows) ? 2 : most;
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
  if (m.has_integer_sums() && rows > min(kPackedRows, 2 * kOneTile)) {
    return {multiply_bytes, kStripPanels};
  }
  const bool fits_a_byte = m.codes != Codes::kInt8 || (!m.has_zeros && m.zero == 128);
  if (fits_a_byte && rows > kPackedRows) {
    return {multiply_expanded_integers, kStripPanels};
  }
#elif defined(WHIMBREL_AVX2)
  if (rows > 12) return {multiply_expanded_integers, kStripPanels};
  if (m.codes == Codes::kInt4) return {multiply_nibbles, panels};
#endif
#ifdef WHIMBREL_AVX512
  const bool is_one_pass = reads_one_stream(args, rows) && rows <= kPanelRows;
  if (is_one_pass || !has_tall_tiles(m.codes)) return {multiply_panels, panels};
#endif
  return {multiply_integers, panels};
}

// Turns a strip's integer sums into floats, with the scales of their channels and rows.
void scale_sums(const Strip& shared) {
  const Strip strip = shared;  // a copy, which the stores cannot alias
  for (int vector = 0; vector < strip.panels * kPanelVectors; ++vector) {
    const std::byte* outer = strip.panel(vector / kPanelVectors);
    const Floats scales = load(outer + Strip::lane_of(vector) * sizeof(float));
    for (int row = 0; row < strip.rows; ++row) {
      float* sum = strip.sums_at(vector, row);
      store(sum, to_floats(load<Ints>(sum)) * (scales * strip.x.stats_at(row, 0)->scale));
    }
  }
}

// Stores `finish(sum, paired sum)` for a strip's outputs, after adding their biases. The results of
// `Step` panels make one panel of outputs.
template <int Step, class Finish>
WHIMBREL_INLINE void write_sums(const Strip& shared, Finish finish) {
  constexpr int kRows = 8;     // at a time, so that each line of the output is filled while in L1
  const Strip strip = shared;  // a copy, which the stores cannot alias
  const auto bias_of = [&](int panel, int lane) {
    const Matrix& m = strip.matrix;
    return m.has_bias ? load(strip.panel(panel) + m.bias_at + lane * sizeof(float)) : -Floats{};
  };
  for (int first = 0; first < strip.rows; first += kRows) {
    for (int i = 0; i < strip.width; i += kLanes) {
      const int panel = i / kPanel * Step, lane = i % kPanel;
      const Floats bias = bias_of(panel, lane), paired_bias = bias_of(panel + Step - 1, lane);
      const float* sum = strip.sums_at(panel * kPanelVectors, first) + lane;
      for (int row = first; row < min(first + kRows, strip.rows); ++row, sum += kPanel) {
        const Floats paired = load(sum + (Step - 1) * strip.sums_stride) + paired_bias;
        store_first(strip.out[row] + i, strip.width - i, finish(load(sum) + bias, paired));
      }
    }
  }
}

// Applies the epilogue to a strip's sums, and stores them.
void write_out(const Strip& strip, const Epilogue epilogue) {
  if (strip.matrix.gated) {
    write_sums<2>(strip,
                  [=](Floats gate, Floats up) { return activate(gate, up, epilogue.activation); });
  } else if (epilogue.soft_cap) {
    write_sums<1>(strip, [=](Floats sum, Floats) {
      return soft_cap(sum * epilogue.scale, epilogue.soft_cap);
    });
  } else {
    write_sums<1>(strip, [=](Floats sum, Floats) { return sum * epilogue.scale; });
  }
}

}  // namespace

// Multiplies one segment by one task's panels, a strip at a time.
template <>
void kernel(const GemmArgs& args, int task, std::byte* scratch) {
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
    if (m.codes == Codes::kLattice) {
      multiply_lattice(strip, routine.run);
    } else {
      routine.run(strip);
    }
    if (m.has_integer_sums() && x.arithmetic == Arithmetic::kInt8) scale_sums(strip);
    write_out(strip, args.epilogue);
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#else
#include <numeric>

#include "ops/linear/feedback.h"

namespace whimbrel {
namespace {

Arithmetic arithmetic_for(const Cpu& cpu, const OwnedMatrix& matrix) {
  const Codes codes = matrix.layout.codes;
  if (cpu.exact) return Arithmetic::kFloat32;
  if (is_integer(codes)) return Arithmetic::kInt8;
  const bool narrow = codes == Codes::kBFloat16 && cpu.isa.multiplies_bfloats;
  return narrow ? Arithmetic::kBFloat16 : Arithmetic::kFloat32;
}

Result<float> multiply(Cpu& cpu, const Floats2& x, const OwnedMatrix& weight,
                       const Epilogue& epilogue) {
  const Matrix& m = weight.layout;
  require(m.experts == 1, "weight is a stack of experts, not one matrix");
  const int rows = extent(x, 0);
  const auto input = rows_of(x, "x", {rows, m.columns});
  const auto out = cpu.result<float>({x.shape(0), size_t(m.outputs())});
  if (rows) {
    Gemm(cpu, weight, rows, divide_up(rows, kSegmentRows)).submit(input, rows_of(out), epilogue);
  }
  return out;
}

Result<float> linear(Cpu& cpu, const Floats2& x, const OwnedMatrix& weight, float scale,
                     std::optional<float> soft_cap) {
  require(!weight.layout.gated, "weight is gated, and so needs an activation");
  return multiply(cpu, x, weight, {scale, soft_cap.value_or(0)});
}

Result<float> gated_linear(Cpu& cpu, const Floats2& x, const OwnedMatrix& weight,
                           nb::handle activation) {
  require(weight.layout.gated, "weight is not gated");
  return multiply(cpu, x, weight, {.activation = read_activation(activation)});
}

// Assigns rows for a grouped GEMM, in which every token has its own input for each of `groups`
// matrices. One task.
struct GroupArgs {
  int tokens, groups;
  int token_step, group_step;  // strides of the input, in rows
  int32_t *sources, *expert_of;
  Segment* segments;
};

void sort_by_group(const GroupArgs& args, int, std::byte*) {
  const Split rows{args.tokens, divide_up(args.tokens, kSegmentRows)};
  for (int group = 0, first = 0; group < args.groups; ++group, first += args.tokens) {
    for (int part = 0; part < rows.parts; ++part) {
      args.segments[group * rows.parts + part] = {
          group, {first + rows[part].begin, first + rows[part].end}};
    }
    for (int token = 0; token < args.tokens; ++token) {
      args.sources[first + token] = token * args.token_step + group * args.group_step;
      args.expert_of[first + token] = group;
    }
  }
}

Result<float> grouped_linear(Cpu& cpu, const Floats3& x, const OwnedMatrix& weight) {
  const Matrix& m = weight.layout;
  const int tokens = extent(x, 0), groups = m.experts;
  const auto input = grid_of(x, "x", {tokens, groups, m.columns});
  require(!m.gated && int64_t{tokens} * groups <= 1 << 24, "weight is gated, or x too long");
  const auto out = cpu.result<float>({x.shape(0), x.shape(1), size_t(m.rows)});
  if (!tokens) return out;
  // The rows of all tokens and groups are addressed with one stride.
  const ptrdiff_t outer = tokens > 1 ? input.outer : 0, inner = groups > 1 ? input.inner : 0;
  const ptrdiff_t stride = std::max<ptrdiff_t>(std::gcd(outer, inner), 1);
  require(outer >= 0 && inner >= 0 && (outer * tokens + inner * groups) / stride <= INT_MAX,
          "the strides of x are negative, or too far apart");

  const int rows = tokens * groups, count = groups * divide_up(tokens, kSegmentRows);
  const auto integers = cpu.temporary<int32_t>(2 * rows);
  const auto segments = cpu.temporary<Segment>(count);
  const GroupArgs sort{tokens,
                       groups,
                       static_cast<int>(outer / stride),
                       static_cast<int>(inner / stride),
                       integers.get(),
                       integers.get() + rows,
                       segments.get()};
  cpu.submit(sort_by_group, sort, 1);
  const ptrdiff_t width = ptrdiff_t{groups} * m.rows;
  Gemm(cpu, weight, rows, count)
      .submit({input.data, stride}, {out.data(), width}, {},
              {sort.sources, sort.expert_of, sort.segments, nullptr, m.rows - tokens * width});
  return out;
}

Result<float> embed(Cpu& cpu, const Indices& tokens, const OwnedMatrix& table, float scale) {
  const Matrix& m = table.layout;
  require(m.experts == 1 && !m.gated && !m.input_scales, "table must be one plain matrix");
  const int rows = extent(tokens, 0);
  const auto out = cpu.result<float>({tokens.shape(0), size_t(m.columns)});
  const EmbedArgs args{m, contiguous(tokens, "tokens", {rows}), rows_of(out), scale,
                       cpu.split(rows, int64_t{m.columns} * kPanel)};
  cpu.dispatch(args, args.rows.parts);
  return out;
}

}  // namespace

Gemm::Gemm(Cpu& cpu, const OwnedMatrix& matrix, int rows, int segments)
    : cpu_(cpu), m_(matrix.layout), arithmetic_(arithmetic_for(cpu, matrix)), rows_(rows) {
  const int threads = cpu.pool.threads();
  const bool few_rows = rows <= kFewRows * segments;
  // Pairs of panels split more evenly among threads, but an expert may have many rows after all.
  grain_ = few_rows && m_.experts == 1 && segments == 1 ? 2 : kStripPanels;
  int strips = divide_up(m_.panels, few_rows ? kSweepPanels : kStripPanels);
  if (segments < 4 * threads) strips = round_up(strips, threads / std::gcd(threads, segments));
  strips_ = {m_.panels / grain_, std::min(strips, m_.panels / grain_)};
  segments_ = {rows, segments};
}

void Gemm::submit(Rows<const float> x, Rows<float> out, const Epilogue& epilogue,
                  const Sorting& sorting) {
  const int size = arithmetic_ == Arithmetic::kInt8      ? 1
                   : arithmetic_ == Arithmetic::kFloat32 ? 4
                                                         : 2;
  // An odd number of lines keeps the slabs out of each other's cache sets.
  const int capacity = rows_ | 1, inputs = m_.blocks * m_.block;
  const size_t lines = size_t{1} * divide_up(inputs * size, kLine) * capacity + kSpareRows;
  const auto values = cpu_.temporary<std::byte>(lines * kLine);
  const auto stats = cpu_.temporary<BlockStats>(size_t{1} * m_.blocks * capacity);
  const Prepared prepared{arithmetic_, capacity, values.get(), stats.get()};

  const PrepareArgs first{x,
                          prepared,
                          cpu_.split(rows_, inputs),
                          m_.columns,
                          m_.block,
                          m_.has_integer_sums(),
                          m_.input_order,
                          m_.input_scales,
                          sorting.sources,
                          sorting.experts};
  cpu_.dispatch(first, first.rows.parts, inputs * sizeof(float));
  const GemmArgs second{
      m_,        prepared, out,    sorting.expert_shift,       epilogue, sorting.segments,
      segments_, strips_,  grain_, cpu_.isa.prefers_one_stream};
  const Tasks tasks = sorting.tasks ? Tasks(sorting.tasks) : Tasks(segments_.parts * strips());
  cpu_.dispatch(second, tasks, kGemmScratch);
}

void bind_linear(nb::module_& module, nb::class_<Cpu>& cpu) {
  nb::enum_<Arithmetic>(module, "Arithmetic")
      .value("float32", Arithmetic::kFloat32)
      .value("bfloat16", Arithmetic::kBFloat16)
      .value("int8", Arithmetic::kInt8);
  bind_weights(module, cpu);
  bind_feedback(cpu);
  bind_probes(cpu);
  cpu.def("arithmetic_for", arithmetic_for)
      .def("linear", linear, "x"_as_is, "weight"_a, "scale"_a, "soft_cap"_a.none())
      .def("gated_linear", gated_linear, "x"_as_is, "weight"_a, "activation"_a)
      .def("grouped_linear", grouped_linear, "x"_as_is, "weight"_a)
      .def("embed", embed, "tokens"_as_is, "table"_a, "scale"_a);
}

}  // namespace whimbrel

#endif
