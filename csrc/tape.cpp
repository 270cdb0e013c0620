#include "tape.h"

#include <cmath>
#include <cstdlib>
#include <utility>

#include "geometry.h"

namespace anypad {
namespace {

// In the order of _recording.py.
enum Operation {
  kInput,
  kConstant,
  kAdd,
  kSub,
  kMul,
  kFloorDiv,
  kMod,
  kMin,
  kMax,
  kLess,
  kAtMost,
  kEqual,
  kUnequal,
};

// True if a number is small enough that adding or dividing it cannot overflow.
bool is_safe(Index number) { return -(Index{1} << 61) < number && number < Index{1} << 61; }

}  // namespace

Tape::Tape(std::vector<Instruction> instructions, size_t inputs)
    : instructions_(std::move(instructions)), inputs_(inputs) {
  for (size_t i = 0; i < size(); ++i) {
    const auto [operation, a, b] = instructions_[i];
    require(operation == kConstant || (operation == kInput && size_t(a) < inputs) ||
                (kAdd <= operation && operation <= kUnequal && size_t(a) < i && size_t(b) < i),
            "a bad instruction");
  }
}

bool Tape::replay(const std::vector<Index>& inputs, Index* values) const {
  if (inputs.size() != inputs_) return false;
  Index* next = values;
  for (const auto& [operation, first, second] : instructions_) {
    if (operation <= kConstant) {
      *next++ = operation == kInput ? inputs[first] : first;
      continue;
    }
    const Index a = values[first], b = values[second];
    Index& value = *next++ = 0;
    if (operation <= kMod && !(is_safe(a) && is_safe(b))) return false;
    switch (operation) {
      case kAdd:
        value = a + b;
        break;
      case kSub:
        value = a - b;
        break;
      case kMul:
        if (std::fabs(double(a) * double(b)) > 0x1p62) return false;
        value = a * b;
        break;
      case kFloorDiv:
      case kMod: {  // As in Python, the quotient rounds down.
        if (b == 0) return false;
        const Index quotient = a / b - (a % b != 0 && (a < 0) != (b < 0));
        value = operation == kMod ? a - quotient * b : quotient;
        break;
      }
      case kMin:
        value = std::min(a, b);
        break;
      case kMax:
        value = std::max(a, b);
        break;
      case kLess:
        if (a >= b) return false;
        break;
      case kAtMost:
        if (a > b) return false;
        break;
      case kEqual:
        if (a != b) return false;
        break;
      default:
        if (a == b) return false;
    }
  }
  return true;
}

}  // namespace anypad
