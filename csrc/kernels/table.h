// The kernels that are compiled once for each instruction set.
#pragma once

#include "kernels/attention.h"
#include "kernels/experts.h"
#include "kernels/latent.h"
#include "kernels/product.h"
#include "kernels/rowwise.h"
#include "kernels/sampling.h"
#include "kernels/streams.h"

namespace whimbrel {

// Measures a limit of the machine. A task reads its share of `data`, or else runs `operations`
// multiplies and adds in the tier's fastest instructions.
struct ProbeArgs {
  const std::byte* data;
  size_t bytes_each;
  int streams;  // read side by side
  Arithmetic arithmetic;
  int64_t operations;
};

struct KernelTable {
  bool multiplies_bfloats;  // without widening them first
  bool prefers_one_stream;  // from memory, to several side by side
  Kernel<PrepareArgs> prepare;
  Kernel<MultiplyArgs> multiply;
  Kernel<EmbedArgs> embed;
  Kernel<RopeArgs> rope_store;
  Kernel<AttentionArgs> attend, merge;
  Kernel<NormArgs> norm;
  Kernel<GateArgs> gate;
  Kernel<MapArgs> map;
  Kernel<CombineArgs> combine;
  Kernel<RoundArgs> round_weights;
  Kernel<SampleArgs> sample;
  Kernel<LogprobArgs> logprobs;
  Kernel<RotateArgs> rotate;
  Kernel<QueryArgs> index_queries;
  Kernel<StoreArgs> store_entries;
  Kernel<CompressArgs> compress;
  Kernel<LatentArgs> attend_latents;
  Kernel<LatentArgs> merge_latents;
  Kernel<IndexArgs> index_logits;
  Kernel<ReadStreamsArgs> read_streams;
  Kernel<WriteStreamsArgs> write_streams;
  Kernel<ProbeArgs> probe;
};

}  // namespace whimbrel
