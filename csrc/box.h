// Reads a call's arguments as a box of the extension. It reads only their usual forms, and gives no
// message: the readers in Python take all else, and say what is wrong with it.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "kernels.h"

namespace anypad {

constexpr int kMaxBoxRank = 12;

// Whose arguments they are. In the order of `Form` in _api/direct.py.
enum class Form { kPad, kAdjoint, kUnpad, kPadTo, kWindow, kTorchPad };

struct Box {
  struct Axis {
    Index size;  // Before padding.
    Index widths[2] = {0, 0};
    nanobind::object modes[2];  // As they were given. Null where none was.
    Index padded_size() const { return widths[0] + size + widths[1]; }
  };

  int rank = 0;
  Axis axes[kMaxBoxRank];
  int named[kMaxBoxRank], named_count = 0;  // As the caller counts them, so some are negative.
  nanobind::object value;                   // Null if none was given.

  Axis& named_axis(int index) { return axes[(named[index] + rank) % rank]; }
};

// Python's types that arguments are made of, besides the built-in ones.
struct ArgumentTypes {
  nanobind::object sides, array, integer;
};

// Fills in a box whose rank and sizes are the array's. False if the arguments are unusual or wrong.
bool read_box(Form, const nanobind::tuple& arguments, const ArgumentTypes&, Box&);

}  // namespace anypad
