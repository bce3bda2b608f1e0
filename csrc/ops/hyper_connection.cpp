#include "ops/hyper_connection.h"

#ifdef WHIMBREL_ISA

namespace whimbrel::WHIMBREL_ISA {
namespace {

// `out = sum of factors[i * step] * sources[i]`.
void blend(const float* const* sources, const float* factors, int step, int count, int width,
           float* out) {
  for (int i = 0; i < width; i += kLanes) {
    Floats sum{};
    for (int s = 0; s < count; ++s) {
      sum = fma(load_first(sources[s] + i, width - i), splat(factors[s * step]), sum);
    }
    store_first(out + i, width - i, sum);
  }
}

// Divides each of `n` lines of a square by its sum.
void normalize(float* square, int n, int line_step, int step, float eps) {
  for (int index = 0; index < n; ++index) {
    float *line = square + index * line_step, sum = 0;
    for (int i = 0; i < n; ++i) sum += line[i * step];
    for (int i = 0; i < n; ++i) line[i * step] /= sum + eps;
  }
}

// A softmax of each row, which Sinkhorn's iteration then makes sum to 1 in the columns too.
void balance(const ReadStreamsArgs& args, const float* logits, float* square) {
  const int n = args.count;
  for (int row = 0; row < n * n; row += n) {
    float peak = -kInfinity;
    for (int i = row; i < row + n; ++i) peak = max(peak, logits[i]);
    for (int i = row; i < row + n; ++i) square[i] = exp(splat(logits[i] - peak))[0];
  }
  normalize(square, n, n, 1, 0);
  for (int i = 0; i < n * n; ++i) square[i] += args.eps;
  for (int iteration = 0; iteration < args.iterations; ++iteration) {
    if (iteration) normalize(square, n, n, 1, args.eps);
    normalize(square, n, 1, n, args.eps);
  }
}

}  // namespace

template <>
void kernel(const ReadStreamsArgs& args, int task, std::byte*) {
  const int n = args.count, hidden = args.hidden;
  for (int token = args.tokens[task].begin; token < args.tokens[task].end; ++token) {
    const float* streams[kMaxStreams];
    Floats squares{};
    for (int s = 0; s < n; ++s) {
      streams[s] = args.streams[token][s];
      for (int i = 0; i < hidden; i += kLanes) {
        const Floats value = load_first(streams[s] + i, hidden - i);
        squares = fma(value, value, squares);
      }
    }
    const float root = __builtin_sqrtf(sum_lanes(squares)[0] / (n * hidden) + args.norm_eps);
    float logits[kMaxStreams * (kMaxStreams + 2)], shares[kMaxStreams];
    for (int i = 0; i < args.logit_count; ++i) {
      logits[i] = args.logits[token][i] / root * args.scales[i] + args.bias[i];
    }
    for (int s = 0; s < n; ++s) shares[s] = sigmoid(splat(logits[s]))[0] + args.eps;
    blend(streams, shares, 1, n, hidden, args.out[token]);
    if (args.logit_count == n) continue;
    for (int s = 0; s < n; ++s) args.routes[token][s] = 2 * sigmoid(splat(logits[n + s]))[0];
    balance(args, logits + 2 * n, args.routes[token] + n);
  }
}

template <>
void kernel(const WriteStreamsArgs& args, int task, std::byte*) {
  const int n = args.count;
  for (int token = args.tokens[task].begin; token < args.tokens[task].end; ++token) {
    const float* sources[kMaxStreams + 1] = {args.x[token]};
    for (int s = 0; s < n && args.routes.data; ++s) sources[s + 1] = args.streams[token][s];
    for (int s = 0; s < n; ++s) {
      if (args.routes.data) {
        blend(sources, args.routes[token] + s, n, n + 1, args.hidden, args.out[token][s]);
      } else {
        std::memcpy(args.out[token][s], sources[0], args.hidden * sizeof(float));
      }
    }
  }
}

}  // namespace whimbrel::WHIMBREL_ISA

#else

namespace whimbrel {
namespace {

int checked(int count) {
  require(count > 0 && count <= kMaxStreams, "there must be from 1 to 8 streams");
  return count;
}

auto read_streams(Cpu& cpu, const Floats3& streams, const Floats2& logits, nb::handle mixing) {
  const int tokens = extent(streams, 0), n = checked(extent(streams, 1)),
            hidden = extent(streams, 2);
  const int logit_count = extent(logits, 1);
  require(logit_count == n || logit_count == n * (n + 2), "the logits do not suit the streams");
  const auto out = cpu.result<float>({streams.shape(0), streams.shape(2)});
  const auto routes = cpu.result<float>({streams.shape(0), size_t(logit_count - n)});
  const ReadStreamsArgs args{grid_of(streams, "streams", {tokens, n, hidden}),
                             rows_of(logits, "logits", {tokens, logit_count}),
                             vector_field<float>(mixing, "scales", logit_count),
                             vector_field<float>(mixing, "bias", logit_count),
                             field<float>(mixing, "norm_eps"),
                             field<float>(mixing, "eps"),
                             field<int>(mixing, "iterations"),
                             rows_of(out),
                             rows_of(routes),
                             n,
                             hidden,
                             logit_count,
                             cpu.split(tokens, int64_t{n} * hidden)};
  cpu.dispatch(args, args.tokens.parts);
  return std::tuple(out, routes);
}

Result<float> write(Cpu& cpu, const Floats2& x, int n, Grid<const float> streams,
                    Rows<const float> routes) {
  const int tokens = extent(x, 0), hidden = extent(x, 1);
  const auto out = cpu.result<float>({x.shape(0), size_t(n), x.shape(1)});
  const WriteStreamsArgs args{
      rows_of(x, "x", {tokens, hidden}),     streams, routes, grid_of(out), n, hidden,
      cpu.split(tokens, int64_t{n} * hidden)};
  cpu.dispatch(args, args.tokens.parts);
  return out;
}

Result<float> spread_streams(Cpu& cpu, const Floats2& x, int count) {
  return write(cpu, x, checked(count), {}, {});
}

Result<float> write_streams(Cpu& cpu, const Floats2& x, const Floats3& streams,
                            const Floats2& routes) {
  const int tokens = extent(x, 0), n = checked(extent(streams, 1));
  return write(cpu, x, n, grid_of(streams, "streams", {tokens, n, extent(x, 1)}),
               rows_of(routes, "routes", {tokens, n * (n + 1)}));
}

}  // namespace

void bind_hyper_connection(nb::class_<Cpu>& cpu) {
  cpu.def("spread_streams", spread_streams, "x"_as_is, "count"_a)
      .def("read_streams", read_streams, "streams"_as_is, "logits"_as_is, "mixing"_a)
      .def("write_streams", write_streams, "x"_as_is, "streams"_as_is, "routes"_as_is);
}

}  // namespace whimbrel

#endif
