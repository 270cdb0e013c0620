// Lets a program that XLA has compiled for the CPU run one of ours, without Python.
#pragma once

#include "kernels.h"

namespace anypad {

// The handler of XLA's foreign function interface. It takes the arrays that are read as operands,
// writes one result, and has one attribute, whose bytes are
//
//   the result's place among the buffers, a count, that many integers of code, and the constants
//
// All arrays are dense and in C order.
void* xla_handler();
// The same for a correlation. Its attribute starts with the goal, and has no constants.
void* xla_correlation_handler();

// Sets the kernels and the thread count for all later runs, so that a compiled program depends on
// neither.
void configure_xla(const Kernels& kernels, int threads);

}  // namespace anypad
