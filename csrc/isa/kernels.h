// This tier's entries in the kernel table.
#pragma once

#include "kernels/table.h"

namespace whimbrel::WHIMBREL_ISA {

void prepare(const PrepareArgs&, int task, std::byte* scratch);
void multiply(const MultiplyArgs&, int task, std::byte* scratch);
void embed(const EmbedArgs&, int task, std::byte* scratch);
void rope_store(const RopeArgs&, int task, std::byte* scratch);
void attend(const AttentionArgs&, int task, std::byte* scratch);
void merge(const AttentionArgs&, int task, std::byte* scratch);
void norm(const NormArgs&, int task, std::byte* scratch);
void gate(const GateArgs&, int task, std::byte* scratch);
void map(const MapArgs&, int task, std::byte* scratch);
void combine(const CombineArgs&, int task, std::byte* scratch);
void round_weights(const RoundArgs&, int task, std::byte* scratch);
void sample(const SampleArgs&, int task, std::byte* scratch);
void logprobs(const LogprobArgs&, int task, std::byte* scratch);
void rotate(const RotateArgs&, int task, std::byte* scratch);
void index_queries(const QueryArgs&, int task, std::byte* scratch);
void store_entries(const StoreArgs&, int task, std::byte* scratch);
void compress(const CompressArgs&, int task, std::byte* scratch);
void attend_latents(const LatentArgs&, int task, std::byte* scratch);
void merge_latents(const LatentArgs&, int task, std::byte* scratch);
void index_logits(const IndexArgs&, int task, std::byte* scratch);
void read_streams(const ReadStreamsArgs&, int task, std::byte* scratch);
void write_streams(const WriteStreamsArgs&, int task, std::byte* scratch);
void probe(const ProbeArgs&, int task, std::byte* scratch);

#ifdef WHIMBREL_AMX
constexpr bool kHasTiles = true;
#else
constexpr bool kHasTiles = false;
#endif

}  // namespace whimbrel::WHIMBREL_ISA
