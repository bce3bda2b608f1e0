// Sampling and logprobs as the reference back end defines them, but without sorting the vocabulary.
#include "ops/sampling.h"

#ifdef WHIMBREL_ISA
#include <algorithm>

namespace whimbrel::WHIMBREL_ISA {
namespace {

// Gumbel noise lies between -2.9 and 16.7, so a token this far behind the best can never win.
constexpr float kLargestGap = 20.0f;

constexpr int kFew = 1024;  // tokens, whose gaps and weights stay in L1

struct Tally {
  float weight;
  int count;
};

// The bits of the least and the greatest limit that a bisection has left.
struct Bracket {
  int32_t low, high;

  bool is_open() const { return low < high; }
  bool splits_at(int32_t bits) const { return low <= bits && bits < high; }

  // Most limits lie between 1/8 and 32, so that range is searched first.
  int32_t middle() const {
    const int32_t first = max(low, cast_bits<int32_t>(0.125f));
    const int32_t last = min(high, cast_bits<int32_t>(32.0f));
    return first < last ? first + (last - first) / 2 : low + (high - low) / 2;
  }

  // Keeps the part up to `bits` if that limit is enough, and otherwise the rest.
  bool narrow(int32_t bits, bool is_enough) {
    is_enough ? high = bits : low = bits + 1;
    return is_enough;
  }
};

// A row's logits, and then each token's *gap*: how far it is behind the best.
class Row {
 public:
  Row(std::byte* scratch, int vocab)
      : size_(round_up(vocab, kVocabPadding)), values_(reinterpret_cast<float*>(scratch)) {}

  // Fills the row with `logits(i)`, a vector at a time. NaN and padding become minus infinity.
  template <class Logits>
  void fill(int vocab, Logits logits) {
    Floats peak = splat(-kInfinity);
    int i = 0;
    for (; i < vocab; i += kLanes) {
      Floats value = max(logits(i), splat(-kInfinity));
      if (vocab - i < kLanes) value = lane_indices() < vocab - i ? value : splat(-kInfinity);
      store(values_ + i, value);
      peak = max(peak, value);
    }
    for (; i < size_; i += kLanes) store(values_ + i, splat(-kInfinity));
    peak_ = max_lanes(peak)[0];
  }

  float peak() const { return peak_; }
  int size() const { return size_; }
  Floats at(int i) const { return load(values_ + i); }
  float* data() const { return values_; }
  float* spare() const { return values_ + size_; }

  int first_peak() const {
    int i = 0;
    while (!any(at(i) == peak_)) i += kLanes;
    while (values_[i] != peak_) ++i;
    return i;
  }

  void to_gaps(float temperature) {
    for (int i = 0; i < size_; i += kLanes) store(values_ + i, (peak_ - at(i)) / temperature);
  }

  // The tokens whose gap is at most `limit`, with the sum of their `weight(i)`.
  template <class Weight>
  Tally tally_within(float limit, Weight weight) const {
    Floats sums[4] = {};
    Ints counts{};
    for (int i = 0; i < size_;) {
      WHIMBREL_UNROLL
      for (int v = 0; v < 4; ++v, i += kLanes) {
        sums[v] = at(i) <= limit ? sums[v] + weight(i) : sums[v];
        counts = at(i) <= limit ? counts + 1 : counts;
      }
    }
    return {sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]))[0], sum_lanes(counts)[0]};
  }

  // The smallest limit, up to `largest`, within which the weight reaches `target`. The whole row is
  // bisected until few tokens are undecided, and then only those are.
  template <class Weight>
  float limit_for(float target, float largest, Weight weight) const {
    Bracket bracket{0, cast_bits<int32_t>(largest)};
    Tally below{}, within{0, size_};
    const auto try_limit = [&](int32_t bits) {
      if (!bracket.splits_at(bits)) return;
      const Tally tally = tally_within(cast_bits<float>(bits), weight);
      (bracket.narrow(bits, tally.weight >= target) ? within : below) = tally;
    };
    while (bracket.is_open() && within.count - below.count > kFew) try_limit(bracket.middle());
    if (bracket.is_open()) {
      // A sum in another order rounds differently, so the whole row has the last word.
      const int32_t guess = search_among(bracket, target - below.weight, weight);
      try_limit(guess);
      try_limit(guess - 1);
    }
    while (bracket.is_open()) try_limit(bracket.middle());
    return cast_bits<float>(bracket.high);
  }

  float limit_for_count(int count, float largest) const {
    return limit_for(count, largest, [](int) { return splat(1.0f); });
  }

 private:
  // The bits of the smallest limit within which the tokens of `bracket`, at most `kFew`, weigh
  // `target`.
  template <class Weight>
  int32_t search_among(Bracket bracket, float target, Weight weight) const {
    float gaps[kFew + kVocabPadding] = {}, weights[kFew + kVocabPadding] = {};
    int count = 0;
    for (int i = 0; i < size_ && count < kFew; i += kLanes) {
      const Ints undecided = Words(at(i)) - bracket.low <= uint32_t(bracket.high - bracket.low);
      if (!any(undecided)) continue;
      const Floats own = weight(i);
      for (int lane = 0; lane < kLanes; ++lane) {
        gaps[count] = values_[i + lane], weights[count] = own[lane];
        count -= undecided[lane];
      }
    }
    weights[count] = 0;
    const Row few(reinterpret_cast<std::byte*>(gaps), count);
    const auto listed = [&](int i) { return load(weights + i); };
    while (bracket.is_open()) {
      const int32_t bits = bracket.middle();
      bracket.narrow(bits, few.tally_within(cast_bits<float>(bits), listed).weight >= target);
    }
    return bracket.high;
  }

  int size_;
  float* values_;
  float peak_ = 0;
};

template <class T>
WHIMBREL_INLINE T mix(T x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

WHIMBREL_INLINE Floats penalize(Floats logits, Ints counts, const FloatParams& floats) {
  if (!any(counts > 0)) return logits;
  const float penalty = floats.repetition_penalty;
  logits = counts > 0 ? (logits > 0 ? logits / penalty : logits * penalty) : logits;
  const Floats generated = to_floats(counts >> 1);
  logits -= generated * floats.frequency_penalty;
  return logits - min(generated, splat(1.0f)) * floats.presence_penalty;
}

// The largest gap that passes min-p, top-k and top-p.
float filter(const Row& row, const FloatParams& floats, int top_k) {
  float limit = floats.min_p > 0 ? __builtin_fabsf(__builtin_logf(floats.min_p)) : kInfinity;
  if (top_k > 0) limit = row.limit_for_count(top_k, limit);
  if (floats.top_p >= 1) return limit;
  float* masses = row.spare();
  for (int i = 0; i < row.size(); i += kLanes) store(masses + i, exp(-row.at(i)));
  const auto mass = [=](int i) { return load(masses + i); };
  return row.limit_for(floats.top_p * row.tally_within(limit, mass).weight, limit, mass);
}

// More than the Gumbel noise -ln(-ln u), with room for rounding. That noise is below -ln(1 - u),
// and a float's bits, read as a fixed-point number, never exceed its binary logarithm plus 127.
WHIMBREL_INLINE Floats noise_ceiling(Floats uniforms) {
  const Ints halvings = cast_bits<int32_t>(1.0f) - cast_bits<Ints>(1.0f - uniforms);
  return to_floats(halvings) * (0.693147181f * 0x1p-23f) + 0.01f;
}

// Samples among the tokens within `limit`, by the Gumbel-max trick.
int draw(const Row& row, float limit, const IntParams& ints, uint32_t position) {
  const uint32_t first = mix(ints.seed_low ^ mix(position + 0x9e3779b9u));
  const uint32_t second = mix(ints.seed_high + first);
  Floats best = splat(-kInfinity), leader = best;
  Ints best_tokens{};
  for (int i = 0; i < row.size(); i += kLanes) {
    const Ints kept = row.at(i) <= limit;
    const Ints tokens = lane_indices() + i;
    const Words bits = mix(mix(Words(tokens) ^ first) + second);
    const Floats uniforms = (to_floats(Ints(bits >> 9)) + 0.5f) * 0x1p-23f;
    if (!any(kept & (noise_ceiling(uniforms) - row.at(i) > leader))) continue;
    const Floats scores = kept ? -row.at(i) - log(-log(uniforms)) : splat(-kInfinity);
    best_tokens = scores > best ? tokens : best_tokens;
    best = max(scores, best);
    leader = max_lanes(best);
  }
  return -max_lanes(best == leader ? -best_tokens : splat(-row.size()))[0];
}

struct Candidate {
  float logit;
  int32_t token;
  bool operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

// Finds the best `top` tokens, and leaves them in order at the start of the result. The list is cut
// to `top` whenever it holds twice that many, after which most vectors can be skipped.
Candidate* find_best(const Row& row, int vocab, int top) {
  auto* found = reinterpret_cast<Candidate*>(row.spare());
  int count = 0;
  float bar = 0;
  bool has_bar = false;
  for (int i = 0; i < vocab; i += kLanes) {
    const Floats logits = row.at(i);
    if (has_bar && !any(logits > bar)) continue;
    for (int lane = 0; lane < min(kLanes, vocab - i); ++lane) {
      if (!has_bar || logits[lane] > bar) found[count++] = {logits[lane], i + lane};
    }
    if (count >= 2 * top) {
      std::nth_element(found, found + top - 1, found + count);
      count = top, bar = found[top - 1].logit, has_bar = true;
    }
  }
  std::sort(found, found + count);
  return found;
}

}  // namespace

template <>
void kernel(const SampleArgs& args, int task, std::byte* scratch) {
  const int req_index = args.req_indices[task], vocab = args.vocab;
  check_index("request", req_index, args.req_count);
  const FloatParams floats = args.floats[req_index];
  const IntParams ints = args.ints[req_index];
  const float *source = args.logits[task], *bias = args.bias[req_index];
  const int32_t* allowed = args.allowed[req_index];
  int32_t* counts = args.counts[req_index];

  Row row(scratch, vocab);
  Floats largest{};
  row.fill(vocab, [&](int i) {
    Floats logits = load_first(source + i, vocab - i);
    largest = larger(largest, abs(logits));
    if (ints.uses & IntParams::kBias) logits += load_first(bias + i, vocab - i);
    if (ints.uses & IntParams::kCounts) {
      logits = penalize(logits, load_first(counts + i, vocab - i), floats);
    }
    if (ints.uses & IntParams::kAllowed) {
      const Ints bits = splat(allowed[i / 32]) >> (lane_indices() + i % 32) & 1;
      logits = bits != 0 ? logits : splat(-kInfinity);
    }
    return logits;
  });

  const bool draws = floats.temperature > 0 && __builtin_isfinite(row.peak());
  if (draws) row.to_gaps(floats.temperature);
  const float limit = draws ? filter(row, floats, ints.top_k) : 0;
  if (!args.tokens) {
    for (int i = 0; draws && i < row.size(); i += kLanes) {
      store(row.data() + i, row.at(i) <= limit ? -row.at(i) : splat(-kInfinity));
    }
    __builtin_memcpy(args.processed[task], row.data(), vocab * sizeof(float));
    return;
  }
  const int token =
      draws ? draw(row, min(limit, kLargestGap), ints, args.positions[task]) : row.first_peak();
  args.last_tokens[req_index] = token;
  args.tokens[task] = __builtin_isfinite(reduce(largest, larger)[0]) ? token : kNotFinite;
  if (ints.uses & IntParams::kCounts) counts[token] += 2;
}

template <>
void kernel(const LogprobArgs& args, int task, std::byte* scratch) {
  const int token = args.tokens[task] == kNotFinite ? 0 : args.tokens[task], vocab = args.vocab;
  check_index("token id", token, vocab);
  const float* source = args.logits[task];
  Row row(scratch, vocab);
  Floats largest{};
  row.fill(vocab, [&](int i) {
    const Floats logits = load_first(source + i, vocab - i);
    largest = larger(largest, abs(logits));
    return logits;
  });

  // The sum is taken in parts, since one float loses small terms beside a large one.
  double total = 0;
  Ints likelier{};
  for (int first = 0; first < row.size(); first += 64 * kLanes) {
    Floats part{};
    for (int i = first; i < min(first + 64 * kLanes, row.size()); i += kLanes) {
      part += exp(row.at(i) - row.peak());
      likelier -= row.at(i) > source[token];
    }
    total += sum_lanes(part)[0];
  }
  const float magnitude = reduce(largest, larger)[0];
  const float log_total = __builtin_isnan(magnitude) ? magnitude : __builtin_log(total);
  const auto report = [&](int column, Candidate candidate) {
    args.ids[task][column] = candidate.token;
    args.logprobs[task][column] = candidate.logit - row.peak() - log_total;
  };
  report(0, {source[token], token});
  args.ranks[task] = 1 + sum_lanes(likelier)[0];
  if (args.top == 0) return;
  const Candidate* best = find_best(row, vocab, args.top);
  for (int i = 0; i < args.top; ++i) report(1 + i, best[i]);
}

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {
namespace {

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

// The arguments that do not depend on what the kernel writes.
SampleArgs inputs(const Floats2& logits, const Indices& req_indices, const Floats2& floats,
                  const Array<const int32_t, 2>& ints, const Floats2& bias,
                  const Array<int32_t, 2>& counts, const Array<const int32_t, 2>& allowed) {
  const int rows = extent(logits, 0), vocab = extent(logits, 1), count = extent(floats, 0);
  require(vocab > 0, "the vocabulary is empty");
  SampleArgs args{};
  args.logits = rows_of(logits, "logits", {rows, vocab});
  args.req_indices = contiguous(req_indices, "req_indices", {rows});
  args.vocab = vocab;
  args.req_count = count;
  args.floats = reinterpret_cast<const FloatParams*>(
      contiguous(floats, "floats", {count, sizeof(FloatParams) / 4}));
  args.ints =
      reinterpret_cast<const IntParams*>(contiguous(ints, "ints", {count, sizeof(IntParams) / 4}));
  args.bias = rows_of(bias, "bias", {count, vocab});
  args.counts = rows_of(counts, "counts", {count, vocab});
  args.allowed = rows_of(allowed, "allowed", {count, divide_up(vocab, 32)});
  return args;
}

Result<int32_t> sample(Cpu& cpu, const Floats2& logits, const Indices& req_indices,
                       const Indices& positions, const Floats2& floats,
                       const Array<const int32_t, 2>& ints, const Floats2& bias,
                       const Array<int32_t, 2>& counts, const Array<const int32_t, 2>& allowed,
                       const Array<int32_t, 1>& last_tokens) {
  const int rows = extent(logits, 0);
  SampleArgs args = inputs(logits, req_indices, floats, ints, bias, counts, allowed);
  const auto tokens = cpu.result<int32_t>({logits.shape(0)});
  args.positions = contiguous(positions, "positions", {rows});
  args.tokens = tokens.data();
  args.last_tokens = contiguous(last_tokens, "last_tokens", {args.req_count});
  cpu.dispatch(args, rows, sampling_scratch(args.vocab));
  return tokens;
}

Result<float> process_logits(Cpu& cpu, const Floats2& logits, const Indices& req_indices,
                             const Floats2& floats, const Array<const int32_t, 2>& ints,
                             const Floats2& bias, const Array<int32_t, 2>& counts,
                             const Array<const int32_t, 2>& allowed) {
  SampleArgs args = inputs(logits, req_indices, floats, ints, bias, counts, allowed);
  const auto processed = cpu.result<float>({logits.shape(0), logits.shape(1)});
  args.processed = rows_of(processed);
  cpu.dispatch(args, extent(logits, 0), sampling_scratch(args.vocab));
  return processed;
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
  cpu.dispatch(args, rows, sampling_scratch(vocab));
  return std::tuple(ids, values, ranks);
}

}  // namespace

void bind_sampling(nb::class_<Cpu>& cpu) {
  cpu.def("fill_pending", fill_pending, "tokens"_as_is, "req_indices"_as_is, "last_tokens"_as_is)
      .def("sample", sample, "logits"_as_is, "req_indices"_as_is, "positions"_as_is, "floats"_as_is,
           "ints"_as_is, "bias"_as_is, "counts"_as_is, "allowed"_as_is, "last_tokens"_as_is)
      .def("process_logits", process_logits, "logits"_as_is, "req_indices"_as_is, "floats"_as_is,
           "ints"_as_is, "bias"_as_is, "counts"_as_is, "allowed"_as_is)
      .def("logprobs", logprobs, "logits"_as_is, "tokens"_as_is, "top"_a);
}

}  // namespace whimbrel

#endif
