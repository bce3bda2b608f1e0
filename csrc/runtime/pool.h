// The thread pool. The caller is one of its workers.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "runtime/launch.h"
#include "runtime/memory.h"

namespace whimbrel {

// A work-stealing thread pool. Each thread gets a range of consecutive tasks, so that it can
// prefetch from one into the next, and then steals from the far end of the others' ranges. A launch
// ends when its tasks are done, without a barrier, so a preempted idle thread delays nobody.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool() { stop(); }

  int threads() const { return static_cast<int>(workers_.size()); }

  // Runs the launches in order. Rethrows what a task throws, and then skips the later launches.
  void run(std::span<const Launch> launches);

  // Ends the other threads. From then on the caller does all the work, as it does after a fork.
  void stop();

 private:
  struct alignas(128) Worker {
    std::atomic<uint64_t> range{0};  // first task << 32 | end
    Buffer scratch;
    std::thread thread;
  };

  void share(const Launch& launch, int tasks);
  void work(int self, int victims);
  void serve(int self);
  bool await_tasks(int self);
  void await_completion();

  const pid_t process_ = getpid();  // the one that has the threads
  std::vector<Worker> workers_;
  size_t scratch_bytes_ = 0;
  std::mutex error_mutex_;
  std::exception_ptr error_;

  alignas(128) const Launch* launch_ = nullptr;  // valid for a thread until it reports its tasks
  std::atomic<int> unfinished_{0};
  std::atomic<bool> caller_asleep_{false};

  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<int> alarm_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace whimbrel
