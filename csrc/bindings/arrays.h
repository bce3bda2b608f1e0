// Checks NumPy arguments and wraps results. Nothing is converted or copied: a wrong type is a
// TypeError, and a wrong shape or stride a ValueError.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <climits>
#include <stdexcept>
#include <string>

#include "runtime/basics.h"
#include "runtime/memory.h"

namespace whimbrel {

namespace nb = nanobind;
using namespace nb::literals;

template <class T, size_t Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::device::cpu>;

using Indices = Array<const int32_t, 1>;
using Floats2 = Array<const float, 2>;
using Floats3 = Array<const float, 3>;

template <class T>
using Result = nb::ndarray<nb::numpy, T>;

// Names an argument that is never converted: a copy would be freed before a recording ran.
inline auto operator""_as_is(const char* name, size_t) { return nb::arg(name).noconvert(); }

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// The length of an axis, which must be small enough for arithmetic in `int`.
template <class A>
int extent(const A& array, size_t axis) {
  require(array.shape(axis) <= INT_MAX / 4, "an array is too long");
  return static_cast<int>(array.shape(axis));
}

// Checks the shape, and that every axis from `packed_from` on is contiguous.
template <class A>
void check_layout(const A& array, const char* name, std::initializer_list<int> shape,
                  size_t packed_from) {
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= array.shape(axis)) {
    if (const int wanted = shape.begin()[axis]; extent(array, axis) != wanted) {
      throw std::invalid_argument(std::string(name) + " has " + std::to_string(array.shape(axis)) +
                                  " elements along axis " + std::to_string(axis) + ", not " +
                                  std::to_string(wanted));
    }
    const bool matters = axis >= packed_from && array.shape(axis) > 1 && array.size() > 0;
    if (matters && array.stride(axis) != stride) {
      throw std::invalid_argument(std::string(name) + " must be contiguous along axis " +
                                  std::to_string(axis));
    }
  }
  if (reinterpret_cast<uintptr_t>(array.data()) % array.itemsize()) {
    throw std::invalid_argument(std::string(name) + " is not aligned");
  }
}

// The data of a contiguous array of this shape.
template <class A>
auto* contiguous(const A& array, const char* name, std::initializer_list<int> shape) {
  check_layout(array, name, shape, 0);
  return array.data();
}

// A view of an array of this shape. Only the first axis may be strided.
template <class A>
auto rows_of(const A& array, const char* name, std::initializer_list<int> shape) {
  check_layout(array, name, shape, 1);
  return Rows<std::remove_pointer_t<decltype(array.data())>>{array.data(), array.stride(0)};
}

template <class T>
Rows<T> rows_of(const Result<T>& result) {
  return {result.data(), result.stride(0)};
}

// A view of a 3-D array of this shape. The first two axes may be strided.
template <class A>
auto grid_of(const A& array, const char* name, std::initializer_list<int> shape) {
  check_layout(array, name, shape, 2);
  using T = std::remove_pointer_t<decltype(array.data())>;
  return Grid<T>{array.data(), array.stride(0), array.stride(1)};
}

template <class T>
Grid<T> grid_of(const Result<T>& result) {
  return {result.data(), result.stride(0), result.stride(1)};
}

// A NumPy array that owns `buffer`.
template <class T>
Result<T> wrap(Buffer buffer, std::initializer_list<size_t> shape) {
  void* data = buffer.get();
  const nb::capsule owner(new Buffer(std::move(buffer)),
                          [](void* owned) noexcept { delete static_cast<Buffer*>(owned); });
  return Result<T>(data, shape, owner);
}

}  // namespace whimbrel
