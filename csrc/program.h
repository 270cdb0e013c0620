// A list of steps, read from the integers that _engines/native/programs.py writes:
//
//   program: bytes of a cell, float format or -1, buffers passed in, rows before tables, steps
//   step:     kind, joins, axis, parameter, rank, a length per axis, a count, views
//   view:    buffer, offset in bytes, and for each axis: stride, size, first, a count, segments
//   segment: length, phase, a count, runs. With no runs it holds the fill.
//   run:     source, step, length
//
// Buffer -1 is the program's constants. Those past the ones that are passed in are scratch, which
// each run allocates. Nothing in the integers is trusted.
#pragma once

#include <memory>
#include <string>
#include <variant>

#include "adjoint_sum.h"
#include "copy.h"
#include "sweep.h"

namespace anypad {

class Program {
 public:
  // Where a copy or an adjoint sum finds its two arrays and its fill.
  struct Address {
    int buffer;
    Index offset;
    char* in(char* const* buffers) const { return buffers[buffer] + offset; }
  };
  struct CopyPass {
    std::shared_ptr<const Copy> copy;
    Address source, target, fill;
    Index rows_before_tables;
  };
  struct SumPass {
    std::shared_ptr<const AdjointSum> sum;
    Address sums, gradient;
  };
  using Pass = std::variant<CopyPass, SumPass, Sweep>;

  Program(const Index* code, const Index* end, std::shared_ptr<const std::string> constants,
          const Kernels& kernels);

  // Counts one more run of each copy, and compiles tables for those that now repay them. Other
  // threads may be running the copies that it replaces, so the caller holds a lock.
  std::vector<std::shared_ptr<const Copy>> count_run();
  void run(char* const* buffers, const std::vector<std::shared_ptr<const Copy>>& copies,
           Team team) const;

  Index item() const { return item_; }  // The bytes of a cell.

  // Buffer numbers here are one more than in the integers, so the constants are number 0.
  const std::shared_ptr<const std::string> constants;
  Needs needs;
  size_t passed_in = 0;
  Index bytes = 0;  // The memory traffic of one run.

 private:
  void add_copy(Step& step, Index rows_before_tables);
  void add_sum(Step& step, int format);
  void repeat_over_slices();
  void run_passes(char* const* buffers, const std::vector<std::shared_ptr<const Copy>>& copies,
                  Team team) const;

  const Kernels& kernels_;
  Index item_ = 0;
  std::vector<Pass> passes_;
  Step slices_{};
  Index slice_count_ = 1;
};

// The memory of one run. `find(i, need)` gives the i-th array that is passed in.
class Buffers {
 public:
  template <class Find>
  Buffers(const Program& program, Find&& find) : all_(program.needs.all.size()) {
    all_[0] = const_cast<char*>(program.constants->data());  // It is never written.
    for (size_t i = 1; i < all_.size(); ++i) {
      const Needs::Need& need = program.needs.all[i];
      if (!need.is_used) continue;
      all_[i] = i <= program.passed_in ? find(i - 1, need)
                                       : scratch_.emplace_back(new char[need.extent.high]).get();
    }
  }

  char* const* data() const { return all_.data(); }

 private:
  std::vector<char*> all_;
  std::vector<std::unique_ptr<char[]>> scratch_;
};

}  // namespace anypad
