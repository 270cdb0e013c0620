// The engine's Python bindings. _native.pyi documents them.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <optional>

#include "arguments.h"
#include "buffer.h"
#include "correlation.h"
#include "direct.h"
#include "gil.h"
#include "pages.h"
#include "program.h"
#include "stack.h"
#include "xla.h"

namespace nb = nanobind;
using namespace anypad;
using std::vector;

namespace {

// The kernels that this CPU can run, from the narrowest vectors to the widest.
vector<const Kernels*> supported_kernels() {
  vector<const Kernels*> found{&baseline};
#ifdef ANYPAD_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
  if (__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512);
  }
#endif
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw nb::value_error("this CPU does not support that instruction set");
}

std::shared_ptr<const std::string> shared(const nb::bytes& constants) {
  return std::make_shared<const std::string>(constants.c_str(), constants.size());
}

void run_program(Program& program, nb::handle find_team, const nb::args& arrays) {
  require(arrays.size() == program.passed_in, "the wrong number of arrays");
  vector<std::optional<Buffer>> held(program.passed_in);
  const Buffers buffers(program, [&](size_t i, const Needs::Need& need) {
    return held[i].emplace(arrays[i], need.is_written).data(need.extent);
  });
  const Team team = team_for(program.bytes, find_team);
  const auto copies = program.count_run();
  without_gil_if_large(program.bytes, [&] { program.run(buffers.data(), copies, team); });
}

void run_correlation(const Correlation& correlation, nb::handle find_team, int number,
                     const nb::args& arrays) {
  require(arrays.size() == correlation.passed_in, "the wrong number of arrays");
  const auto goal = goal_of(number);
  vector<std::optional<Buffer>> held(correlation.passed_in);
  vector<char*> buffers(correlation.passed_in);
  for (size_t i = 0; i < correlation.passed_in; ++i) {
    const Needs::Need need = correlation.need(i, goal);
    if (need.is_used) buffers[i] = held[i].emplace(arrays[i], need.is_written).data(need.extent);
  }
  const Team team = team_for(correlation.bytes, find_team);
  without_gil_if_large(correlation.bytes, [&] { correlation.run(buffers.data(), goal, team); });
}

void stack_items(const vector<nb::handle>& arrays, const vector<Index>& starts, nb::handle batch,
                 nb::bytes fill, int threads, bool openmp) {
  require(!arrays.empty() && arrays.size() == starts.size(), "each item needs one start");
  require(fill.size() > 0, "the fill is not one item");
  const Buffer written(batch, true);
  const Index bytes = written.extent().high, slot = bytes / Index(arrays.size());
  std::deque<Buffer> held;
  vector<Item> items;
  for (const Index start : starts) {
    const Buffer& read = held.emplace_back(arrays[items.size()], false);
    const Index size = read.extent().high;
    require(start >= 0 && start <= slot - size, "an item reaches outside its slot");
    items.push_back({read.data({0, size}), size, start});
  }
  char* to = written.data({0, bytes});
  const std::string_view cell(fill.c_str(), fill.size());
  without_gil_if_large(bytes, [&] { stack(items, to, slot, cell, {threads, openmp}); });
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // Programs live in caches until the interpreter exits.
  module.attr("HUGE_BYTES") = kHugeBytes;
  module.def("advise_huge_pages", [](nb::handle array) {
    const Buffer buffer(array, true);
    advise_huge_pages(buffer.data(buffer.extent()), buffer.extent().high);
  });
  module.def("xla_handler", [] { return nb::capsule(xla_handler()); });
  module.def("xla_correlation_handler", [] { return nb::capsule(xla_correlation_handler()); });
  module.def("configure_xla", [](const std::string& isa, int threads) {
    configure_xla(kernels_named(isa), threads);
  });
  module.def("count_cores", count_cores);
  module.def("split", split);
  module.def("stack", stack_items);
  module.def("instruction_sets", [] {
    vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, const vector<Index>& code, const nb::bytes& constants,
              const std::string& isa) {
             new (self) Program(code.data(), code.data() + code.size(), shared(constants),
                                kernels_named(isa));
           })
      .def("run", run_program);

  nb::class_<Correlation>(module, "Correlation")
      .def("__init__",
           [](Correlation* self, const vector<Index>& code, const std::string& isa) {
             new (self) Correlation(code.data(), code.data() + code.size(), kernels_named(isa));
           })
      .def("run", run_correlation);

  bind_direct(module, kernels_named);
}
