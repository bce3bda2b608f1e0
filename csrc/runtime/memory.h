// Allocators for weights, which live as long as the model, and for activations, which are reused.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

namespace whimbrel {

// Reference-counted memory, aligned to a cache line.
using Buffer = std::shared_ptr<std::byte>;

// Allocates zeroed memory. A large buffer is on huge pages, and costs nothing until it is touched.
Buffer allocate(size_t bytes);

// Allocates matrices back to back, so that small ones share huge pages too: decode reads every page
// of the model for each token.
class WeightHeap {
 public:
  Buffer take(size_t bytes);

 private:
  Buffer chunk_;
  size_t used_ = 0, size_ = 0;
};

// Allocates activations. A block goes back to the arena, never to the system, when its last owner
// drops it. A recording can therefore keep plain pointers, and a step reuses the same few cached
// blocks in every layer. Not thread-safe: blocks are taken and dropped with the GIL held.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  Buffer take(size_t bytes);

  // Marks all blocks as free, even those in use. Their owners may go on reading them, until the
  // next owner writes.
  void reclaim();

 private:
  std::map<size_t, std::vector<Buffer>> all_, free_;
  int generation_ = 0;
};

}  // namespace whimbrel
