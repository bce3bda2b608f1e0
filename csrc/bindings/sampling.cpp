// Choosing and scoring tokens.
#include <nanobind/stl/tuple.h>

#include "bindings/cpu.h"

namespace whimbrel {
namespace {

using namespace nb::literals;
using Floats2 = Array<const float, 2>;
using Indices = Array<const int32_t, 1>;

constexpr int32_t kPending = -1;

struct PendingArgs {
  int32_t* tokens;
  const int32_t *req_indices, *last_tokens;
  int count, req_count;
};

void replace_pending(const PendingArgs& args, int, std::byte*) {
  for (int i = 0; i < args.count; ++i) {
    if (args.tokens[i] != kPending) continue;
    check_index("request", args.req_indices[i], args.req_count);
    args.tokens[i] = args.last_tokens[args.req_indices[i]];
  }
}

void fill_pending(Cpu& cpu, const Array<int32_t, 1>& tokens, const Indices& req_indices,
                  const Indices& last_tokens) {
  const int count = extent(req_indices, 0), req_count = extent(last_tokens, 0);
  const PendingArgs args{contiguous(tokens, "tokens", {count}),
                         contiguous(req_indices, "req_indices", {count}),
                         contiguous(last_tokens, "last_tokens", {req_count}), count, req_count};
  cpu.submit(replace_pending, args, 1);
}

Result<int32_t> sample(Cpu& cpu, const Floats2& logits, const Indices& req_indices,
                       const Indices& positions, const Floats2& floats,
                       const Array<const int32_t, 2>& ints, const Floats2& bias,
                       const Array<int32_t, 2>& counts, const Array<const int32_t, 2>& allowed,
                       const Array<int32_t, 1>& last_tokens) {
  const int rows = extent(logits, 0), vocab = extent(logits, 1), count = extent(last_tokens, 0);
  require(vocab > 0, "the vocabulary is empty");
  const auto tokens = cpu.result<int32_t>({logits.shape(0)});
  const SampleArgs args{
      rows_of(logits, "logits", {rows, vocab}),
      contiguous(req_indices, "req_indices", {rows}),
      contiguous(positions, "positions", {rows}),
      tokens.data(),
      vocab,
      count,
      reinterpret_cast<const FloatParams*>(
          contiguous(floats, "floats", {count, sizeof(FloatParams) / 4})),
      reinterpret_cast<const IntParams*>(contiguous(ints, "ints", {count, sizeof(IntParams) / 4})),
      rows_of(bias, "bias", {count, vocab}),
      rows_of(counts, "counts", {count, vocab}),
      rows_of(allowed, "allowed", {count, divide_up(vocab, 32)}),
      contiguous(last_tokens, "last_tokens", {count})};
  cpu.submit(cpu.kernels.sample, args, rows, sampling_scratch(vocab));
  return tokens;
}

auto logprobs(Cpu& cpu, const Floats2& logits, const Indices& tokens, int top) {
  const int rows = extent(logits, 0), vocab = extent(logits, 1);
  check_index("the number of logprobs", top, vocab + 1);
  const auto ids = cpu.result<int32_t>({logits.shape(0), size_t(1 + top)});
  const auto values = cpu.result<float>({logits.shape(0), size_t(1 + top)});
  const auto ranks = cpu.result<int32_t>({logits.shape(0)});
  const LogprobArgs args{rows_of(logits, "logits", {rows, vocab}),
                         contiguous(tokens, "tokens", {rows}),
                         vocab,
                         top,
                         rows_of(ids),
                         rows_of(values),
                         ranks.data()};
  cpu.submit(cpu.kernels.logprobs, args, rows, sampling_scratch(vocab));
  return std::tuple(ids, values, ranks);
}

}  // namespace

void bind_sampling(nb::class_<Cpu>& cpu) {
  cpu.def("fill_pending", fill_pending, "tokens"_as_is, "req_indices"_as_is, "last_tokens"_as_is)
      .def("sample", sample, "logits"_as_is, "req_indices"_as_is, "positions"_as_is, "floats"_as_is,
           "ints"_as_is, "bias"_as_is, "counts"_as_is, "allowed"_as_is, "last_tokens"_as_is)
      .def("logprobs", logprobs, "logits"_as_is, "tokens"_as_is, "top"_a);
}

}  // namespace whimbrel
