// The state behind the ops: a tier, a pool, memory, and the recording being made, if any.
//
// An op checks its arguments, takes its outputs from the arena, and submits launches.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "bindings/arrays.h"
#include "kernels/table.h"
#include "runtime/pool.h"

namespace whimbrel {

struct Recording {
  std::vector<Launch> launches;
  std::shared_ptr<Arena> arena;  // which they point into
};

// Scratch for one op's launches. Later ops may reuse it, since launches run in order.
template <class T>
struct Temporary {
  Buffer buffer;
  T* get() const { return reinterpret_cast<T*>(buffer.get()); }
};

// For one thread at a time.
class Cpu {
 public:
  Cpu(const KernelTable& kernels, int threads, bool exact)
      : kernels(kernels), exact(exact), pool(threads) {}

  template <class Args>
  void submit(Kernel<Args> kernel, const Args& args, Tasks tasks, size_t scratch_bytes = 0) {
    const Launch launch(kernel, args, tasks, scratch_bytes);
    if (recording) return recording->launches.push_back(launch);
    run({&launch, 1});
  }

  void run(std::span<const Launch> launches) {
    const nb::gil_scoped_release unlocked;
    pool.run(launches);
  }

  // Deals out `count` items of `elements` each, so that every task is worth waking a thread for.
  Split split(int count, int64_t elements) const {
    constexpr int64_t kWorthATask = 4096;
    const int64_t most = std::min(count, 8 * pool.threads());
    int parts = static_cast<int>(std::min(most, count * elements / kWorthATask + 1));
    if (parts > pool.threads()) parts -= parts % pool.threads();
    return {count, parts};
  }

  template <class T>
  Temporary<T> temporary(size_t count) {
    return {arena().take(count * sizeof(T))};
  }

  template <class T>
  Result<T> result(std::initializer_list<size_t> shape) {
    size_t count = 1;
    for (size_t size : shape) count *= size;
    return wrap<T>(arena().take(count * sizeof(T)), shape);
  }

  const KernelTable& kernels;
  const bool exact;  // whether activations must stay unrounded
  Pool pool;
  WeightHeap weights;
  // All recordings share their memory, results included, since only one runs at a time.
  const std::shared_ptr<Arena> recorded = std::make_shared<Arena>();
  std::optional<Recording> recording;

 private:
  Arena& arena() { return recording ? *recorded : *eager_; }

  const std::shared_ptr<Arena> eager_ = std::make_shared<Arena>();
};

void bind_files(nb::module_& module);
void bind_weights(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_products(nb::class_<Cpu>& cpu);
void bind_attention(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_rowwise(nb::class_<Cpu>& cpu);
void bind_entries(nb::class_<Cpu>& cpu);
void bind_latent(nb::class_<Cpu>& cpu);
void bind_streams(nb::class_<Cpu>& cpu);
void bind_sampling(nb::class_<Cpu>& cpu);
void bind_trees(nb::class_<Cpu>& cpu);

// A cache together with the memory that it points to.
struct OwnedCache {
  OwnedCache(int pages, int kv_heads, int head_dim, Element element);
  Cache layout;
  size_t bytes;
  Buffer data;
};

// A matrix together with the memory that it points to.
struct OwnedMatrix {
  Matrix layout;
  Buffer data;
  std::vector<int32_t> input_order;
};

}  // namespace whimbrel
