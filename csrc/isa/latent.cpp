// Latent attention, one token at a time. A state is `[group][values, peak, mass][head]`.
#include "isa/kernels.h"
#include "isa/shared_keys.h"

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

  // Folds a block of keys into a group's running softmax.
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

void attend_latents(const LatentArgs& args, int task, std::byte* scratch) {
  with_group_for(args.heads, [&](auto vectors) {
    if (!args.partials) return LatentAttender<vectors>(args, task, scratch).run_all();
    LatentAttender<vectors>(args, task / kMaxSegments, scratch).run_segment(task % kMaxSegments);
  });
}

void merge_latents(const LatentArgs& args, int task, std::byte* scratch) {
  with_group_for(args.heads,
                 [&](auto vectors) { LatentAttender<vectors>(args, task, scratch).merge(); });
}

}  // namespace whimbrel::WHIMBREL_ISA
