// AMX: eight tile registers of 16 rows by 64 bytes, or their emulation in plain loops.
#pragma once

#include "simd/floats.h"

namespace whimbrel::WHIMBREL_ISA {

constexpr int kTileHeight = 16;

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. Rows in memory are a line apart.
// `depth` is the bytes in a row of inputs; a tile of weights has a row for every four of them.
class Tiles {
 public:
  explicit Tiles(int depth) {
    for (int tile = 0; tile < 8; ++tile) {
      config_.bytes[tile] = tile == 4 || tile == 5 ? depth : kLine;
      config_.rows[tile] = tile >= 6 ? depth / 4 : kTileHeight;
    }
#ifndef WHIMBREL_EMULATED
    asm volatile("ldtilecfg %0" : : "m"(config_));
#endif
  }

#ifndef WHIMBREL_EMULATED
  ~Tiles() { asm volatile("tilerelease"); }

  template <int T>
  WHIMBREL_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(T));
  }
  // Lines that are read only `Once` are the first to leave L1.
  template <int T, bool Once = false>
  WHIMBREL_INLINE void load(const void* at) {
    constexpr long kStride = kLine;
    if constexpr (Once) {
      asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(T), "r"(at), "r"(kStride) : "memory");
    } else {
      asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(T), "r"(at), "r"(kStride) : "memory");
    }
  }
  template <int T>
  WHIMBREL_INLINE void store(void* at) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(T), "r"(at), "r"(long{kLine}) : "memory");
  }
  template <int Sums, int X, int W>
  WHIMBREL_INLINE void dot_bytes() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(W));
  }
  template <int Sums, int X, int W>
  WHIMBREL_INLINE void dot_bfloats() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(W));
  }
#else
  template <int T>
  void zero() {
    for (Words& row : data_[T]) row = Words{};
  }
  template <int T, bool Once = false>
  void load(const void* at) {
    for (int row = 0; row < config_.rows[T]; ++row) {
      std::memcpy(&data_[T][row], static_cast<const char*>(at) + row * kLine, config_.bytes[T]);
    }
  }
  template <int T>
  void store(void* at) {
    std::memcpy(at, data_[T], sizeof data_[T]);
  }
  template <int Sums, int X, int W>
  void dot_bytes() {
    for_each_product<Sums, X, W>([](Words sums, Words x, Words w) {
      for (int shift : {0, 8, 16, 24}) {
        sums += Words((Ints(x << shift) >> 24) * (Ints(w << shift) >> 24));
      }
      return sums;
    });
  }
  template <int Sums, int X, int W>
  void dot_bfloats() {
    for_each_product<Sums, X, W>([](Words sums, Words x, Words w) {
      const Floats pair = low_bfloats(x) * low_bfloats(w) + high_bfloats(x) * high_bfloats(w);
      return cast_bits<Words>(cast_bits<Floats>(sums) + pair);
    });
  }

 private:
  template <int Sums, int X, int W, class Add>
  void for_each_product(Add add) {
    for (int row = 0; row < kTileHeight; ++row) {
      for (int k = 0; k < config_.rows[W]; ++k) {
        data_[Sums][row] = add(data_[Sums][row], splat<uint32_t>(data_[X][row][k]), data_[W][k]);
      }
    }
  }

  Words data_[8][kTileHeight] = {};
#endif

 private:
  struct alignas(kLine) Config {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } config_;
};

}  // namespace whimbrel::WHIMBREL_ISA
