// The all-reduce of ranks on one host, through memory that they all map.
//
// Each rank copies its rows to a slot of its own, waits for the others, and adds up all the slots
// in the order of the ranks. So all get the same bits, whatever else is in the batch.
#ifndef WHIMBREL_ISA
#include <atomic>
#include <chrono>
#include <thread>

#include "ops/family.h"

namespace whimbrel {
namespace {

using namespace std::chrono_literals;

constexpr int kSlotFloats = 1 << 18;  // few enough to be added while they are still in a cache
constexpr auto kPoll = 5ms;           // longer than ranks drift apart while each has its cores
constexpr auto kNap = 50us;

// One rank's part of the memory, which starts as zeros. Rounds take turns with the two slots: by
// the time that a rank has passed one round's barrier, all have read the slots of the round before.
struct Mailbox {
  alignas(kLine) std::atomic<uint64_t> rounds;  // whose barriers this rank has reached
  alignas(kLine) float slots[2][kSlotFloats];
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would belong to one process");

// One rank's view of the memory.
struct SharedSum {
  SharedSum(const Array<uint8_t, 1>& memory, int rank, int ranks)
      : memory(memory), boxes(reinterpret_cast<Mailbox*>(memory.data())), rank(rank), ranks(ranks) {
    require(rank >= 0 && rank < ranks, "the rank is out of range");
    contiguous(memory, "memory", {ranks * static_cast<int>(sizeof(Mailbox))});
    require(reinterpret_cast<uintptr_t>(boxes) % alignof(Mailbox) == 0, "memory is not aligned");
  }

  Array<uint8_t, 1> memory;
  Mailbox* boxes;
  int rank, ranks;
  std::atomic<bool> aborted = false;  // not in the memory, which a forked child shares
};

// One round, for as many rows as a slot holds.
struct RoundArgs {
  const SharedSum* shared;
  Rows<float> x;
  int width;
  Split rows;

  Mailbox& own() const { return shared->boxes[shared->rank]; }
  Rows<float> slot(int owner, uint64_t round) const {
    return {shared->boxes[owner].slots[round % 2], width};
  }
};

void post(const RoundArgs& args, int task, std::byte*) {
  const Rows<float> slot = args.slot(args.shared->rank, args.own().rounds + 1);
  for (int row = args.rows[task].begin; row < args.rows[task].end; ++row) {
    std::copy_n(args.x[row], args.width, slot[row]);
  }
}

void barrier(const RoundArgs& args, int, std::byte*) {
  const uint64_t round = ++args.own().rounds;
  const auto deadline = std::chrono::steady_clock::now() + kPoll;
  for (int other = 0; other < args.shared->ranks; ++other) {
    while (args.shared->boxes[other].rounds < round) {
      if (args.shared->aborted) throw std::runtime_error("an all-reduce was aborted");
      if (std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kNap);
      }
    }
  }
}

void add_up(const RoundArgs& args, int task, std::byte*) {
  const uint64_t round = args.own().rounds;
  for (int row = args.rows[task].begin; row < args.rows[task].end; ++row) {
    float* total = args.x[row];
    const float* so_far = args.slot(0, round)[row];
    for (int other = 1; other < args.shared->ranks; ++other, so_far = total) {
      std::transform(so_far, so_far + args.width, args.slot(other, round)[row], total, std::plus{});
    }
  }
}

void all_reduce(Cpu& cpu, const Array<float, 2>& x, const SharedSum& shared) {
  const int rows = extent(x, 0), width = extent(x, 1);
  require(width >= 1 && width <= kSlotFloats, "the width of an all-reduce is out of range");
  const Rows<float> all = rows_of(x, "x", {rows, width});
  for (int first = 0, most = kSlotFloats / width; first < rows; first += most) {
    const Split split = cpu.split(std::min(most, rows - first), width);
    const Rows<float> part{all[first], all.stride};
    const RoundArgs args{&shared, part, width, split};
    cpu.submit(post, args, split.parts);
    cpu.submit(barrier, args, 1);
    cpu.submit(add_up, args, split.parts);
  }
}

}  // namespace

void bind_all_reduce(nb::module_& module, nb::class_<Cpu>& cpu) {
  module.attr("SHARED_SUM_BYTES") = sizeof(Mailbox);  // for each rank
  nb::class_<SharedSum>(module, "SharedSum")
      .def(nb::init<const Array<uint8_t, 1>&, int, int>(), "memory"_as_is, "rank"_a, "ranks"_a)
      .def("abort", [](SharedSum& self) { self.aborted = true; });
  cpu.def("all_reduce", all_reduce, "x"_as_is, "shared"_a);
}

}  // namespace whimbrel

#endif
