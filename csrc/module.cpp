// The Python face of the engine. _native.pyi documents it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <deque>
#include <exception>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "blend.h"
#include "buffer.h"
#include "fold.h"
#include "move.h"
#include "stack.h"

namespace nb = nanobind;
using namespace anypad;
using std::tuple;
using std::vector;

namespace {

using SegmentArgs = tuple<Index, Index, vector<tuple<Index, Index, Index>>>;
using AxisArgs = tuple<Index, Index, Index, Index, vector<SegmentArgs>>;
using CellArgs = tuple<Index, vector<tuple<Index, double>>, double, bool>;

Geometry make_geometry(const vector<AxisArgs>& given, Index cell) {
  vector<Axis> axes;
  for (const auto& [size, padded_size, stride, padded_stride, segments] : given) {
    axes.push_back({size, padded_size, stride, padded_stride, {}});
    for (const auto& [start, length, runs] : segments) {
      Segment& segment = axes.back().segments.emplace_back(Segment{start, length, {}});
      for (const auto& [source, step, count] : runs) segment.cycle.push_back({source, step, count});
    }
  }
  return {std::move(axes), cell};
}

// From the narrowest to the widest.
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

// While the interpreter exits, Python before 3.14 ends a thread that asks for the GIL by unwinding
// its stack, which aborts in C++. Such a thread waits here for the process to end instead.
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

// Handing the GIL over costs more than a small job does.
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

// A fresh large array spends most of its first write in page faults; huge pages need far fewer.
void advise_huge_pages([[maybe_unused]] nb::handle array) {
#ifdef MADV_HUGEPAGE
  const Buffer buffer(array, true);
  const auto first = reinterpret_cast<std::uintptr_t>(buffer.data(buffer.extent()));
  const std::uintptr_t page = sysconf(_SC_PAGESIZE), begin = (first + page - 1) / page * page;
  const std::uintptr_t end = first + buffer.extent().high;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // Jobs live in caches until the interpreter exits.
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("count_cores", count_cores);
  module.def("stack", stack_items);
  module.def("instruction_sets", [] {
    vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::enum_<Float>(module, "Float")
      .value("float16", Float::kFloat16)
      .value("bfloat16", Float::kBfloat16)
      .value("float32", Float::kFloat32)
      .value("float64", Float::kFloat64);

  nb::class_<Move>(module, "Move")
      .def("__init__",
           [](Move* self, const vector<AxisArgs>& axes, Index cell, Index item,
              const std::string& isa) {
             new (self) Move(make_geometry(axes, cell), item, kernels_named(isa));
           })
      .def_prop_ro("is_small", [](const Move& job) { return job.bytes < 2 * kBytesPerThread; })
      .def("run", [](const Move& job, nb::handle source, nb::handle padded, nb::bytes fill,
                     int threads, bool openmp) {
        const Buffer read(source, false), written(padded, true);
        const char* from = read.data(job.geometry.source);
        char* to = written.data(job.geometry.padded);
        const std::string_view item(fill.c_str(), fill.size());
        without_gil_if_large(job.bytes, [&] { job.run(from, to, item, {threads, openmp}); });
      });

  nb::class_<Fold>(module, "Fold")
      .def("__init__",
           [](Fold* self, const vector<AxisArgs>& axes, Index cell, Float format, bool is_long,
              const std::string& isa) {
             new (self) Fold(make_geometry(axes, cell), format, is_long, kernels_named(isa));
           })
      .def("run",
           [](const Fold& job, nb::handle source, nb::handle padded, int threads, bool openmp) {
             const Buffer written(source, true), read(padded, false);
             char* to = written.data(job.geometry.source);
             const char* from = read.data(job.geometry.padded);
             without_gil_if_large(job.bytes, [&] { job.run(to, from, {threads, openmp}); });
           });

  nb::class_<Blend>(module, "Blend")
      .def("__init__",
           [](Blend* self, const vector<tuple<Index, Index>>& given_loops,
              const vector<CellArgs>& given_cells, Float format) {
             vector<Blend::Loop> loops;
             for (const auto& [size, stride] : given_loops) loops.push_back({size, stride});
             vector<Blend::Cell> cells;
             for (const auto& [offset, terms, share, second_fill] : given_cells) {
               cells.push_back({offset, {}, share, second_fill});
               for (const auto& [from, weight] : terms)
                 cells.back().terms.push_back({from, weight});
             }
             new (self) Blend(std::move(loops), std::move(cells), format);
           })
      .def("run",
           [](const Blend& job, nb::handle array, Blend::Fills fills, int threads, bool openmp) {
             const Buffer written(array, true);
             char* data = written.data(job.extent);
             without_gil_if_large(job.bytes, [&] { job.run(data, fills, {threads, openmp}); });
           });
}
