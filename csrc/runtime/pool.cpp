#include "runtime/pool.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

namespace whimbrel {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpin = 300us;    // longer than any gap within a step
constexpr auto kLinger = 2ms;    // longer than Python's work between two steps
constexpr int kNeighbours = 15;  // that a worker steals from; only the caller looks at everyone

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Ready, class Pause>
bool poll_for(std::chrono::microseconds limit, Ready ready, Pause pause) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  do {
    for (int i = 0; i < 32; ++i) {
      pause();
      if (ready()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

bool is_empty(uint64_t range) { return range >> 32 == static_cast<uint32_t>(range); }

// Takes the first or the last task of a range, or returns -1.
int claim(std::atomic<uint64_t>& shared, bool first) {
  uint64_t range = shared.load(std::memory_order_relaxed);
  while (!is_empty(range)) {
    if (shared.compare_exchange_weak(range, first ? range + (uint64_t{1} << 32) : range - 1)) {
      return static_cast<int>(first ? range >> 32 : static_cast<uint32_t>(range) - 1);
    }
  }
  return -1;
}

}  // namespace

Pool::Pool(int threads) : workers_(threads) {
  try {
    for (int i = 1; i < threads; ++i) workers_[i].thread = std::thread(&Pool::serve, this, i);
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  stopping_ = true;
  ++alarm_;
  alarm_.notify_all();
  for (Worker& worker : workers_) {
    // In a forked child a handle is stale, and may even name one of the child's own threads.
    if (getpid() != process_) std::construct_at(&worker.thread);
    if (worker.thread.joinable()) worker.thread.join();
  }
}

void Pool::run(std::span<const Launch> launches) {
  for (const Launch& launch : launches) {
    if (launch.scratch_bytes > scratch_bytes_) {
      for (Worker& worker : workers_) worker.scratch = allocate(launch.scratch_bytes);
      scratch_bytes_ = launch.scratch_bytes;
    }
    const int tasks = launch.tasks.count();
    if (tasks > 1 && threads() > 1) {
      share(launch, tasks);
    } else {
      for (int task = 0; task < tasks; ++task) launch(task, workers_[0].scratch.get());
    }
  }
}

void Pool::share(const Launch& launch, int tasks) {
  launch_ = &launch;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto border = [&](uint64_t i) { return (i * tasks + threads() - 1) / threads(); };
  for (int i = threads() - 1; i >= 0; --i) {
    workers_[i].range.store(border(i) << 32 | border(i + 1), std::memory_order_release);
  }
  // Unfenced, so this can miss a thread just as it falls asleep. Its tasks are then stolen, and the
  // next launch wakes it.
  if (sleepers_.load(std::memory_order_relaxed)) {
    ++alarm_;
    alarm_.notify_all();
  }
  work(0, threads());
  await_completion();
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Pool::work(int self, int victims) {
  int done = 0;
  for (int i = 0; i < victims; ++i) {
    auto& range = workers_[(self + i) % threads()].range;
    for (int task; (task = claim(range, i == 0)) >= 0; ++done) {
      try {
        (*launch_)(task, workers_[self].scratch.get());
      } catch (...) {
        const std::lock_guard lock(error_mutex_);
        error_ = std::current_exception();
      }
    }
  }
  if (done && unfinished_.fetch_sub(done) == done && caller_asleep_) unfinished_.notify_one();
}

void Pool::serve(int self) {
  while (await_tasks(self)) work(self, std::min(threads(), 1 + kNeighbours));
}

bool Pool::await_tasks(int self) {
  const auto ready = [&] { return !is_empty(workers_[self].range) || stopping_; };
  while (!poll_for(kSpin, ready, relax) && !poll_for(kLinger, ready, std::this_thread::yield)) {
    const int alarm = alarm_;
    ++sleepers_;
    if (!ready()) alarm_.wait(alarm);
    --sleepers_;
  }
  return !stopping_;
}

void Pool::await_completion() {
  if (poll_for(kSpin, [&] { return unfinished_ == 0; }, relax)) return;
  // The last task's thread may have lost its core. Sleeping offers it this one.
  caller_asleep_ = true;
  for (int left; (left = unfinished_) != 0;) unfinished_.wait(left);
  caller_asleep_ = false;
}

}  // namespace whimbrel
