// The instruction sets (ISAs) in this build, which of them the machine runs, and their kernels.
#pragma once

#include <span>

#include "runtime/launch.h"

// CMakeLists.txt has the same list, with each one's compiler flags.
#if defined(WHIMBREL_EMULATED) || defined(__x86_64__)
#define WHIMBREL_FOR_EACH_ISA(X) X(portable) X(avx2) X(avx_vnni) X(avx512_vnni) X(amx)
#elif defined(__aarch64__)
#define WHIMBREL_FOR_EACH_ISA(X) X(portable) X(neon)
#else
#define WHIMBREL_FOR_EACH_ISA(X) X(portable)
#endif

namespace whimbrel {

// Each ISA's namespace has a template `kernel`, which an op specialises for its argument struct.
// It is hidden so that a missing specialisation fails the link, and not the import.
#define WHIMBREL_DECLARE(isa)                                                                \
  namespace isa {                                                                            \
  template <class Args>                                                                      \
  [[gnu::visibility("hidden")]] void kernel(const Args& args, int task, std::byte* scratch); \
  }
WHIMBREL_FOR_EACH_ISA(WHIMBREL_DECLARE)

#define WHIMBREL_ID(isa) isa,
#define WHIMBREL_NAME(isa) #isa,
#define WHIMBREL_KERNEL(isa) isa::kernel<Args>,

// An instruction set, with the traits in which the cores that have it differ.
struct Isa {
  enum class Id { WHIMBREL_FOR_EACH_ISA(WHIMBREL_ID) };

  const char* name() const {
    constexpr const char* kNames[] = {WHIMBREL_FOR_EACH_ISA(WHIMBREL_NAME)};
    return kNames[static_cast<int>(id)];
  }

  // The table is constant data, filled by the linker. If kernels registered themselves in static
  // constructors, importing the module would run AVX-512 code on any machine.
  template <class Args>
  Kernel<Args> kernel() const {
    static constexpr Kernel<Args> kKernels[] = {WHIMBREL_FOR_EACH_ISA(WHIMBREL_KERNEL)};
    return kKernels[static_cast<int>(id)];
  }

  Id id;
  bool multiplies_bfloats = false;  // without widening them first
  bool prefers_one_stream = false;  // reads memory faster as one stream than as several
};

// The ISAs that this machine can run, slowest first.
std::span<const Isa> supported_isas();

}  // namespace whimbrel
