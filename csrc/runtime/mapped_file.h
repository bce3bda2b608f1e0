// Read-only mappings of a file that survive its truncation.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "runtime/memory.h"

namespace whimbrel {

// Touching a page past a mapped file's end, or one that the disk cannot give, raises SIGBUS. Here
// such a mapping turns to zeros instead, and `failed` tells the owner to discard what it read.
class MappedFile {
 public:
  explicit MappedFile(int descriptor) : descriptor_(descriptor) {}

  // Maps a range until its last owner drops it, even if the descriptor is closed first. Returns
  // null on failure, and sets `errno`.
  Buffer map(size_t offset, size_t length) const;

  bool failed() const { return *failed_; }

 private:
  int descriptor_;
  std::shared_ptr<std::atomic<bool>> failed_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace whimbrel
