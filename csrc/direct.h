// The direct entry: from a call's arguments to one copy or one adjoint sum, with no plan.
//
// It knows no mode and no library: _api/direct.py describes both to it. It declines whatever is
// unusual or wrong before it writes anything, and the planner then takes the call.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "kernels.h"

namespace anypad {

void bind_direct(nanobind::module_& module, const Kernels& (*kernels_named)(const std::string&));

}  // namespace anypad
