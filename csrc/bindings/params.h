// Reads the fields of the Python dataclasses that ops take as arguments.
#pragma once

#include "bindings/arrays.h"

namespace whimbrel {

// Reads an attribute. An array is never converted: a copy would be freed before a recording ran.
template <class T>
T field(nb::handle owner, const char* name) {
  T value;
  if (!nb::try_cast(owner.attr(name), value, std::is_arithmetic_v<T>)) {
    throw nb::type_error((std::string(name) + " has the wrong type").c_str());
  }
  return value;
}

// Reads an attribute that is a positive number or None, which becomes 0.
template <class T>
T positive_or_zero(nb::handle owner, const char* name) {
  if (owner.attr(name).is_none()) return 0;
  const T value = field<T>(owner, name);
  if (!(value > 0)) throw std::invalid_argument(std::string(name) + " must be positive");
  return value;
}

// Reads an attribute that is a contiguous array of `length` elements.
template <class T>
const T* vector_field(nb::handle owner, const char* name, int length) {
  return contiguous(field<Array<const T, 1>>(owner, name), name, {length});
}

template <class T>
const T* optional_vector_field(nb::handle owner, const char* name, int length) {
  return owner.attr(name).is_none() ? nullptr : vector_field<T>(owner, name, length);
}

}  // namespace whimbrel
