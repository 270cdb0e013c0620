// Replays the integer arithmetic that _recording.py recorded, on other inputs.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "kernels.h"

namespace anypad {

class Tape {
 public:
  // An operation and two operands. The operands index earlier instructions, except in an input or a
  // constant.
  using Instruction = std::array<Index, 3>;

  Tape(std::vector<Instruction> instructions, std::size_t inputs);
  std::size_t size() const { return instructions_.size(); }

  // Writes the value of each instruction. False if a guard fails, or a value passes 64 bits.
  bool replay(const std::vector<Index>& inputs, Index* values) const;

 private:
  std::vector<Instruction> instructions_;
  std::size_t inputs_;
};

}  // namespace anypad
