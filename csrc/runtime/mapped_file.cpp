#include "runtime/mapped_file.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <utility>

namespace whimbrel {
namespace {

// A lock for the signal handler, which may not use a mutex. No thread touches a mapping while it
// holds this lock, so a fault never waits for its own thread.
class SpinLock {
 public:
  void lock() {
    while (taken_.test_and_set(std::memory_order_acquire)) continue;
  }
  void unlock() { taken_.clear(std::memory_order_release); }

 private:
  std::atomic_flag taken_;
};

struct Mapping {
  size_t length;
  std::atomic<bool>* failed;
};

SpinLock registry_lock;
auto& mappings = *new std::map<std::byte*, Mapping>;  // never destroyed: arrays may outlive statics
struct sigaction earlier_action;

bool replace_with_zeros(std::byte* address) {
  const std::lock_guard held(registry_lock);
  const auto next = mappings.upper_bound(address);
  if (next == mappings.begin()) return false;
  const auto& [start, mapping] = *std::prev(next);
  if (address >= start + mapping.length) return false;
  *mapping.failed = true;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  return mmap(start, mapping.length, PROT_READ, flags, -1, 0) != MAP_FAILED;
}

void on_bus_error(int, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;  // and not sent by `kill`
  if (is_fault && replace_with_zeros(static_cast<std::byte*>(info->si_addr))) return;
  // Not one of our mappings. The earlier handler gets it only once, since it may pass it back.
  const struct sigaction earlier = std::exchange(earlier_action, {});
  sigaction(SIGBUS, &earlier, nullptr);
  if (!is_fault) raise(SIGBUS);  // a fault repeats when the handler returns
}

// Installs the SIGBUS handler. It is called for each mapping, since another library may have
// replaced the handler meanwhile.
void catch_bus_errors() {
  struct sigaction ours = {}, current = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &ours, &current);
  if (current.sa_sigaction != on_bus_error) earlier_action = current;
}

}  // namespace

Buffer MappedFile::map(size_t offset, size_t length) const {
  const size_t lead = offset % sysconf(_SC_PAGESIZE), whole = lead + length;
  void* mapping = mmap(nullptr, whole, PROT_READ, MAP_SHARED, descriptor_, offset - lead);
  if (mapping == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(mapping);
  {
    const std::lock_guard held(registry_lock);
    catch_bus_errors();
    mappings[start] = {whole, failed_.get()};
  }
  return Buffer(start + lead, [start, whole, keeps_flag = failed_](std::byte*) {
    {
      const std::lock_guard held(registry_lock);
      mappings.erase(start);
    }
    munmap(start, whole);
  });
}

}  // namespace whimbrel
