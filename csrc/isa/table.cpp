#include "isa/kernels.h"

namespace whimbrel::WHIMBREL_ISA {

extern const KernelTable kTable;
const KernelTable kTable{
    .multiplies_bfloats = kHasTiles,
    .prefers_one_stream = false,
    .prepare = prepare,
    .multiply = multiply,
    .embed = embed,
    .rope_store = rope_store,
    .attend = attend,
    .merge = merge,
    .norm = norm,
    .gate = gate,
    .map = map,
    .combine = combine,
    .round_weights = round_weights,
    .sample = sample,
    .logprobs = logprobs,
    .rotate = rotate,
    .index_queries = index_queries,
    .store_entries = store_entries,
    .compress = compress,
    .attend_latents = attend_latents,
    .merge_latents = merge_latents,
    .index_logits = index_logits,
    .read_streams = read_streams,
    .write_streams = write_streams,
    .probe = probe,
};

}  // namespace whimbrel::WHIMBREL_ISA
