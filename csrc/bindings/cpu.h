// The state that all ops share: the ISA, the thread pool, memory, and the open recording, if any.
//
// An op checks its arguments, takes its outputs from the arena, and submits launches.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "bindings/arrays.h"
#include "runtime/isa.h"
#include "runtime/pool.h"

namespace whimbrel {

// A list of launches that can be replayed without Python, as a CUDA graph can.
struct Recording {
  std::vector<Launch> launches;
  std::shared_ptr<Arena> arena;  // keeps alive the memory that they point into
};

// Scratch for one op's launches. Later ops may reuse it, since launches run in order.
template <class T>
struct Temporary {
  Buffer buffer;
  T* get() const { return reinterpret_cast<T*>(buffer.get()); }
};

// Runs or records ops. Not thread-safe.
class Cpu {
 public:
  Cpu(Isa isa, int threads, bool exact) : isa(isa), exact(exact), pool(threads) {}

  // Runs `kernel` for each task, or adds it to the recording.
  template <class Args>
  void submit(Kernel<Args> kernel, const Args& args, Tasks tasks, size_t scratch_bytes = 0) {
    const Launch launch(kernel, args, tasks, scratch_bytes);
    if (recording) return recording->launches.push_back(launch);
    run({&launch, 1});
  }

  // Submits this ISA's kernel for `Args`.
  template <class Args>
  void dispatch(const Args& args, Tasks tasks, size_t scratch_bytes = 0) {
    submit(isa.kernel<Args>(), args, tasks, scratch_bytes);
  }

  void run(std::span<const Launch> launches) {
    const nb::gil_scoped_release unlocked;
    pool.run(launches);
  }

  // Splits `count` items of `elements` each into tasks that are worth waking a thread for.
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

  // An uninitialised output array, from the arena.
  template <class T>
  Result<T> result(std::initializer_list<size_t> shape) {
    size_t count = 1;
    for (size_t size : shape) count *= size;
    return wrap<T>(arena().take(count * sizeof(T)), shape);
  }

  // Returns the memory of eager ops to the system, once their results are dropped.
  void free_scratch() { eager_ = std::make_shared<Arena>(); }

  const Isa isa;
  const bool exact;  // whether activations must stay unrounded
  Pool pool;
  WeightHeap weights;
  // All recordings share their memory, results included, since only one runs at a time.
  const std::shared_ptr<Arena> recorded = std::make_shared<Arena>();
  std::optional<Recording> recording;

 private:
  Arena& arena() { return recording ? *recorded : *eager_; }

  std::shared_ptr<Arena> eager_ = std::make_shared<Arena>();
};

// Each adds one family's ops, and is defined in `ops/FAMILY.cpp`.
void bind_tensor(nb::class_<Cpu>& cpu);
void bind_norm(nb::class_<Cpu>& cpu);
void bind_activation(nb::class_<Cpu>& cpu);
void bind_linear(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_attention(nb::module_& module, nb::class_<Cpu>& cpu);
void bind_mla(nb::class_<Cpu>& cpu);
void bind_indexer(nb::class_<Cpu>& cpu);
void bind_hyper_connection(nb::class_<Cpu>& cpu);
void bind_moe(nb::class_<Cpu>& cpu);
void bind_sampling(nb::class_<Cpu>& cpu);
void bind_speculation(nb::class_<Cpu>& cpu);
void bind_all_reduce(nb::module_& module, nb::class_<Cpu>& cpu);

}  // namespace whimbrel
