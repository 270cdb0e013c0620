// A correlation with a boundary, read from the integers that _engines/native/filters.py writes:
//
//   correlation: is float64, floats per number, floats per cell, is separable, buffers, the
//                result's offset in bytes, rank, axes
//   axis:        the numbers of a FilterAxis, and the ghost cells of each side that has some
//   ghost cells: buffer, a count, runs. With no runs the buffer is a slab, and its strides follow.
//   run:         length, share, a count, and for each term a source, a step and a weight
//
// The last three axes are planes, rows and cells. Those along which the kernel varies come first.
// Nothing in the integers is trusted.
#pragma once

#include "extension.h"
#include "threads.h"

namespace anypad {

// What a run writes. For the weights' gradient, it reads the result's, and adds to float64s.
enum class Goal { kResult, kResultWithZeroTaps, kResultOfComplexWeights, kWeightGradient };

inline Goal goal_of(Index number) {
  require(0 <= number && number <= Index(Goal::kWeightGradient), "there is no such goal");
  return Goal(number);
}

class Correlation {
 public:
  Correlation(const Index* code, const Index* end, const Kernels& kernels);

  // The bytes of a buffer that a run touches.
  Needs::Need need(size_t buffer, Goal goal) const;
  void run(char* const* buffers, Goal goal, Team team) const;

  Index item(size_t buffer) const { return buffer == kWeights ? float_ : parts_ * float_; }
  size_t passed_in = 0;
  Index bytes = 0;  // The memory traffic that would take as long as one run.

 private:
  friend class TileWorker;
  // How an axis is cut: each phase of its dilation into `tiles` of `length` windows.
  struct Cut {
    Index length, tiles, phases;
  };

  FilterAxis read_axis(Reader& reader, int rank) const;
  void count_weights();
  void measure();
  void cut();

  const FilterKernels* kernels_;
  Index float_, parts_, packet_, cell_, result_offset_;
  bool is_separable_, has_ring_ = false, prefetches_, streams_;
  std::vector<FilterAxis> axes_;
  Needs needs_;
  int kernel_axes_ = 0;
  Index kernel_count_ = 1, weight_count_ = 1;
  Index taps_ = 1, planes_ = 1;  // Of one window.
  std::vector<Cut> cuts_;
  Index tasks_ = 1, pitch_, plane_bytes_, band_;
  Index between_taps_;  // The cells between two taps of a row in scratch.
};

}  // namespace anypad
