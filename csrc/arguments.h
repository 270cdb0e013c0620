// Takes a call's arguments apart, so that what stays the same between calls can be looked up.
#pragma once

#include <nanobind/nanobind.h>

namespace anypad {

// `split` in _native.pyi says what it takes and returns.
nanobind::object split(nanobind::tuple arguments, nanobind::handle kinds);

}  // namespace anypad
