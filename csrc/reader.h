// Reads the integers that Python wrote for a job, and checks their ranges.
#pragma once

#include <cstring>

#include "geometry.h"

namespace anypad {

class Reader {
 public:
  Reader(const Index* code, const Index* end) : at_(code), end_(end) {}
  bool is_done() const { return at_ == end_; }

  Index any() {
    require(at_ != end_, "the program ends too soon");
    return *at_++;
  }

  Index within(Index low, Index high) {
    const Index number = any();
    require(low <= number && number <= high, "a number of the program is out of range");
    return number;
  }

  // A double, which was written as the integer that has its bits.
  double real() {
    const Index bits = any();
    double number;
    std::memcpy(&number, &bits, sizeof number);
    return number;
  }

 private:
  const Index *at_, *end_;
};

}  // namespace anypad
