// Runs a job that Python asked for: with how many threads, and with or without the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <exception>
#include <thread>

#include "threads.h"

namespace anypad {

// Calling `find_team` takes as long as a small job, so only a large one asks.
inline Team team_for(Index bytes, nanobind::handle find_team) {
  if (bytes < 2 * kBytesPerThread) return {1, false};
  const nanobind::object found = find_team();
  return {nanobind::cast<int>(found[0]), nanobind::cast<bool>(found[1])};
}

// Reacquires the GIL. While the interpreter exits, Python before 3.14 ends a thread that asks for
// the GIL by unwinding its stack, which aborts in C++. Such a thread waits here for the process to
// end instead.
inline void take_gil(PyThreadState* state) {
  struct WaitIfEnded {
    bool has_gil = false;
    ~WaitIfEnded() {
      while (!has_gil) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } wait;
  PyEval_RestoreThread(state);
  wait.has_gil = true;
}

// Runs `work` with the GIL released, unless the job is so small that releasing would cost more.
template <class Work>
void without_gil_if_large(Index bytes, Work&& work) {
  if (bytes < kTaskBytes) return work();
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  take_gil(state);
  if (error) std::rethrow_exception(error);
}

}  // namespace anypad
