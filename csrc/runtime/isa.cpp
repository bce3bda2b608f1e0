#include "runtime/isa.h"

#include <cstdint>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace whimbrel {
namespace {

#if defined(WHIMBREL_EMULATED)

void add_vector_isas(std::vector<Isa>& isas) {
  isas.push_back({Isa::Id::avx2});
  isas.push_back({Isa::Id::avx_vnni});
  isas.push_back(
      {.id = Isa::Id::avx512_vnni, .multiplies_bfloats = true, .prefers_one_stream = true});
  isas.push_back({.id = Isa::Id::amx, .multiplies_bfloats = true});
}

#elif defined(__x86_64__)

struct Cpuid {
  Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

bool has_all(uint64_t word, uint64_t bits) { return (word & bits) == bits; }

// The register files that the operating system saves.
uint64_t saved_state() {
  if (!has_all(Cpuid(1, 0).c, bit_OSXSAVE)) return 0;
  uint32_t low, high;
  asm("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// Zen 5 reads memory a fifth faster as one stream than as eight. Only AMD's families are numbered
// this high.
bool is_zen5_or_later(const Cpuid& basic) {
  return (basic.a >> 8 & 0xf) + (basic.a >> 20 & 0xff) >= 0x1a;
}

// Asks Linux for the AMX tile registers, which a process may not use until it has asked.
bool may_use_tiles() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void add_vector_isas(std::vector<Isa>& isas) {
  constexpr uint64_t kYmm = 0x6, kZmm = 0xe0, kTiles = 0x60000;
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
  constexpr unsigned kAmxBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr unsigned kAvx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  const Cpuid basic(1, 0), extended(7, 0), more(7, 1);
  const uint64_t state = saved_state();

  const bool has_avx2 =
      has_all(state, kYmm) && has_all(basic.c, bit_FMA | bit_F16C) && has_all(extended.b, bit_AVX2);
  const bool has_avx512 = has_avx2 && has_all(state, kZmm) && has_all(extended.b, kAvx512) &&
                          has_all(extended.c, bit_AVX512VNNI);
  const bool has_amx = has_avx512 && has_all(state, kTiles) &&
                       has_all(extended.d, kAmxBf16TileInt8) && may_use_tiles();
  if (has_avx2) isas.push_back({Isa::Id::avx2});
  if (has_avx2 && has_all(more.a, kAvxVnni)) isas.push_back({Isa::Id::avx_vnni});
  if (has_avx512) {
    isas.push_back({.id = Isa::Id::avx512_vnni,
                    .multiplies_bfloats = has_all(more.a, kAvx512Bf16),
                    .prefers_one_stream = is_zen5_or_later(basic)});
  }
  if (has_amx) isas.push_back({.id = Isa::Id::amx, .multiplies_bfloats = true});
}

#elif defined(__aarch64__)

void add_vector_isas(std::vector<Isa>& isas) {
#ifdef __linux__
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
#endif
  isas.push_back({Isa::Id::neon});
}

#else

void add_vector_isas(std::vector<Isa>&) {}

#endif

}  // namespace

std::span<const Isa> supported_isas() {
  static const std::vector<Isa> isas = [] {
    std::vector<Isa> found{{Isa::Id::portable}};
    add_vector_isas(found);
    return found;
  }();
  return isas;
}

}  // namespace whimbrel
