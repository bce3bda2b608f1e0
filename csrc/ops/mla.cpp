// Latent attention, one token at a time. A state is `[group][values, peak, mass][head]`.
#include "ops/mla.h"

#ifdef WHIMBREL_ISA
#include "ops/mla/shared_keys.h"

namespace whimbrel::WHIMBREL_ISA {
namespace {

constexpr int kValueTile = kRegisters == 32 ? 8 : 4;

// A token's keys from both sets, numbered in order.
class KeyList {
 public:
  KeyList(const LatentArgs& args, int token) : args_(args), token_(token) {
    for (int set = 0; set < args.sets; ++set) {
      const Latents& keys = args.keys[set];
      const int seen = keys.ranges.range(token).size();
      counts_[set] = keys.chosen.data ? min(seen, keys.chosen_count) : seen;
    }
  }

  Split segments() const {
    const int blocks = divide_up(size(), kKeysAtOnce);
    return {blocks, min(divide_up(size(), kLeastSegment), kMaxSegments)};
  }
  int size() const { return counts_[0] + counts_[1]; }

  const uint8_t* operator[](int index) const {
    const bool second = index >= counts_[0];
    const Latents& keys = args_.keys[second];
    const Span range = keys.ranges.range(token_);
    if (second) index -= counts_[0];
    if (keys.chosen.data) index = keys.chosen[token_][index];
    check_index("chosen key", index, range.size());
    const auto [page, row] = keys.ranges.find(token_, range.begin + index);
    return keys.cache[page][row];
  }

 private:
  const LatentArgs& args_;
  int token_, counts_[2] = {};
};

void widen_latent(const uint8_t* row, const LatentFormat& format, float* out) {
  if (format.element != Element::kFloat8) {
    return with_element(format.element,
                        [&]<class T>(T) { widen_all<T>(row, format.width(), 1, out); });
  }
  for (int first = 0; first < format.plain; first += kLatentGroup) {
    const auto scale = load<float>(row + format.plain + first / kLatentGroup * sizeof(float));
    widen_all<Float8>(row + first, min(kLatentGroup, format.plain - first), scale, out + first);
  }
  widen_all<BFloat>(row + format.rotary_at(), format.rotary, 1, out + format.plain);
}

template <int Vectors>
class LatentAttender {
 public:
  LatentAttender(const LatentArgs& args, int token, std::byte* scratch)
      : args_(args),
        token_(token),
        list_(args, token),
        groups_(divide_up(args.heads, kHeads)),
        width_(args.padded_width()),
        values_(round_up(args.values, kSlab)),
        queries_(reinterpret_cast<float*>(scratch)),
        keys_(queries_ + args.padded_heads() * width_),
        row_(keys_ + kKeysAtOnce * width_),
        scores_(row_ + 2 * width_),
        states_(scores_ + kKeysAtOnce * args.padded_heads()) {}

  void run_all() {
    gather_queries();
    float* later = states_ + args_.state_floats();
    for (int segment = 0; segment < list_.segments().parts; ++segment) {
      reduce(segment, segment ? later : states_);
      if (segment) absorb(states_, later);
    }
    write(states_);
  }

  void run_segment(int segment) {
    if (segment >= list_.segments().parts) return;
    gather_queries();
    reduce(segment, partial(segment));
  }

  void merge() {
    for (int segment = 1; segment < list_.segments().parts; ++segment)
      absorb(partial(0), partial(segment));
    write(partial(0));
  }

 private:
  static constexpr int kHeads = Vectors * kLanes;

  float* partial(int segment) const {
    return args_.partials + (token_ * kMaxSegments + segment) * args_.state_floats();
  }
  ptrdiff_t state_at(int head) const {
    return head / kHeads * (values_ + 2) * kHeads + head % kHeads;
  }

  void gather_queries() {
    const int plain = args_.format.plain, rotary = args_.format.rotary;
    const float scale = args_.scale;
    std::memset(queries_, 0, groups_ * kHeads * width_ * sizeof(float));
    std::memset(row_, 0, width_ * sizeof(float));
    for (int head = 0; head < args_.heads; ++head) {
      float* out = queries_ + head / kHeads * width_ * kHeads + head % kHeads;
      const float *first = args_.plain[token_][head], *second = args_.rotary[token_][head];
      for (int i = 0; i < plain; ++i) out[i * kHeads] = first[i] * scale;
      for (int i = 0; i < rotary; ++i) out[(plain + i) * kHeads] = second[i] * scale;
    }
  }

  void reduce(int segment, float* state) {
    std::memset(state, 0, args_.state_floats() * sizeof(float));
    for (int head = 0; head < groups_ * kHeads; ++head)
      state[state_at(head) + values_ * kHeads] = -kInfinity;
    const Span blocks = list_.segments()[segment];
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int first = block * kKeysAtOnce, count = min(kKeysAtOnce, list_.size() - first);
      widen_keys(first, count);
      for (int key = 0; key < count; key += kKeyTile) {
        for (int group = 0; group < groups_; ++group) score(key, group);
      }
      for (int group = 0; group < groups_; ++group) {
        accumulate(scores_ + group * kKeysAtOnce * kHeads, count, state + state_at(group * kHeads));
      }
    }
  }

  void widen_keys(int first, int count) {
    const int bytes = args_.format.row_bytes();
    for (int key = 0; key < count; ++key) {
      if (const int ahead = first + key + 4; ahead < list_.size()) {
        const uint8_t* row = list_[ahead];
        for (int line = 0; line < bytes; line += kLine) prefetch(row, line);
      }
      widen_latent(list_[first + key], args_.format, row_);
      put_key(row_, width_, key, keys_);
    }
  }

  // The last tile may run over stale keys, whose scores nothing reads.
  [[gnu::noinline]] void score(int key, int group) {
    HeadTile<Vectors, kKeyTile> tile;
    tile.score(keys_, key, queries_ + group * width_ * kHeads, width_);
    float* out = scores_ + (group * kKeysAtOnce + key) * kHeads;
    tile.each([&](Floats sum, int r, int v) { store(out + r * kHeads + v * kLanes, sum); });
  }

  // Adds a block of keys to a group's online softmax.
  [[gnu::noinline]] void accumulate(float* scores, int count, float* state) {
    Floats keep[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      float *own = scores + v * kLanes, *peak_at = state + values_ * kHeads + v * kLanes;
      Floats peak = load(peak_at), mass{};
      for (int key = 0; key < count; ++key) peak = max(peak, load(own + key * kHeads));
      for (int key = 0; key < count; ++key) {
        const Floats weight = exp(load(own + key * kHeads) - peak);
        store(own + key * kHeads, weight);
        mass += weight;
      }
      keep[v] = exp(load(peak_at) - peak);
      store(peak_at, peak);
      store(peak_at + kHeads, fma(load(peak_at + kHeads), keep[v], mass));
    }
    for (int value = 0; value < values_; value += kValueTile) {
      HeadTile<Vectors, kValueTile> tile;
      tile.template add<1, kSlab>(keys_ + value / kSlab * kSlabFloats + value % kSlab, scores,
                                  count);
      float* out = state + value * kHeads;
      tile.each([&](Floats sum, int r, int v) {
        float* at = out + r * kHeads + v * kLanes;
        store(at, fma(load(at), keep[v], sum));
      });
    }
  }

  void absorb(float* state, const float* later) {
    for (int head = 0; head < groups_ * kHeads; head += kLanes) {
      float* own = state + state_at(head);
      const float* other = later + state_at(head);
      const int peaks = values_ * kHeads;
      const Floats peak = max(load(own + peaks), load(other + peaks));
      const Floats keep = exp(load(own + peaks) - peak), add = exp(load(other + peaks) - peak);
      for (int i = 0; i <= peaks + kHeads; i += kHeads) {
        store(own + i, i == peaks ? peak : fma(load(other + i), add, load(own + i) * keep));
      }
    }
  }

  void write(const float* state) {
    const int values = args_.values;
    if (!list_.size())
      return void(std::memset(args_.out[token_], 0, args_.heads * values * sizeof(float)));
    for (int head = 0; head < args_.heads; ++head) {
      const float *own = state + state_at(head), *peak = own + values_ * kHeads;
      const float sunk = args_.sinks ? exp(splat(args_.sinks[head] - *peak))[0] : 0;
      const float scale = 1 / (peak[kHeads] + sunk);
      float* out = args_.out[token_] + head * values;
      for (int i = 0; i < values; ++i) out[i] = own[i * kHeads] * scale;
    }
  }

  const LatentArgs& args_;
  const int token_;
  const KeyList list_;
  const int groups_, width_, values_;
  float *const queries_, *const keys_, *const row_, *const scores_, *const states_;
};

}  // namespace

template <>
void kernel(const LatentArgs& args, int task, std::byte* scratch) {
  with_group_for(args.heads, [&](auto vectors) {
    if (!args.partials) return LatentAttender<vectors>(args, task, scratch).run_all();
    LatentAttender<vectors>(args, task / kMaxSegments, scratch).run_segment(task % kMaxSegments);
  });
}

template <>
void kernel(const MergeLatentArgs& args, int task, std::byte* scratch) {
  with_group_for(args.heads,
                 [&](auto vectors) { LatentAttender<vectors>(args, task, scratch).merge(); });
}

}  // namespace whimbrel::WHIMBREL_ISA

#else
#include <bit>

#include "ops/mla/entries.h"

namespace whimbrel {
namespace {

LatentFormat read_latent_format(nb::handle given) {
  const auto element = nb::cast<Element>(nb::type<Element>()[given.attr("dtype")]);
  const LatentFormat format{element, field<int>(given, "plain"), field<int>(given, "rotary")};
  require(format.plain > 0 && format.plain <= kWidestEntry && format.rotary >= 0 &&
              format.rotary <= kWidestEntry,
          "unsupported latent size");
  return format;
}

void find_key_ranges(const KeyRangeArgs& args, int, std::byte*) {
  for (int token = 0, request = 0; token < args.tokens; ++token) {
    while (request + 1 < args.requests && token >= args.query_starts[request + 1]) ++request;
    check_index("position", args.positions[token], INT32_MAX);
    args.ends[token] = (args.positions[token] + 1) / args.ratio;
    args.starts[token] = args.window ? std::max(args.ends[token] - args.window, 0) : 0;
    args.tables[token] = args.page_starts[request];
  }
}

auto key_ranges(Cpu& cpu, nb::handle batch, int ratio, int window) {
  const int tokens = extent(field<Indices>(batch, "positions"), 0);
  const int requests = extent(field<Indices>(batch, "key_lengths"), 0);
  require(ratio > 0 && window >= 0, "the ratio or the window is out of range");
  const auto column = [&] { return cpu.result<int32_t>({size_t(tokens)}); };
  const auto starts = column(), ends = column(), tables = column();
  const KeyRangeArgs args{vector_field<int32_t>(batch, "positions", tokens),
                          vector_field<int32_t>(batch, "query_starts", requests + 1),
                          vector_field<int32_t>(batch, "page_starts", requests + 1),
                          starts.data(),
                          ends.data(),
                          tables.data(),
                          tokens,
                          requests,
                          ratio,
                          window};
  cpu.submit(find_key_ranges, args, 1);
  return std::tuple(starts, ends, tables);
}

void rotate(Cpu& cpu, const Array<float, 3>& x, const Indices& positions, nb::handle rope,
            bool inverse) {
  const int tokens = extent(x, 0), heads = extent(x, 1), width = extent(x, 2);
  const RotateArgs args{grid_of(x, "x", {tokens, heads, width}),
                        contiguous(positions, "positions", {tokens}),
                        read_rope(rope, width),
                        inverse,
                        heads,
                        cpu.split(tokens, int64_t{heads} * width)};
  cpu.dispatch(args, args.tokens.parts, entry_scratch(width));
}

void store_latents(Cpu& cpu, const Floats2& x, nb::handle norm, nb::handle rope, nb::handle format,
                   const Array<uint8_t, 3>& cache, nb::handle batch, int ratio) {
  StoreArgs args{};
  args.latent = read_latent_format(format);
  args.width = args.latent.width();
  args.pages = extent(cache, 0);
  args.cache.values =
      grid_of(cache, "cache", {args.pages, extent(cache, 1), args.latent.row_bytes()});
  submit_store(cpu, args, extent(cache, 1), x, norm, rope, batch, ratio);
}

// Copies each token's values and gates to its slot in the compressor's state.
void keep_state(const CompressArgs& args, int task, std::byte*) {
  for (int token = args.tokens[task].begin; token < args.tokens[task].end; ++token) {
    const int slot = args.slots[token];
    check_index("cache slot", slot, long{args.ranges.page_count} * kPageSize);
    float* row = args.state[slot / kPageSize][slot % kPageSize];
    std::copy_n(args.values[token], args.width, row);
    std::copy_n(args.gates[token], args.width, row + args.width);
  }
}

Result<float> compress(Cpu& cpu, const Floats2& values, const Floats2& gates, const Floats2& bias,
                       const Array<float, 3>& state, const Indices& slots, nb::handle ranges,
                       bool overlap) {
  const int tokens = extent(values, 0), width = extent(values, 1), ratio = extent(bias, 0);
  const int size = overlap ? width / 2 : width, pages = extent(state, 0);
  require(ratio > 0 && size > 0 && width % size == 0,
          "a compressor's ratio or width is out of range");
  const auto out = cpu.result<float>({values.shape(0), size_t(size)});
  const CompressArgs args{rows_of(values, "values", {tokens, width}),
                          rows_of(gates, "gates", {tokens, width}),
                          rows_of(bias, "bias", {ratio, width}),
                          grid_of(state, "state", {pages, kPageSize, 2 * width}),
                          contiguous(slots, "slots", {tokens}),
                          read_key_ranges(ranges, tokens, pages, kPageSize),
                          rows_of(out),
                          width,
                          size,
                          ratio,
                          cpu.split(tokens, 4 * int64_t{width})};
  cpu.submit(keep_state, args, args.tokens.parts);
  cpu.dispatch(args, args.tokens.parts, entry_scratch(size));
  return out;
}

Latents read_latents(nb::handle given, const LatentFormat& format, int tokens) {
  const auto cache = field<Array<const uint8_t, 3>>(given, "cache");
  const int pages = extent(cache, 0), entries = extent(cache, 1);
  Latents keys{grid_of(cache, "cache", {pages, entries, format.row_bytes()}),
               read_key_ranges(given.attr("ranges"), tokens, pages, entries),
               {},
               0};
  if (const auto chosen = field<std::optional<Array<const int32_t, 2>>>(given, "chosen")) {
    keys.chosen_count = extent(*chosen, 1);
    keys.chosen = rows_of(*chosen, "chosen", {tokens, keys.chosen_count});
  }
  return keys;
}

Result<float> attend_latents(Cpu& cpu, const Floats3& plain, const Floats3& rotary,
                             const std::vector<nb::object>& keys, nb::handle format, float scale,
                             bool whole_values, const std::optional<Array<const float, 1>>& sinks) {
  const int tokens = extent(plain, 0), heads = extent(plain, 1);
  require(heads > 0 && heads <= kMaxHeads, "the number of heads is out of range");
  require(keys.size() == 1 || keys.size() == 2, "there must be one or two sets of keys");
  LatentArgs args{};
  args.format = read_latent_format(format);
  args.plain = grid_of(plain, "plain", {tokens, heads, args.format.plain});
  args.rotary = grid_of(rotary, "rotary", {tokens, heads, args.format.rotary});
  for (nb::handle set : keys) args.keys[args.sets++] = read_latents(set, args.format, tokens);
  args.scale = scale;
  args.sinks = sinks ? contiguous(*sinks, "sinks", {heads}) : nullptr;
  args.heads = heads;
  args.values = whole_values ? args.format.width() : args.format.plain;
  const auto out = cpu.result<float>({plain.shape(0), plain.shape(1), size_t(args.values)});
  args.out = rows_of(out);
  if (cpu.pool.threads() == 1 || tokens >= 4 * cpu.pool.threads()) {
    cpu.dispatch(args, tokens, args.scratch_bytes());
    return out;
  }
  const auto partials = cpu.temporary<float>(tokens * kMaxSegments * args.state_floats());
  args.partials = partials.get();
  cpu.dispatch(args, tokens * kMaxSegments, args.scratch_bytes());
  cpu.dispatch(MergeLatentArgs{args}, tokens, args.scratch_bytes());
  return out;
}

}  // namespace

PartialRope read_rope(nb::handle rope, int width) {
  const auto table = field<Floats2>(rope, "cos_sin");
  const int positions = extent(table, 0), size = extent(table, 1);
  require(size % 2 == 0 && size <= width, "cos_sin must have an even width, at most the vector's");
  return {rows_of(table, "cos_sin", {positions, size}), positions,
          field<bool>(rope, "leading") ? 0 : width - size, size, field<bool>(rope, "interleaved")};
}

KeyRanges read_key_ranges(nb::handle given, int tokens, int pages, int entries) {
  KeyRanges ranges{};
  ranges.ends = vector_field<int32_t>(given, "ends", tokens);
  ranges.starts = optional_vector_field<int32_t>(given, "starts", tokens);
  ranges.tables = optional_vector_field<int32_t>(given, "tables", tokens);
  ranges.masks = optional_vector_field<int32_t>(given, "masks", tokens);
  ranges.limit = field<int>(given, "limit");
  require(ranges.limit >= 0 && ranges.limit <= INT_MAX / 4, "the limit on keys is out of range");
  if (!ranges.tables) {
    require(pages == 1 && ranges.limit <= entries, "without tables, all keys must be in one page");
    return ranges;
  }
  const auto table = field<Indices>(given, "pages");
  ranges.table_size = extent(table, 0);
  ranges.pages = contiguous(table, "pages", {ranges.table_size});
  ranges.stride = field<int>(given, "stride");
  require(std::has_single_bit(unsigned(entries)), "a page's entries must be a power of two");
  ranges.page_count = pages;
  ranges.entry_shift = std::countr_zero(unsigned(entries));
  return ranges;
}

void bind_mla(nb::class_<Cpu>& cpu) {
  cpu.def("key_ranges", key_ranges)
      .def("rotate", rotate, "x"_as_is, "positions"_as_is, "rope"_a, "inverse"_a)
      .def("store_latents", store_latents, "x"_as_is, "norm"_a, "rope"_a, "format"_a, "cache"_as_is,
           "batch"_a, "ratio"_a)
      .def("compress", compress, "values"_as_is, "gates"_as_is, "bias"_as_is, "state"_as_is,
           "slots"_as_is, "ranges"_a, "overlap"_a)
      .def("attend_latents", attend_latents, "plain"_as_is, "rotary"_as_is, "keys"_a, "format"_a,
           "scale"_a, "whole_values"_a, "sinks"_as_is.none());
}

}  // namespace whimbrel

#endif
