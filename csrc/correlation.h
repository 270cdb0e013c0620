// A correlation with a boundary, read from the integers that _engines/native/filters.py writes:
//
//   correlation: is float64, floats per number, floats per cell, is separable, buffers, the
//                result's offset in bytes, rank, axes
//   axis:        the numbers of a FilterAxis, and the ghost cells of each side that has some
//   ghost cells: buffer, terms, and for each cell a share, and a source and a weight per term. With
//                -1 terms the buffer is a slab, and its strides follow.
//
// The last three axes are planes, rows and cells. A task copies a tile of each plane's extension to
// scratch memory, a few rows ahead of the windows that read them. So the sums meet no edge, and all
// taps lie at fixed offsets. A ring holds the planes that one window spans. A dilated axis is taken
// in phases, within which it is not dilated. Nothing in the integers is trusted.
#pragma once

#include "extension.h"
#include "threads.h"

namespace anypad {

class Correlation {
 public:
  // What a run writes. For the weights' gradient, it reads the result's, and adds to float64s.
  enum class Goal { kResult, kResultWithZeroTaps, kWeightGradient };
  static Goal goal_of(Index number) {
    require(0 <= number && number <= Index(Goal::kWeightGradient), "there is no such goal");
    return Goal(number);
  }

  Correlation(const Index* code, const Index* end, const Kernels& kernels);

  // The bytes of a buffer that a run touches.
  Needs::Need need(size_t buffer, Goal goal) const;
  void run(char* const* buffers, Goal goal, Team team) const;

  Index item(size_t buffer) const { return buffer == kWeights ? float_ : parts_ * float_; }
  size_t passed_in = 0;
  Index bytes = 0;  // The memory traffic that would take as long as one run.

 private:
  class Worker;
  // How an axis is cut: each phase of its dilation into `tiles` of `length` windows.
  struct Cut {
    Index length, tiles, phases;
  };

  FilterAxis read_axis(Reader& reader, int rank) const;
  void measure();
  void cut();

  const FilterKernels* kernels_;
  Index float_, parts_, packet_, result_offset_;
  bool is_separable_, is_flat_, streams_;
  int kernel_axes_ = 0;  // The kernel varies along this many of the first axes.
  std::vector<FilterAxis> axes_;
  std::vector<Cut> cuts_;
  Needs needs_;
  Index taps_ = 1, planes_ = 1, weights_ = 1;  // Of one kernel, of its ring, and of all kernels.
  Index tasks_ = 1, kernel_count_ = 1;
  Index pf_, dist_, lead_, pitch_, plane_bytes_, band_;  // A band is the rows that are summed at once.
};

}  // namespace anypad
