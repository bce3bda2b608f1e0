#include "ops/moe.h"

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {

template <>
void kernel(const CombineArgs& args, int task, std::byte*) {
  const Span tokens = args.rows[task / args.panels.parts];
  const Span panels = args.panels[task % args.panels.parts];
  const int first = panels.begin * kPanel, width = min(panels.end * kPanel, args.width) - first;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    float* out = args.out[token] + first;
    const auto add = [&](const float* term, float weight) {
      for (int i = 0; i < width; i += kLanes) {
        const int left = width - i;
        const Floats sum =
            fma(load_first(term + first + i, left), splat(weight), load_first(out + i, left));
        store_first(out + i, left, sum);
      }
    };
    std::memset(out, 0, width * sizeof(float));
    for (int slot = 0; slot < args.top_k; ++slot) {
      const int row = args.row_of[token * args.top_k + slot];
      if (row >= 0) add(args.terms[row], args.weights[token][slot]);
    }
    if (args.shared.data) add(args.shared[token], 1.0f);
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#else
#include <cmath>

namespace whimbrel {
namespace {

// Finds the indices of the `kept` highest `ranks`, by insertion sort.
void find_best(const float* ranks, int count, int kept, int32_t* best) {
  for (int index = 0; index < count; ++index) {
    int at = std::min(index, kept);
    for (; at > 0 && ranks[index] > ranks[best[at - 1]]; --at) {
      if (at < kept) best[at] = best[at - 1];
    }
    if (at < kept) best[at] = index;
  }
}

// Sets the ranks of the experts outside the best `kept_groups` groups to minus infinity.
void drop_groups(const RouteArgs& args, float* ranks) {
  const int size = args.experts / args.groups, counted = std::min(args.bias ? 2 : 1, size);
  float* totals = ranks + args.experts;
  auto* order = reinterpret_cast<int32_t*>(totals + args.groups);
  for (int group = 0; group < args.groups; ++group) {
    const float* own = ranks + group * size;
    int32_t best[2];
    find_best(own, size, counted, best);
    totals[group] = own[best[0]] + (counted == 2 ? own[best[1]] : 0);
  }
  find_best(totals, args.groups, args.groups, order);
  for (int place = args.kept_groups; place < args.groups; ++place) {
    std::fill_n(ranks + order[place] * size, size, -INFINITY);
  }
}

// An expert's score. For a softmax it is left unnormalised.
float score(Scoring scoring, float logit, float peak) {
  if (scoring == Scoring::kSoftmax) return std::exp(logit - peak);
  if (scoring == Scoring::kSigmoid) return 1 / (1 + std::exp(-logit));
  return std::sqrt(std::max(logit, 0.0f) + std::log1p(std::exp(-std::abs(logit))));
}

void route_row(const RouteArgs& args, int row, float* ranks) {
  const float* logits = args.logits[row];
  const float peak = *std::max_element(logits, logits + args.experts);
  float total = 1;
  if (args.scoring == Scoring::kSoftmax && (!args.normalize || args.bias)) {
    total = 0;
    for (int expert = 0; expert < args.experts; ++expert) total += std::exp(logits[expert] - peak);
  }
  const auto weigh = [&](int expert) { return score(args.scoring, logits[expert], peak) / total; };

  int32_t* ids = args.ids[row];
  if (args.table.data) {
    check_index("token id", args.tokens[row], args.vocab);
    std::copy_n(args.table[args.tokens[row]], args.top_k, ids);
  } else {
    for (int expert = 0; expert < args.experts; ++expert) {
      ranks[expert] = args.bias ? weigh(expert) + args.bias[expert] : logits[expert];
    }
    if (args.kept_groups < args.groups) drop_groups(args, ranks);
    find_best(ranks, args.experts, args.top_k, ids);
  }
  float* weights = args.weights[row];
  float kept = 1e-20f;
  for (int slot = 0; slot < args.top_k; ++slot) {
    check_index("expert id", ids[slot], args.experts);
    kept += weights[slot] = weigh(ids[slot]);
  }
  for (int slot = 0; slot < args.top_k; ++slot) {
    weights[slot] = weights[slot] / (args.normalize ? kept : 1) * args.scale;
  }
}

// Needs `3 * experts` words of scratch.
void route(const RouteArgs& args, int task, std::byte* scratch) {
  const Span rows = args.rows[task];
  for (int row = rows.begin; row < rows.end; ++row) {
    route_row(args, row, reinterpret_cast<float*>(scratch));
  }
}

// One task. Needs `experts` ints of scratch.
void sort_by_expert(const SortArgs& args, int, std::byte* scratch) {
  auto* next_row = reinterpret_cast<int*>(scratch);
  std::fill_n(next_row, args.experts, 0);
  for (int token = 0; token < args.tokens; ++token) {
    for (int slot = 0; slot < args.top_k; ++slot) {
      const int expert = args.ids[token][slot];
      if (expert == -1) continue;
      check_index("expert id", expert, args.experts);
      ++next_row[expert];
    }
  }

  int used = 0, segments = 0;
  for (int expert = 0; expert < args.experts; ++expert) {
    const Split rows{next_row[expert], divide_up(next_row[expert], kSegmentRows)};
    for (int part = 0; part < rows.parts; ++part) {
      args.segments[segments++] = {expert, {used + rows[part].begin, used + rows[part].end}};
    }
    std::fill_n(args.expert_of + used, rows.count, expert);
    next_row[expert] = used;
    used += rows.count;
  }
  std::fill(args.expert_of + used, args.expert_of + args.tokens * args.top_k, -1);
  for (int gemm : {0, 1}) args.tasks[gemm] = segments * args.strips[gemm];

  for (int token = 0; token < args.tokens; ++token) {
    for (int slot = 0; slot < args.top_k; ++slot) {
      const int expert = args.ids[token][slot], row = expert == -1 ? -1 : next_row[expert]++;
      args.row_of[token * args.top_k + slot] = row;
      if (row != -1) args.token_of[row] = token;
    }
  }
}

auto route_tokens(Cpu& cpu, const Floats2& logits, nb::handle routing,
                  const std::optional<Indices>& tokens) {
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
  return std::tuple(weights, ids);
}

Result<float> experts(Cpu& cpu, const Floats2& x, const OwnedMatrix& gate_up,
                      const OwnedMatrix& down, const Floats2& weights,
                      const Array<const int32_t, 2>& ids, nb::handle activation,
                      const std::optional<Floats2>& shared) {
  const int parts = activation.is_none() ? 1 : 2;  // without a gate, it is the squared ReLU
  const int count = gate_up.layout.experts, inner = gate_up.layout.rows / parts;
  const int width = down.layout.rows, tokens = extent(x, 0), top_k = extent(ids, 1);
  require(gate_up.layout.rows == parts * inner,
          "the first stack must have as many gate as up rows");
  require(parts == 2 || !gate_up.layout.gated, "a gated stack needs a gated activation");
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
  Gemm first(cpu, gate_up, rows, likely_segments), second(cpu, down, rows, likely_segments);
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
  const Rows<const float> gates{hidden.get(), stride},
      ups{parts == 2 ? hidden.get() + inner : nullptr, stride};
  const Epilogue epilogue{.activation = parts == 2 ? read_activation(activation) : Activation{}};
  first.submit(input, {hidden.get(), stride}, epilogue,
               {token_of, expert_of, segments.get(), tasks});
  if (!gate_up.layout.gated) {  // packed as a plain matrix, so the GEMM applied no activation
    const GateArgs args{
        gates, ups, {hidden.get(), stride}, epilogue.activation, inner, cpu.split(rows, inner)};
    cpu.dispatch(args, args.rows.parts);
  }
  second.submit(gates, {terms.get(), term_stride}, {},
                {nullptr, expert_of, segments.get(), tasks + 1});
  // A single token's terms are in the caches of all threads, so all of them share the sum.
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
  cpu.dispatch(sum, sum.rows.parts * sum.panels.parts);
  return out;
}

}  // namespace

void bind_moe(nb::class_<Cpu>& cpu) {
  cpu.def("route", route_tokens, "logits"_as_is, "routing"_a, "tokens"_as_is.none())
      .def("experts", experts, "x"_as_is, "gate_up"_a, "down"_a, "weights"_as_is, "ids"_as_is,
           "activation"_a.none(), "shared"_as_is.none());
}

}  // namespace whimbrel

#endif
