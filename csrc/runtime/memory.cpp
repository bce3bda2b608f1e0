#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <new>

namespace whimbrel {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kChunk = size_t{256} << 20;
// Address space that a large buffer must leave. A step survives a failed allocation, but Python and
// its libraries, which would otherwise be the next to fail, do not.
constexpr size_t kSpare = size_t{8} << 20;

// AddressSanitizer sees an overrun only past an allocation of the exact size.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactSizes = true;
#else
constexpr bool kExactSizes = false;
#endif

}  // namespace

Buffer allocate(size_t bytes) {
  if (bytes < kHugePage || kExactSizes) {
    auto* data = static_cast<std::byte*>(operator new(bytes, std::align_val_t{kLine}));
    std::memset(data, 0, bytes);
    return Buffer(data, [](std::byte* p) { operator delete(p, std::align_val_t{kLine}); });
  }
  const size_t length = bytes + -bytes % kHugePage + kHugePage;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* mapping = mmap(nullptr, length + kSpare, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  munmap(static_cast<std::byte*>(mapping) + length, kSpare);
  auto* data = static_cast<std::byte*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);  // only advice: small pages work too
#endif
  return Buffer(data, [=](std::byte*) { munmap(mapping, length); });
}

Buffer WeightHeap::take(size_t bytes) {
  if (kExactSizes) return allocate(bytes);
  bytes += -bytes % kLine;
  if (!chunk_ || used_ + bytes > size_) {
    size_ = std::max(bytes, kChunk);
    chunk_ = allocate(size_);
    used_ = 0;
  }
  used_ += bytes;
  return Buffer(chunk_, chunk_.get() + used_ - bytes);
}

Buffer Arena::take(size_t bytes) {
  const size_t size = kExactSizes ? bytes : std::bit_ceil(std::max(bytes, kLine));
  std::vector<Buffer>& blocks = free_[size];
  if (blocks.empty()) blocks.push_back(all_[size].emplace_back(allocate(size)));
  Buffer block = std::move(blocks.back());
  blocks.pop_back();
  return Buffer(block.get(),
                [arena = shared_from_this(), block, size, born = generation_](std::byte*) {
                  if (born == arena->generation_) arena->free_[size].push_back(block);
                });
}

void Arena::reclaim() {
  free_ = all_;
  ++generation_;
}

}  // namespace whimbrel
