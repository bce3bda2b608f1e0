// Reads the dataclasses of `whimbrel.ops.latent` and `whimbrel.ops.entries`.
#pragma once

#include <nanobind/stl/string.h>

#include <bit>

#include "bindings/params.h"
#include "kernels/entries.h"

namespace whimbrel {

constexpr int kWidestEntry = 1 << 14;

inline PartialRope read_turn(nb::handle rope, int width) {
  const auto table = field<Array<const float, 2>>(rope, "cos_sin");
  const int positions = extent(table, 0), size = extent(table, 1);
  require(size % 2 == 0 && size <= width, "cos_sin must have an even width, at most the vector's");
  return {rows_of(table, "cos_sin", {positions, size}), positions,
          field<bool>(rope, "leading") ? 0 : width - size, size, field<bool>(rope, "interleaved")};
}

// For a cache of `pages` by `entries`.
inline KeyRanges read_key_ranges(nb::handle given, int tokens, int pages, int entries) {
  KeyRanges ranges{};
  ranges.ends = vector_field<int32_t>(given, "ends", tokens);
  ranges.starts = optional_vector_field<int32_t>(given, "starts", tokens);
  ranges.tables = optional_vector_field<int32_t>(given, "tables", tokens);
  ranges.masks = optional_vector_field<int32_t>(given, "masks", tokens);
  ranges.limit = field<int>(given, "limit");
  require(ranges.limit >= 0 && ranges.limit <= INT_MAX / 4, "the limit on keys is out of range");
  if (!ranges.tables) {
    require(pages == 1 && ranges.limit <= entries, "without tables, all keys must be in one page");
    return ranges;
  }
  const auto table = field<Array<const int32_t, 1>>(given, "pages");
  ranges.table_size = extent(table, 0);
  ranges.pages = contiguous(table, "pages", {ranges.table_size});
  ranges.stride = field<int>(given, "stride");
  require(std::has_single_bit(unsigned(entries)), "a page's entries must be a power of two");
  ranges.page_count = pages;
  ranges.entry_shift = std::countr_zero(unsigned(entries));
  return ranges;
}

inline LatentFormat read_latent_format(nb::handle given) {
  const auto element = nb::cast<Element>(nb::type<Element>()[given.attr("dtype")]);
  const LatentFormat format{element, field<int>(given, "plain"), field<int>(given, "rotary")};
  require(format.plain > 0 && format.plain <= kWidestEntry && format.rotary >= 0 &&
              format.rotary <= kWidestEntry,
          "unsupported latent size");
  return format;
}

inline IndexFormat read_index_format(nb::handle given) {
  const auto name = field<std::string>(given, "encoding");
  const Encoding encoding = name == "fp8"     ? Encoding::kFloat8
                            : name == "mxfp4" ? Encoding::kFp4
                                              : Encoding::kFloat32;
  const int width = field<int>(given, "width");
  const bool hadamard = field<bool>(given, "hadamard");
  require(width > 0 && width <= kWidestEntry, "unsupported size of the indexer's heads");
  require(!hadamard || std::has_single_bit(unsigned(width)),
          "the Hadamard transform needs a power of two");
  require(encoding != Encoding::kFp4 || (width % kFp4Group == 0 && width <= 4 * kFp4Group),
          "MXFP4 needs heads of 32, 64, 96 or 128");
  return {encoding, width, hadamard};
}

struct ShapedVectors {
  IndexVectors vectors;
  int outer, inner;
};

// `Byte` is const unless the op writes to them.
template <class Byte>
ShapedVectors read_vectors(nb::handle given, const IndexFormat& format, bool needs_scales) {
  const auto grid = [](const auto& array, const char* name, std::initializer_list<int> shape) {
    const auto bytes = grid_of(array, name, shape);
    return Grid<uint8_t>{const_cast<uint8_t*>(bytes.data), bytes.outer, bytes.inner};
  };
  const auto values = field<Array<Byte, 3>>(given, "values");
  const auto scales = field<std::optional<Array<Byte, 3>>>(given, "scales");
  const int outer = extent(values, 0), inner = extent(values, 1);
  require(scales || !needs_scales, "the scales are missing");
  return {{grid(values, "values", {outer, inner, format.value_bytes()}),
           scales ? grid(*scales, "scales", {outer, inner, 4}) : Grid<uint8_t>{}},
          outer,
          inner};
}

}  // namespace whimbrel
