// The unit of work: a kernel, its arguments and a number of independent tasks.
#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <type_traits>

namespace whimbrel {

// A function that runs one task. `scratch` belongs to the calling thread until the task returns.
template <class Args>
using Kernel = void (*)(const Args&, int task, std::byte* scratch);

// A task count that is fixed, or that an earlier launch computes.
class Tasks {
 public:
  Tasks(int count) : count_(count) {}
  Tasks(const int* count) : source_(count) {}
  int count() const { return source_ ? *source_ : count_; }

 private:
  int count_ = 0;
  const int* source_ = nullptr;
};

// A kernel with a copy of its arguments, so that launches of any kernel fit in one list.
class Launch {
 public:
  template <class Args>
  Launch(Kernel<Args> kernel, const Args& args, Tasks tasks, size_t scratch_bytes)
      : tasks(tasks), scratch_bytes(scratch_bytes) {
    struct Bound {
      Kernel<Args> kernel;
      Args args;
    };
    static_assert(std::is_trivially_copyable_v<Bound> && sizeof(Bound) <= sizeof(bound_));
    new (bound_) Bound{kernel, args};
    call_ = [](const std::byte* bytes, int task, std::byte* scratch) {
      const Bound& bound = *std::launder(reinterpret_cast<const Bound*>(bytes));
      bound.kernel(bound.args, task, scratch);
    };
  }

  void operator()(int task, std::byte* scratch) const { call_(bound_, task, scratch); }

  Tasks tasks;
  size_t scratch_bytes;

 private:
  void (*call_)(const std::byte*, int, std::byte*);
  alignas(8) std::byte bound_[408];
};

// These throw std::invalid_argument. They are out of line, so that the library code they use is
// never compiled for one ISA and then shared with the others.
[[noreturn]] void throw_out_of_range(const char* what, long value, long limit);
[[noreturn]] void throw_not_finite();

// Throws unless 0 <= value < limit. Kernels check the indices that they read from tensors, since
// those can change between replays.
static inline void check_index(const char* what, long value, long limit) {
  if (value < 0 || value >= limit) throw_out_of_range(what, value, limit);
}

}  // namespace whimbrel
