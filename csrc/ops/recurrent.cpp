// The causal convolution, and the family's bindings. The recurrence is in `recurrent/scan.cpp`.
#include "ops/recurrent.h"

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr float kZeros[kConvChannels] = {};
constexpr int kNextItem = kConvChannels * sizeof(float);  // bytes along a row

// Some channels of a request's input at `row`. Rows before its first come from its state.
WHIMBREL_INLINE const float* input(const ConvArgs& args, const Sequence& sequence, int row,
                                   Span channels) {
  const ptrdiff_t back = sequence.rows.begin - row;
  if (back <= 0) return args.x[row] + channels.begin;
  if (!sequence.resumes) return kZeros;
  return sequence.state + (args.taps - 1 - back) * args.channels + channels.begin;
}

// Convolves `Count` rows, which share the loads of the weights and most of their inputs.
template <int Count>
void convolve_tile(const ConvArgs& args, const Sequence& sequence, int first, Span channels) {
  const int taps = args.taps;
  const float* inputs[kMaxTaps + Count];
  for (int j = 0; j < taps + Count - 1; ++j) {
    inputs[j] = input(args, sequence, first + 1 - taps + j, channels);
  }
  const Rows<const float> weight{args.weight.data + channels.begin, args.weight.stride};
  const Rows<float> out{args.out[first] + channels.begin, args.out.stride};
  const float* bias = args.bias ? args.bias + channels.begin : kZeros;
  for (int i = 0; i < channels.size(); i += kLanes) {
    const int left = channels.size() - i;
    Floats y[Count];
    WHIMBREL_UNROLL
    for (int r = 0; r < Count; ++r) y[r] = load_first(bias + i, left);
    // Rows are too short for the processor to fetch ahead, so this fetches the next item's.
    for (int j = 0; j < taps + Count - 1; ++j) prefetch_stream(inputs[j] + i, kNextItem);
    for (int r = 0; r < Count; ++r) prefetch_stream(out[r] + i, kNextItem);
    for (int j = 0; j < taps; ++j) {
      prefetch_stream(weight[j] + i, kNextItem);
      const Floats factor = load_first(weight[j] + i, left);
      WHIMBREL_UNROLL
      for (int r = 0; r < Count; ++r) y[r] = fma(factor, load_first(inputs[j + r] + i, left), y[r]);
    }
    WHIMBREL_UNROLL
    for (int r = 0; r < Count; ++r) {
      store_first(out[r] + i, left, args.silu ? y[r] / (1.0f + exp(-y[r])) : y[r]);
    }
  }
}

void convolve_rows(const ConvArgs& args, const Sequence& sequence, Span rows, Span channels) {
  if (rows.size() <= 0) return;
  for_row_tiles<4>(rows.size(), [&](int first, auto count) {
    convolve_tile<count()>(args, sequence, rows.begin + first, channels);
  });
}

// Convolves a request's rows that lie in `tile`. The tile with its first row also takes every row
// that reads the old state, and then writes the new one.
void convolve(const ConvArgs& args, const Sequence& sequence, Span tile, Span channels) {
  const Span rows = sequence.rows;
  const int history = args.taps - 1, past_state = rows.begin + history;
  if (rows.begin < tile.begin) {
    return convolve_rows(args, sequence, {max(past_state, tile.begin), min(rows.end, tile.end)},
                         channels);
  }
  convolve_rows(args, sequence, {rows.begin, min(rows.end, max(past_state, tile.end))}, channels);
  for (int j = 0; j < history && sequence.kept > rows.begin; ++j) {
    std::memcpy(sequence.state + ptrdiff_t{j} * args.channels + channels.begin,
                input(args, sequence, sequence.kept - history + j, channels),
                channels.size() * sizeof(float));
  }
}

// A state's rows are far apart and short, so the processor does not fetch them ahead by itself.
void fetch_state(const ConvArgs& args, const Sequence& sequence, Span channels) {
  for (ptrdiff_t j = 0; j < args.taps - 1 && sequence.resumes; ++j) {
    for (int i = channels.begin; i < channels.end; i += kLine / sizeof(float)) {
      prefetch_stream(sequence.state, (j * args.channels + i) * sizeof(float));
    }
  }
}

}  // namespace

template <>
void kernel(const ConvArgs& args, int task, std::byte*) {
  const Sequences& sequences = args.sequences;
  const Span items = args.items[task];
  const int blocks = divide_up(args.channels, kConvChannels);
  for (int item = items.begin, first = 0; item < items.end; ++item) {
    const int row = item / blocks * kConvRows, channel = item % blocks * kConvChannels;
    const Span tile{row, row + kConvRows};
    const Span channels{channel, min(channel + kConvChannels, args.channels)};
    while (first < sequences.count && sequences.query_starts[first + 1] <= row) ++first;
    for (int r = first; r < sequences.count && sequences.query_starts[r] < tile.end; ++r) {
      if (r + 1 < sequences.count && sequences.query_starts[r + 1] < tile.end) {
        fetch_state(args, sequences[r + 1], channels);
      }
      convolve(args, sequences[r], tile, channels);
    }
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {
namespace {

constexpr int kFewQueries = 8;    // as in decode, or in verifying draft tokens
constexpr int kWidestStrip = 32;  // of any ISA

using States = Array<float, 3>;

// Reads a Python `Batch` of so many `tokens`, each of whose requests has a state of `size` floats.
Sequences read_sequences(nb::handle batch, int tokens, const States& state, int64_t size,
                         const std::optional<Indices>& keep) {
  require(batch.attr("masks").is_none(), "a recurrent layer cannot run a tree of draft tokens");
  require(size <= INT_MAX / 4, "the state is too large");
  const auto key_lengths = field<Indices>(batch, "key_lengths");
  const auto pages = field<Indices>(batch, "pages");
  const int requests = extent(key_lengths, 0);
  return {
      .query_starts = vector_field<int32_t>(batch, "query_starts", requests + 1),
      .key_lengths = contiguous(key_lengths, "key_lengths", {requests}),
      .page_starts = vector_field<int32_t>(batch, "page_starts", requests + 1),
      .pages = contiguous(pages, "pages", {extent(pages, 0)}),
      .keep = keep ? contiguous(*keep, "keep", {requests}) : nullptr,
      .states = rows_of(state, "state", {extent(state, 0), 1, static_cast<int>(size)}),
      .count = requests,
      .tokens = tokens,
      .page_table_size = extent(pages, 0),
      .state_pages = extent(state, 0),
  };
}

Result<float> causal_conv(Cpu& cpu, const Floats2& x, nb::handle conv, const States& state,
                          nb::handle batch, const std::optional<Indices>& keep) {
  const auto weight = field<Floats2>(conv, "weight");
  const int tokens = extent(x, 0), channels = extent(x, 1), taps = extent(weight, 0);
  require(taps >= 1 && taps <= kMaxTaps, "a convolution must have from 1 to 16 taps");
  const auto out = cpu.result<float>({x.shape(0), x.shape(1)});
  const int items = divide_up(tokens, kConvRows) * divide_up(channels, kConvChannels);
  const ConvArgs args{
      .x = rows_of(x, "x", {tokens, channels}),
      .weight = rows_of(weight, "weight", {taps, channels}),
      .bias = optional_vector_field<float>(conv, "bias", channels),
      .out = rows_of(out),
      .sequences = read_sequences(batch, tokens, state, int64_t{taps - 1} * channels, keep),
      .channels = channels,
      .taps = taps,
      .silu = field<bool>(conv, "silu"),
      .items = cpu.split(items, std::min(tokens, kConvRows) * kConvChannels * taps),
  };
  cpu.dispatch(args, args.items.parts);
  return out;
}

// Runs DeltaNet if given `beta`, and Mamba-2 if given `skip`.
Result<float> scan(Cpu& cpu, const Floats3& q, const Floats3& k, const Floats3& v,
                   const Floats2& dt, const std::optional<Floats2>& beta,
                   const std::optional<Array<const float, 1>>& skip, nb::handle decay,
                   const States& state, nb::handle batch, const std::optional<Indices>& keep) {
  const int tokens = extent(v, 0), heads = extent(v, 1), value_dim = extent(v, 2);
  const int key_heads = extent(k, 1), key_dim = extent(k, 2);
  require(beta.has_value() != skip.has_value(), "a scan takes either beta or skip");
  require(heads > 0 && key_heads > 0 && heads % key_heads == 0,
          "the heads are no multiple of the key heads");
  const int64_t head_size = int64_t{key_dim} * value_dim;
  const auto [least_step, most_step] = nb::cast<std::tuple<float, float>>(decay.attr("limits"));
  const auto out = cpu.result<float>({v.shape(0), v.shape(1), v.shape(2)});
  const ScanArgs args{
      .q = grid_of(q, "q", {tokens, key_heads, key_dim}),
      .k = grid_of(k, "k", {tokens, key_heads, key_dim}),
      .v = grid_of(v, "v", {tokens, heads, value_dim}),
      .dt = rows_of(dt, "dt", {tokens, heads}),
      .beta = beta ? rows_of(*beta, "beta", {tokens, heads}) : Rows<const float>{},
      .rate = vector_field<float>(decay, "rate", heads),
      .bias = vector_field<float>(decay, "bias", heads),
      .skip = skip ? contiguous(*skip, "skip", {heads}) : nullptr,
      .out = grid_of(out),
      .sequences = read_sequences(batch, tokens, state, heads * head_size, keep),
      .least_step = least_step,
      .most_step = most_step,
      .heads = heads,
      .group = heads / key_heads,
      .key_dim = key_dim,
      .value_dim = value_dim,
      .parts =
          std::min(divide_up(4 * cpu.pool.threads(), heads), divide_up(value_dim, kWidestStrip)),
      .interleaved = field<int>(batch, "max_queries") > kFewQueries,
  };
  cpu.dispatch(args, args.sequences.count * heads * args.parts, head_size * sizeof(float));
  return out;
}

}  // namespace

void bind_recurrent(nb::class_<Cpu>& cpu) {
  cpu.def("causal_conv", causal_conv, "x"_as_is, "conv"_a, "state"_as_is, "batch"_a,
          "keep"_as_is.none())
      .def("scan", scan, "q"_as_is, "k"_as_is, "v"_as_is, "dt"_as_is, "beta"_as_is.none(),
           "skip"_as_is.none(), "decay"_a, "state"_as_is, "batch"_a, "keep"_as_is.none());
}

}  // namespace whimbrel

#endif
