// Thin steps: copies and the steps that compute, as plain loops over strided blocks.
//
// A step is cut wherever a run of one of its views ends, so that in each block every view has one
// stride per axis. Steps that follow each other may share a sweep, and so one pass over memory.
#pragma once

#include "step.h"
#include "threads.h"

namespace anypad {

class Sweep {
 public:
  static constexpr int kMaxAxes = 16;

  // `item` is the bytes of a cell that is copied. Sums are of floats in the given format.
  Sweep(Index item, int format, const Kernels& kernels)
      : item_(item), format_(format), kernels_(&kernels) {}

  bool can_add(
      const Step& step) const;  // True if the step is cut into the same tasks as this sweep.
  void add(const Step& step, Needs& needs);
  void run(char* const* buffers, Team team) const;

  Index bytes = 0;  // The memory traffic of one run.

 private:
  struct Operand {
    int buffer;
    Index offset, strides[kMaxAxes];
  };
  // A block's loops. A kernel runs two of them, `inner` and `second`, which may be -1.
  struct Nest {
    int rank, inner, second;
    Index packet;
  };
  struct Block {
    Kind kind;
    int axis;
    Index parameter, lengths[kMaxAxes];
    std::vector<Operand> operands;
    // Made once, with `loops`, if there is no task axis, since every run then has the same.
    Nest nest;
    std::vector<Loop> loops;
  };

  void cut(const Step& step, size_t axis, const Block& block, Needs& needs);
  Nest make_loops(const Block& block, Index tile, Loop* loops) const;
  void run_block(const Block& block, Nest nest, const Loop* loops, Index begin,
                 char* const* buffers) const;

  Index item_;
  int format_;
  const Kernels* kernels_;
  std::vector<Block> blocks_;
  std::vector<Index> lengths_;  // The lengths of the first step.
  int task_axis_ = -1;
};

}  // namespace anypad
