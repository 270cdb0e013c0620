// Splits a call's arguments into a cache key and its operands.
#pragma once

#include <nanobind/nanobind.h>

namespace anypad {

// `split` in _native.pyi says what it takes and returns.
nanobind::object split(nanobind::tuple arguments, nanobind::handle kinds);

}  // namespace anypad
