// The small types in kernels' arguments: element types, strided views and ranges.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/launch.h"

namespace whimbrel {

constexpr int kLine = 64;  // bytes in a cache line, and in the widest vector

enum class Element { kFloat32, kFloat16, kBFloat16, kFloat8 };  // the last for caches only

constexpr int bytes(Element element) {
  return element == Element::kFloat32 ? 4 : element == Element::kFloat8 ? 1 : 2;
}

// Rows of contiguous elements, `stride` elements apart.
template <class T>
struct Rows {
  T* data;
  ptrdiff_t stride;
  T* operator[](ptrdiff_t row) const { return data + row * stride; }
};

// Rows of contiguous elements along two axes, such as tokens and heads, or pages and entries.
template <class T>
struct Grid {
  T* data;
  ptrdiff_t outer, inner;
  Rows<T> operator[](ptrdiff_t index) const { return {data + index * outer, inner}; }
};

struct Span {
  int begin, end;
  int size() const { return end - begin; }
};

constexpr int divide_up(int n, int divisor) { return (n + divisor - 1) / divisor; }
constexpr int round_up(int n, int multiple) { return divide_up(n, multiple) * multiple; }

// Splits `count` items into `parts` consecutive ranges of nearly equal length.
struct Split {
  int count, parts;
  Span operator[](int part) const {
    return {static_cast<int>(int64_t{count} * part / parts),
            static_cast<int>(int64_t{count} * (part + 1) / parts)};
  }
};

}  // namespace whimbrel
