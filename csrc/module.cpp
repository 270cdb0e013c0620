// The engine's Python bindings. _native.pyi documents them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <deque>
#include <exception>
#include <optional>
#include <thread>

#include "arguments.h"
#include "buffer.h"
#include "pages.h"
#include "program.h"
#include "stack.h"
#include "tape.h"
#include "xla.h"

namespace nb = nanobind;
using namespace anypad;
using std::vector;

namespace {

// The kernels that this CPU can run, from the narrowest vectors to the widest.
vector<const Kernels*> supported_kernels() {
  vector<const Kernels*> found{&baseline};
#ifdef ANYPAD_X86
  if (__builtin_cpu_supports("avx2")) found.push_back(&avx2);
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

// Reacquires the GIL. While the interpreter exits, Python before 3.14 ends a thread that asks for
// the GIL by unwinding its stack, which aborts in C++. Such a thread waits here for the process to
// end instead.
void take_gil(PyThreadState* state) {
  struct WaitIfEnded {
    bool has_gil = false;
    ~WaitIfEnded() {
      while (!has_gil) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } wait;
  PyEval_RestoreThread(state);
  wait.has_gil = true;
}

// Runs `work` with the GIL released, unless the job is so small that releasing would cost more.
template <class Work>
void without_gil_if_large(Index bytes, Work&& work) {
  if (bytes < kTaskBytes) return work();
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  take_gil(state);
  if (error) std::rethrow_exception(error);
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
  Team team{1, false};
  if (program.bytes >= 2 * kBytesPerThread) {  // Calling `find_team` takes as long as a small job.
    const nb::object found = find_team();
    team = {nb::cast<int>(found[0]), nb::cast<bool>(found[1])};
  }
  const auto copies = program.count_run();
  without_gil_if_large(program.bytes, [&] { program.run(buffers.data(), copies, team); });
}

// The tapes of one family of calls. Each computes a program for the inputs that pass its guards.
class Templates {
 public:
  void add(vector<Tape::Instruction> instructions, size_t inputs, vector<vector<size_t>> outputs,
           const nb::bytes& constants, const std::string& isa, nb::object label) {
    Tape tape(std::move(instructions), inputs);
    require(!outputs.empty(), "there is no list for the program");
    for (const auto& list : outputs) {
      for (const size_t position : list) require(position < tape.size(), "a bad output");
    }
    values_.resize(std::max(values_.size(), tape.size()));
    all_.push_back({std::move(tape), std::move(outputs), shared(constants), &kernels_named(isa),
                    std::move(label)});
  }

  nb::object find(const nb::bytes& sizes, const nb::tuple& tuples) {
    vector<Index> numbers;
    numbers.reserve(120);  // Few calls need more, and malloc is quickest below a kilobyte.
    numbers.resize(sizes.size() / sizeof(Index));
    if (!numbers.empty())
      std::memcpy(numbers.data(), sizes.c_str(), numbers.size() * sizeof(Index));
    for (const nb::handle given : tuples) {
      const nb::tuple entries = nb::cast<nb::tuple>(given);
      numbers.push_back(Index(entries.size()));
      for (const nb::handle entry : entries) numbers.push_back(nb::cast<Index>(entry));
    }
    for (size_t index = 0; index < all_.size(); ++index) {
      const Template& found = all_[index];
      if (!found.tape.replay(numbers, values_.data())) continue;
      // Making a Python object may let another thread in, so the values are copied out first.
      numbers.clear();
      for (const auto& list : found.outputs) {
        for (const size_t position : list) numbers.push_back(values_[position]);
      }
      const Index* next = numbers.data() + found.outputs[0].size();
      nb::list results;
      results.append(found.label);
      results.append(next == numbers.data() ? nb::none()
                                            : nb::cast(new Program(numbers.data(), next,
                                                                   found.constants, *found.kernels),
                                                       nb::rv_policy::take_ownership));
      for (size_t list = 1; list < found.outputs.size(); ++list) {
        const auto entries = nb::steal(PyTuple_New(found.outputs[list].size()));
        if (!entries) throw nb::python_error();
        for (size_t i = 0; i < found.outputs[list].size(); ++i) {
          PyTuple_SET_ITEM(entries.ptr(), i, nb::int_(*next++).release().ptr());
        }
        results.append(entries);
      }
      return results;
    }
    return nb::none();
  }

 private:
  struct Template {
    Tape tape;
    vector<vector<size_t>> outputs;
    std::shared_ptr<const std::string> constants;
    const Kernels* kernels;
    nb::object label;
  };
  std::deque<Template> all_;
  vector<Index> values_;
};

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
  nb::set_leak_warnings(false);  // Jobs live in caches until the interpreter exits.
  module.attr("HUGE_BYTES") = kHugeBytes;
  module.def("advise_huge_pages", [](nb::handle array) {
    const Buffer buffer(array, true);
    advise_huge_pages(buffer.data(buffer.extent()), buffer.extent().high);
  });
  module.def("xla_handler", [] { return nb::capsule(xla_handler()); });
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
      .def_ro("traffic", &Program::bytes)
      .def("run", run_program);

  nb::class_<Templates>(module, "Templates")
      .def(nb::init<>())
      .def("add", &Templates::add, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("find", &Templates::find);
}
