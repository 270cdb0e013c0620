// The adjoint sum: writes each cell of a dense source as the sum of the padded cells that read it.
#pragma once

#include "tables.h"
#include "threads.h"

namespace anypad {

class AdjointSum {
 public:
  AdjointSum(Geometry geometry, Float format, bool is_long, const Kernels& kernels);
  void run(char* source, const char* padded, Team team) const;

  const Geometry geometry;
  Index bytes = 0;  // The memory traffic of one run.

 private:
  struct Walk;

  const SumKernels& sums_;
  const SumKernels& wide_;  // Kernels for items that are already widened to sums.
  Index widening_;          // Bytes of a sum per byte of an item.
  Tables tables_;
  Tasks tasks_;
};

}  // namespace anypad
