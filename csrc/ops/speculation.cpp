// The speculation family: what follows the verification of a tree of draft tokens.
#ifndef WHIMBREL_ISA
#include "ops/attention.h"

namespace whimbrel {
namespace {

using AnyIntegers = nb::ndarray<nb::ndim<1>, nb::device::cpu>;
using ConstIntegers = nb::ndarray<nb::ro, nb::ndim<1>, nb::device::cpu>;

// A flat array of int32 or int64.
class Integers {
 public:
  template <class A>
  Integers(const A& array, const char* name)
      : size(extent(array, 0)),
        data_(const_cast<void*>(static_cast<const void*>(contiguous(array, name, {size})))),
        wide_(array.dtype() == nb::dtype<int64_t>()) {
    if (!wide_ && array.dtype() != nb::dtype<int32_t>()) {
      throw nb::type_error((std::string(name) + " must be int32 or int64").c_str());
    }
  }

  int64_t get(const char* what, int64_t index) const {
    check_index(what, index, size);
    return wide_ ? static_cast<int64_t*>(data_)[index] : static_cast<int32_t*>(data_)[index];
  }
  void set(int64_t index, int64_t value) const {
    check_index("place in the output", index, size);
    if (wide_) return void(static_cast<int64_t*>(data_)[index] = value);
    static_cast<int32_t*>(data_)[index] = static_cast<int32_t>(value);
  }

  int size;

 private:
  void* data_;
  bool wide_;
};

struct PickArgs {
  Integers values, indices, out;
  int stride;
};

void pick_bonus(const PickArgs& args, int, std::byte*) {
  for (int64_t r = 0; r < args.indices.size; ++r) {
    const int64_t last = args.indices.get("request", r) - 1;
    check_index("accepted length less one", last, args.stride);
    args.out.set(r, args.values.get("token", r * args.stride + last));
  }
}

void fill_bonus_tokens(Cpu& cpu, const ConstIntegers& tokens, const ConstIntegers& lens,
                       const AnyIntegers& bonus, int stride) {
  cpu.submit(pick_bonus, {{tokens, "tokens"}, {lens, "lens"}, {bonus, "bonus"}, stride}, 1);
}

void pick_slots(const PickArgs& args, int, std::byte*) {
  for (int i = 0, kept = 0; i < args.indices.size; ++i) {
    const int64_t row = args.indices.get("entry", i);
    if (row != -1) args.out.set(kept++, args.values.get("accepted row", row));
  }
}

void fill_accept_out_cache_loc(Cpu& cpu, const ConstIntegers& index, const ConstIntegers& slots,
                               const AnyIntegers& out) {
  cpu.submit(pick_slots, {{slots, "slots"}, {index, "index"}, {out, "out"}, 0}, 1);
}

struct CompactArgs {
  Cache cache;
  Integers sources, lens;
  Rows<const int32_t> targets;
  int nodes;
};

template <class T>
void move_entry(const Cache& cache, int head, int from, int to) {
  const auto key = [&](int slot) {
    const int row = slot % kPageSize, half = kRun / 2;
    const int place = cache.element == Element::kBFloat16 ? row % half * 2 + row / half : row;
    return cache.keys<T>(slot / kPageSize, head) + place;
  };
  const auto value = [&](int slot) {
    return cache.values<T>(slot / kPageSize, head) + slot % kPageSize * cache.padded_dim();
  };
  for (int i = 0; i < cache.head_dim; ++i) key(to)[i * kRun] = key(from)[i * kRun];
  std::copy_n(value(from), cache.padded_dim(), value(to));
}

// Moves the accepted tokens' KV entries to their final slots. They only move towards the front, so
// ascending order overwrites nothing that is needed.
void move_entries(const CompactArgs& args, int, std::byte*) {
  const int size = bytes(args.cache.element);
  const auto move = size == 1   ? move_entry<uint8_t>
                    : size == 2 ? move_entry<uint16_t>
                                : move_entry<float>;
  for (int r = 0, next = 0; r < args.lens.size; ++r) {
    for (int node = 0; node < args.lens.get("request", r); ++node) {
      check_index("node", node, args.nodes);
      const int64_t from = args.sources.get("source", next++), to = args.targets[r][node];
      for (const int64_t slot : {from, to}) check_index("slot", slot, args.cache.pages * kPageSize);
      for (int head = 0; from != to && head < args.cache.kv_heads; ++head) {
        move(args.cache, head, from, to);
      }
    }
  }
}

void compact(Cpu& cpu, OwnedCache& cache, const ConstIntegers& sources, const ConstIntegers& lens,
             const Array<const int32_t, 2>& targets) {
  const int nodes = extent(targets, 1);
  const auto rows = rows_of(targets, "targets", {extent(lens, 0), nodes});
  cpu.submit(move_entries, {cache.layout, {sources, "sources"}, {lens, "lens"}, rows, nodes}, 1);
}

}  // namespace

void bind_speculation(nb::class_<Cpu>& cpu) {
  cpu.def("fill_bonus_tokens", fill_bonus_tokens, "tokens"_as_is, "lens"_as_is, "bonus"_as_is,
          "stride"_a)
      .def("fill_accept_out_cache_loc", fill_accept_out_cache_loc, "index"_as_is, "slots"_as_is,
           "out"_as_is)
      .def("compact", compact, "cache"_a, "sources"_as_is, "lens"_as_is, "targets"_as_is);
}

}  // namespace whimbrel

#endif
