// Which instruction sets this machine can run, and their kernels.
#pragma once

#include <string>
#include <vector>

#include "kernels/table.h"

namespace whimbrel {

struct Isa {
  std::string name;
  const KernelTable* kernels;
};

// Slowest first.
const std::vector<Isa>& supported_isas();

}  // namespace whimbrel
