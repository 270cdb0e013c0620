// Runs tasks on several threads.
#pragma once

#include <functional>

#include "kernels.h"

namespace anypad {

constexpr Index kTaskBytes = 64 << 10;
// The least work per thread. A smaller share is finished before a helper could start, and a team
// may wait long for a core that is busy.
constexpr Index kBytesPerThread = 128 << 10;

// Asks another library's thread pool to call a function soon. False if it never will.
using Lender = std::function<bool(void (*function)(void*), void* argument)>;

struct Team {
  int threads;
  // Use the OpenMP threads of the process, if it has any. PyTorch's keep spinning after each
  // operation, so threads of our own would have to fight them for the cores.
  bool borrow_openmp;
  const Lender* lender = nullptr;  // If set, borrow the threads of another library's pool.
};

// The cores that the process may run on.
int count_cores();

// Calls run(task) once for each task in [0, tasks). The tasks move `bytes` in all, and `run` must
// not throw.
void parallel_for(Index tasks, Index bytes, Team team, const std::function<void(Index)>& run);

}  // namespace anypad
