// The kernel that writes one cache entry for each token, which MLA and the indexer share.
#pragma once

#include "ops/indexer.h"

namespace whimbrel {

// Stores latents if `cache.scales` is null, and else the indexer's keys.
struct StoreArgs {
  Rows<const float> x;
  Norm norm;
  PartialRope rope;
  LatentFormat latent;
  IndexFormat index;
  IndexVectors cache;
  const int32_t *positions, *slots;
  int width, ratio, pages;
  Split tokens;
};

#ifndef WHIMBREL_ISA
// Completes `args`, which has its format, cache and width, and submits it.
void submit_store(Cpu& cpu, StoreArgs args, int entries, const Floats2& x, nb::handle norm,
                  nb::handle rope, nb::handle batch, int ratio);
#endif

}  // namespace whimbrel
