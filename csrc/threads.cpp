#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#endif

namespace anypad {
namespace {

#ifdef __linux__
// The cores that the process may use. With OMP_PROC_BIND, OpenMP binds the main thread to one
// place, and new threads inherit that. So add OpenMP's places, which still list all the cores.
cpu_set_t usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores)) CPU_ZERO(&cores);
  const auto count_places = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_places"));
  const auto count = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_get_place_num_procs"));
  const auto list =
      reinterpret_cast<void (*)(int, int*)>(dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids"));
  for (int place = 0; count_places && count && list && place < count_places(); ++place) {
    std::vector<int> found(count(place));
    list(place, found.data());
    for (const int core : found) CPU_SET(core, &cores);
  }
  return cores;
}
#endif

// Work stealing: each thread works through a lane of neighbouring tasks, then helps with the other
// lanes. So a thread keeps to its own pages, and one that starts late or never delays nobody.
class Batch {
 public:
  Batch(Index tasks, int threads, const std::function<void(Index)>& run)
      : lanes_(threads), run_(run) {
    const Index share = (tasks + threads - 1) / threads;
    for (int i = 0; i < threads; ++i) {
      lanes_[i].next = i * share;
      lanes_[i].end = std::min(tasks, (i + 1) * share);
    }
  }

  void work() {
    const size_t own = std::this_thread::get_id() == caller_ ? 0 : ++helpers_;
    for (size_t i = 0; i < lanes_.size(); ++i) {
      Lane& lane = lanes_[(own + i) % lanes_.size()];
      for (Index task; (task = lane.next++) < lane.end;) run_(task);
    }
  }

 private:
  struct alignas(64) Lane {
    std::atomic<Index> next;
    Index end;
  };
  std::vector<Lane> lanes_;
  const std::function<void(Index)>& run_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<size_t> helpers_{0};
};

// Our own helper threads, which serve one caller at a time.
class Pool {
 public:
  void run(Batch& batch, int helpers) {
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return batch.work();  // Another caller has the helpers, so work alone.
    try {
      while (int(threads_.size()) < helpers) {
        threads_.emplace_back([this] { serve(); });
        avoided_core_ = -1;
      }
    } catch (const std::system_error&) {
      // No more threads can be started. The existing ones share the work.
    }
    keep_helpers_off_this_core();
    offer(&batch, helpers);
    for (int i = 0; i < helpers; ++i) wake_.notify_one();
    batch.work();
    offer(nullptr, 0);
    while (working_ > 0) std::this_thread::yield();
  }

 private:
  // Linux tends to wake a thread on its waker's core, where the two could not run in parallel.
  void keep_helpers_off_this_core() {
#ifdef __linux__
    const int core = sched_getcpu();
    if (core == avoided_core_ || core < 0) return;
    avoided_core_ = core;
    cpu_set_t cores = usable_cores();
    CPU_CLR(core, &cores);
    for (std::thread& thread : threads_) {
      pthread_setaffinity_np(thread.native_handle(), sizeof cores, &cores);
    }
#endif
  }

  void offer(Batch* batch, int seats) {
    const std::lock_guard lock(mutex_);
    batch_ = batch;
    seats_ = seats;
    ++offers_;
  }

  [[noreturn]] void serve() {
    using Clock = std::chrono::steady_clock;
    for (;;) {
      // Waking a sleeping thread takes as long as a small job, so spin briefly for the next one.
      const auto bedtime = Clock::now() + std::chrono::microseconds(200);
      const unsigned seen = offers_;
      while (seats_ == 0 && offers_ == seen && Clock::now() < bedtime) {
      }
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return seats_ > 0 || offers_ != seen; });
      if (seats_ == 0) continue;  // Too late for that job, but in time for the next.
      --seats_;
      ++working_;
      Batch* batch = batch_;
      lock.unlock();
      batch->work();
      --working_;
    }
  }

  std::mutex turn_, mutex_;
  std::condition_variable wake_;
  Batch* batch_ = nullptr;
  std::atomic<int> seats_{0}, working_{0};
  std::atomic<unsigned> offers_{0};
  std::vector<std::thread> threads_;
  int avoided_core_ = -1;
};

// Runs a batch with another library's threads. One may start after the batch is done, so it reaches
// the batch through a shared Loan, which is null by then.
void run_on_lent_threads(Batch& batch, int helpers, const Lender& lend) {
  struct Loan {
    std::atomic<Batch*> batch{nullptr};
    std::atomic<int> working{0};
  };
  using Share = std::shared_ptr<Loan>;
  const auto help = [](void* argument) {
    const std::unique_ptr<Share> share(static_cast<Share*>(argument));
    Loan& loan = **share;
    ++loan.working;
    if (Batch* open = loan.batch) open->work();
    --loan.working;
  };
  const Share loan = std::make_shared<Loan>();
  loan->batch = &batch;
  for (int i = 0; i < helpers; ++i) {
    Share* share = new (std::nothrow) Share(loan);
    if (share && !lend(help, share)) delete share;
  }
  batch.work();
  loan->batch = nullptr;
  while (loan->working > 0) std::this_thread::yield();
}

// Never destroyed: its threads outlive every static destructor.
Pool* pool = new Pool;

#ifdef _WIN32
bool run_on_openmp(Batch&, int) { return false; }
#else
std::atomic<int (*)(int)> pause_openmp{nullptr};
bool forked = false;

// A forked child inherits a pool's state without its threads. So the child gets a new pool of ours.
// OpenMP would hang, in PyTorch's operations too, so any OpenMP team that we may have started is
// ended before the fork.
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] {
      constexpr int kSoftPause = 1;
      if (const auto pause = pause_openmp.load()) pause(kSoftPause);
    },
    nullptr,
    [] {
      pool = new Pool;
      forked = true;
    });

bool run_on_openmp(Batch& batch, int threads) {
  if (forked) return false;
  using Parallel = void(void (*)(void*), void*, unsigned, unsigned);
  static const auto parallel = reinterpret_cast<Parallel*>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (!parallel || !pause) return false;
  pause_openmp = pause;
  parallel([](void* self) { static_cast<Batch*>(self)->work(); }, &batch, threads, 0);
  return true;
}
#endif

}  // namespace

int count_cores() {
#ifdef __linux__
  if (const cpu_set_t cores = usable_cores(); CPU_COUNT(&cores) > 0) return CPU_COUNT(&cores);
#endif
  return std::max(1, int(std::thread::hardware_concurrency()));
}

void parallel_for(Index tasks, Index bytes, Team team, const std::function<void(Index)>& run) {
  const int threads = int(std::min({Index{team.threads}, tasks, bytes / kBytesPerThread}));
  if (threads <= 1) {
    for (Index task = 0; task < tasks; ++task) run(task);
    return;
  }
  Batch batch(tasks, threads, run);
  if (team.lender) return run_on_lent_threads(batch, threads - 1, *team.lender);
  // OpenMP gets the whole team, because it ends and restarts threads when a team's size changes.
  if (!team.borrow_openmp || !run_on_openmp(batch, team.threads)) pool->run(batch, threads - 1);
}

}  // namespace anypad
