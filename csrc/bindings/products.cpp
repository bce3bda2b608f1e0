// Linear layers, embeddings and mixtures of experts.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <numeric>

#include "bindings/cpu.h"
#include "bindings/params.h"

namespace whimbrel {
namespace {

using namespace nb::literals;
using Floats2 = Array<const float, 2>;

Arithmetic arithmetic_for(const Cpu& cpu, const OwnedMatrix& matrix) {
  const Codes codes = matrix.layout.codes;
  if (cpu.exact) return Arithmetic::kFloat32;
  if (is_integer(codes)) return Arithmetic::kInt8;
  const bool narrow = codes == Codes::kBFloat16 && cpu.kernels.multiplies_bfloats;
  return narrow ? Arithmetic::kBFloat16 : Arithmetic::kFloat32;
}

// How the rows of a product are spread over experts. Empty for a dense layer.
struct Sorting {
  const int32_t *sources = nullptr, *experts = nullptr;
  const Segment* segments = nullptr;
  const int* tasks = nullptr;
  ptrdiff_t expert_shift = 0;
};

// One product of `rows` input rows, in about `segments` segments.
class Product {
 public:
  Product(Cpu& cpu, const OwnedMatrix& matrix, int rows, int segments)
      : cpu_(cpu), m_(matrix.layout), arithmetic_(arithmetic_for(cpu, matrix)), rows_(rows) {
    const int threads = cpu.pool.threads();
    const bool few_rows = rows <= kFewRows * segments;
    // Pairs of panels deal out more evenly, but an expert may turn out to have many rows.
    grain_ = few_rows && m_.experts == 1 && segments == 1 ? 2 : kStripPanels;
    int strips = divide_up(m_.panels, few_rows ? kSweepPanels : kStripPanels);
    if (segments < 4 * threads) strips = round_up(strips, threads / std::gcd(threads, segments));
    strips_ = {m_.panels / grain_, std::min(strips, m_.panels / grain_)};
    segments_ = {rows, segments};
  }

  int strips() const { return strips_.parts; }

  void submit(Rows<const float> x, Rows<float> out, const Epilogue& epilogue,
              const Sorting& sorting = {}) {
    const int size = arithmetic_ == Arithmetic::kInt8      ? 1
                     : arithmetic_ == Arithmetic::kFloat32 ? 4
                                                           : 2;
    // An odd number of lines keeps the slabs out of each other's cache sets.
    const int capacity = rows_ | 1, inputs = m_.blocks * m_.block;
    const size_t lines = size_t{1} * divide_up(inputs * size, kLine) * capacity + kSpareRows;
    const auto values = cpu_.temporary<std::byte>(lines * kLine);
    const auto stats = cpu_.temporary<BlockStats>(size_t{1} * m_.blocks * capacity);
    const Prepared prepared{arithmetic_, capacity, values.get(), stats.get()};

    const PrepareArgs first{x,        prepared,       cpu_.split(rows_, inputs), m_.columns,
                            m_.block, m_.input_order, sorting.sources,           sorting.experts};
    cpu_.submit(cpu_.kernels.prepare, first, first.rows.parts, inputs * sizeof(float));
    const MultiplyArgs second{
        m_,        prepared, out,    sorting.expert_shift,           epilogue, sorting.segments,
        segments_, strips_,  grain_, cpu_.kernels.prefers_one_stream};
    const Tasks tasks = sorting.tasks ? Tasks(sorting.tasks) : Tasks(segments_.parts * strips());
    cpu_.submit(cpu_.kernels.multiply, second, tasks, kProductScratch);
  }

 private:
  Cpu& cpu_;
  const Matrix& m_;
  Arithmetic arithmetic_;
  int rows_, grain_;
  Split segments_, strips_;
};

Result<float> multiply(Cpu& cpu, const Floats2& x, const OwnedMatrix& weight,
                       const Epilogue& epilogue) {
  const Matrix& m = weight.layout;
  require(m.experts == 1, "weight is a stack of experts, not one matrix");
  const int rows = extent(x, 0);
  const auto input = rows_of(x, "x", {rows, m.columns});
  const auto out = cpu.result<float>({x.shape(0), size_t(m.outputs())});
  if (rows) {
    Product(cpu, weight, rows, divide_up(rows, kSegmentRows)).submit(input, rows_of(out), epilogue);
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

Result<float> grouped_linear(Cpu& cpu, const Array<const float, 3>& x, const OwnedMatrix& weight) {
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
  Product(cpu, weight, rows, count)
      .submit({input.data, stride}, {out.data(), width}, {},
              {sort.sources, sort.expert_of, sort.segments, nullptr, m.rows - tokens * width});
  return out;
}

Result<float> embed(Cpu& cpu, const Array<const int32_t, 1>& tokens, const OwnedMatrix& table,
                    float scale) {
  const Matrix& m = table.layout;
  require(m.experts == 1 && !m.gated, "table must be one plain matrix");
  const int rows = extent(tokens, 0);
  const auto out = cpu.result<float>({tokens.shape(0), size_t(m.columns)});
  const EmbedArgs args{m, contiguous(tokens, "tokens", {rows}), rows_of(out), scale,
                       cpu.split(rows, int64_t{m.columns} * kPanel)};
  cpu.submit(cpu.kernels.embed, args, args.rows.parts);
  return out;
}

auto route_tokens(Cpu& cpu, const Floats2& logits, nb::handle routing,
                  const std::optional<Array<const int32_t, 1>>& tokens) {
  const int rows = extent(logits, 0), experts = extent(logits, 1);
  RouteArgs args{};
  args.logits = rows_of(logits, "logits", {rows, experts});
  args.experts = experts;
  args.top_k = field<int>(routing, "top_k");
  args.groups = field<int>(routing, "groups");
  args.kept_groups = field<int>(routing, "kept_groups");
  require(args.top_k >= 1 && args.top_k <= experts,
          "top_k must be from 1 to the number of experts");
  require(args.kept_groups >= 1 && args.kept_groups <= args.groups && experts % args.groups == 0,
          "the groups of experts are uneven, or too few");
  args.normalize = field<bool>(routing, "normalize");
  const auto scoring = field<std::string>(routing, "scoring");
  args.scoring = scoring == "softmax"   ? Scoring::kSoftmax
                 : scoring == "sigmoid" ? Scoring::kSigmoid
                                        : Scoring::kSqrtSoftplus;
  args.scale = field<float>(routing, "scale");
  args.bias = optional_vector_field<float>(routing, "bias", experts);
  if (const auto table = field<std::optional<Array<const int32_t, 2>>>(routing, "table")) {
    require(tokens.has_value(), "routing by table needs the tokens");
    args.vocab = extent(*table, 0);
    args.table = rows_of(*table, "table", {args.vocab, args.top_k});
    args.tokens = contiguous(*tokens, "tokens", {rows});
  }
  const auto weights = cpu.result<float>({logits.shape(0), size_t(args.top_k)});
  const auto ids = cpu.result<int32_t>({logits.shape(0), size_t(args.top_k)});
  args.weights = rows_of(weights);
  args.ids = rows_of(ids);
  args.rows = cpu.split(rows, int64_t{experts} * 32);
  cpu.submit(route, args, args.rows.parts, 3 * experts * sizeof(float));
  return std::pair(weights, ids);
}

Result<float> experts(Cpu& cpu, const Floats2& x, const OwnedMatrix& gate_up,
                      const OwnedMatrix& down, const Floats2& weights,
                      const Array<const int32_t, 2>& ids, nb::handle activation,
                      const std::optional<Floats2>& shared) {
  const int count = gate_up.layout.experts, inner = gate_up.layout.rows / 2;
  const int width = down.layout.rows, tokens = extent(x, 0), top_k = extent(ids, 1);
  require(gate_up.layout.rows == 2 * inner, "the first stack must have as many gate as up rows");
  require(!down.layout.gated, "the second stack cannot be gated");
  require(down.layout.experts == count, "the two stacks have different numbers of experts");
  require(down.layout.columns == inner, "the second stack does not take the first one's outputs");
  require(top_k > 0 && ids.size() <= 1 << 24, "there are no slots, or too many");
  const auto input = rows_of(x, "x", {tokens, gate_up.layout.columns});
  const auto chosen = rows_of(ids, "topk_ids", {tokens, top_k});
  const auto factors = rows_of(weights, "topk_weights", {tokens, top_k});
  const auto addend = shared ? rows_of(*shared, "shared", {tokens, width}) : Rows<const float>{};
  const auto out = cpu.result<float>({x.shape(0), size_t(width)});
  if (!tokens) return out;

  const int rows = tokens * top_k, likely_segments = std::min(count, rows);
  Product first(cpu, gate_up, rows, likely_segments), second(cpu, down, rows, likely_segments);
  const auto integers = cpu.temporary<int32_t>(3 * rows + 2);
  const auto segments = cpu.temporary<Segment>(likely_segments + rows / kSegmentRows);
  int32_t *row_of = integers.get(), *token_of = row_of + rows, *expert_of = token_of + rows;
  int* tasks = expert_of + rows;
  const SortArgs sort{
      chosen, tokens,   top_k,     count,          {first.strips(), second.strips()},
      row_of, token_of, expert_of, segments.get(), tasks};
  cpu.submit(sort_by_expert, sort, 1, count * sizeof(int));

  // The extra line keeps rows out of each other's cache sets.
  const int stride = gate_up.layout.outputs() + kPanel, term_stride = width + kPanel;
  const auto hidden = cpu.temporary<float>(size_t{1} * rows * stride);
  const auto terms = cpu.temporary<float>(size_t{1} * rows * term_stride);
  const Rows<const float> gates{hidden.get(), stride}, ups{hidden.get() + inner, stride};
  const Epilogue epilogue{.activation = read_activation(activation)};
  first.submit(input, {hidden.get(), stride}, epilogue,
               {token_of, expert_of, segments.get(), tasks});
  if (!gate_up.layout.gated) {  // packed by a caller who could not know what it was for
    const GateArgs args{
        gates, ups, {hidden.get(), stride}, epilogue.activation, inner, cpu.split(rows, inner)};
    cpu.submit(cpu.kernels.gate, args, args.rows.parts);
  }
  second.submit(gates, {terms.get(), term_stride}, {},
                {nullptr, expert_of, segments.get(), tasks + 1});
  // A lone token's terms lie in the caches of all threads, and one would be slow to gather them.
  const int panels = divide_up(width, kPanel);
  const CombineArgs sum{{terms.get(), term_stride},
                        factors,
                        row_of,
                        addend,
                        rows_of(out),
                        top_k,
                        width,
                        cpu.split(tokens, int64_t{top_k} * width),
                        tokens == 1 ? cpu.split(panels, top_k * kPanel) : Split{panels, 1}};
  cpu.submit(cpu.kernels.combine, sum, sum.rows.parts * sum.panels.parts);
  return out;
}

}  // namespace

void bind_products(nb::class_<Cpu>& cpu) {
  cpu.def("arithmetic_for", arithmetic_for)
      .def("linear", linear, "x"_as_is, "weight"_a, "scale"_a, "soft_cap"_a.none())
      .def("gated_linear", gated_linear, "x"_as_is, "weight"_a, "activation"_a)
      .def("grouped_linear", grouped_linear, "x"_as_is, "weight"_a)
      .def("embed", embed, "tokens"_as_is, "table"_a, "scale"_a)
      .def("route", route_tokens, "logits"_as_is, "routing"_a, "tokens"_as_is.none())
      .def("experts", experts, "x"_as_is, "gate_up"_a, "down"_a, "weights"_as_is, "ids"_as_is,
           "activation"_a, "shared"_as_is.none());
}

}  // namespace whimbrel
