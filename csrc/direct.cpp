#include "direct.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "box_job.h"
#include "layout.h"
#include "pages.h"

namespace nb = nanobind;

namespace anypad {
namespace {

// What a mode is, as in _api/direct.py. From 0 up it is the number of a cycle.
enum { kUnknown = -5, kSimplifies, kHasValue, kTakesValue, kZeros };

template <class Entry>
nb::tuple tuple_of(int count, Entry&& entry) {
  auto all = nb::steal<nb::tuple>(PyTuple_New(count));
  if (!all) throw nb::python_error();
  for (int i = 0; i < count; ++i) PyTuple_SET_ITEM(all.ptr(), i, entry(i).release().ptr());
  return all;
}

nb::tuple integers(const Index* numbers, int count) {
  return tuple_of(count, [&](int i) { return nb::int_(numbers[i]); });
}

nb::tuple pair_of(const Box::Axis& axis) { return integers(axis.widths, 2); }

// Reads (mode, shortest axis, runs), as _api/direct.py writes it.
Cycle cycle_of(nb::handle given) {
  Cycle cycle{given[0], nb::cast<Index>(given[1]), {}};
  for (const auto& run : nb::cast<std::vector<std::array<Index, 5>>>(given[2])) {
    const auto [source, step, length, source_per_cell, length_per_cell] = run;
    cycle.runs.push_back({{source, step, length}, source_per_cell, length_per_cell});
  }
  require(cycle.runs.size() <= kMaxRuns, "a cycle has too many runs");
  return cycle;
}

class Direct {
 public:
  Direct(nb::handle arguments, nb::handle library, const Kernels& kernels, Index rows_before_tables,
         Index long_sum)
      : types_{arguments.attr("sides"), arguments.attr("array"), arguments.attr("integer")},
        forms_(arguments.attr("forms")),
        kinds_(arguments.attr("kinds")),
        dtypes_(library.attr("dtypes")),
        access_(library.attr("access")),
        export_(library.attr("export")),
        strides_(library.attr("strides")),
        allocate_(library.attr("allocate")),
        start_writing_(library.attr("start_writing")),
        fill_bytes_(library.attr("fill_bytes")),
        take_over_(library.attr("take_over")),
        team_(library.attr("team")),
        is_numpy_(export_.is_none()),
        exchange_(DlpackExchange::in(library.attr("exchange"))),
        jobs_(kernels, rows_before_tables, long_sum) {
    for (const nb::handle given : arguments.attr("cycles")) cycles_.push_back(cycle_of(given));
  }

  nb::object run(nb::handle reader, nb::handle x, const nb::tuple& arguments, nb::handle out) {
    const nb::handle number = PyDict_GetItem(forms_.ptr(), reader.ptr());
    if (!number || (is_numpy_ && !x.type().is(types_.array))) return nb::none();
    const Form form = Form(nb::cast<int>(number));
    CopiedBox box;
    nb::object y;
    bool is_taken_over = false;
    try {
      const nb::object access = is_numpy_ ? nb::borrow(x) : access_(x);
      is_taken_over = PyTuple_Check(access.ptr());
      if (access.is(x)) {
        y = in_memory(form, x, arguments, out, box);
      } else if (!(is_taken_over && out.is_none() && read(form, access, arguments, box) &&
                   look_up(form, box))) {
        return nb::none();
      }
    } catch (const nb::python_error& error) {  // The planner meets it again, and explains it.
      if (!error.matches(PyExc_Exception)) throw;
      return nb::none();
    } catch (const std::invalid_argument&) {
      return nb::none();
    }
    if (form == Form::kUnpad && (y || is_taken_over)) return unpadded(x, box);
    if (is_taken_over) y = hand_over(x, box, form == Form::kAdjoint);
    if (!y || y.is_none()) return nb::none();
    return form == Form::kPadTo ? nb::make_tuple(y, named_widths(box)) : y;
  }

  // Each axis's widths and modes, whatever those modes are. Then the widths that `pad_to` returns.
  nb::object sides(int form, const nb::tuple& shape, const nb::tuple& arguments) const {
    Box box;
    if (!read(Form(form), shape, arguments, box)) return nb::none();
    const auto or_zeros = [](const nb::object& given) { return given ? given : nb::int_(0); };
    const nb::tuple axes = tuple_of(box.rank, [&](int a) {
      const Box::Axis& axis = box.axes[a];
      return nb::make_tuple(axis.widths[0], axis.widths[1], or_zeros(axis.modes[0]),
                            or_zeros(axis.modes[1]));
    });
    return nb::make_tuple(axes, named_widths(box));
  }

 private:
  bool read(Form form, nb::handle shape, const nb::tuple& arguments, Box& box) const {
    box.rank = int(std::min<size_t>(nb::len(shape), kMaxRank));
    if (box.rank == 0 || box.rank > kMaxBoxRank) return false;
    for (int a = 0; a < box.rank; ++a) {
      box.axes[a].size = nb::cast<Index>(nb::handle(PyTuple_GET_ITEM(shape.ptr(), a)));
      if (box.axes[a].size > kLimit) return false;
    }
    return read_box(form, arguments, types_, box);
  }

  int kind_of(nb::handle mode) const {
    const nb::handle key = PyUnicode_CheckExact(mode.ptr()) ? mode : mode.type();
    const nb::handle kind = PyDict_GetItem(kinds_.ptr(), key.ptr());
    return kind ? nb::cast<int>(kind) : kUnknown;
  }

  // Finds each side's cycle, and the one fill. False if a mode computes, or the fills differ.
  bool look_up(Form form, CopiedBox& box) const {
    bool has_zeros = false, is_value_taken = false;
    for (int index = 0; index < 2 * box.rank; ++index) {
      const int number = index / 2, side = index % 2;
      const Box::Axis& axis = box.axes[number];
      const Index width = axis.widths[side];
      nb::object mode = axis.modes[side];
      if (form == Form::kUnpad && width < 0) return false;
      if (!mode) continue;
      const bool is_number = PyLong_CheckExact(mode.ptr()) || PyFloat_CheckExact(mode.ptr());
      int kind = is_number ? kHasValue : kind_of(mode);
      if (kind == kSimplifies) kind = kind_of(mode.attr("simplified")());
      if (kind <= kSimplifies) return false;
      if (kind >= 0 && width > 0) {
        if (axis.size < cycles_.at(kind).shortest_axis) return false;
        box.cycles[number][side] = &cycles_[kind];
      }
      if (kind >= 0 || form == Form::kAdjoint) continue;
      is_value_taken |= kind == kTakesValue;
      nb::object fill = kind == kTakesValue ? box.value : nb::object();
      if (kind == kHasValue) fill = is_number ? mode : mode.attr("value");
      if (!fill || (PyLong_CheckExact(fill.ptr()) && PyObject_Not(fill.ptr()))) {
        has_zeros |= width > 0;
        continue;
      }
      if (box.fill && !box.fill.is(fill)) return false;
      box.fill = std::move(fill);
    }
    return !(has_zeros && box.fill) && (is_value_taken || !box.value);
  }

  // The result, or null to decline. For `unpad` it only reads the box, and returns `x`.
  nb::object in_memory(Form form, nb::handle x, const nb::tuple& arguments, nb::handle out,
                       CopiedBox& box) {
    const nb::object dtype = dtype_of(x), cell = dtypes_[dtype];
    if (cell.is_none()) return {};
    const auto [itemsize, format] = nb::cast<std::pair<Index, int>>(cell);
    const bool is_adjoint = form == Form::kAdjoint;
    if (is_adjoint && format == kNoSums) return {};
    nb::object exported_x, exported_y;  // They keep the arrays' memory alive.
    const Buffer given = buffer_of(x, itemsize, exported_x);
    const int rank = given.rank;
    box.rank = rank;
    if (rank == 0 || rank > kMaxBoxRank) return {};
    for (int a = 0; a < rank; ++a) box.axes[a].size = given.shape[a];
    if (!read_box(form, arguments, types_, box) || !look_up(form, box)) return {};
    if (form == Form::kUnpad) return nb::borrow(x);

    Index shape[kMaxBoxRank];
    for (int a = 0; a < rank; ++a) {
      const Box::Axis& axis = box.axes[a];
      shape[a] = is_adjoint ? axis.size : axis.padded_size();
      // The planner first copies a gradient that is broadcast, since vectors need rows.
      const bool is_repeated = given.strides[a] == 0 && given.shape[a] != shape[a];
      if (is_adjoint && is_repeated && !box.only_fills()) return {};
    }
    const nb::object fill = box.fill ? bytes_of(x, dtype, box) : nb::object();
    if (fill && !PyBytes_CheckExact(fill.ptr())) return {};

    nb::object y = nb::borrow(out);
    int order[kMaxBoxRank];
    if (out.is_none()) {
      find_order(x, given, order);
      y = allocate(x, rank, shape, order, itemsize);
    } else if (!out.type().is(x.type()) || !dtype_of(out).equal(dtype) ||
               !(is_numpy_ || access_(out).is(out))) {
      return {};
    }
    const Buffer target = buffer_of(y, itemsize, exported_y);
    if (target.rank != rank || target.item != given.item) return {};
    if (!std::equal(shape, shape + rank, target.shape)) return {};
    if (out.is_none()) {
      advise_huge_pages(target.data({}), target.extent().high);
    } else {
      stride_order(rank, shape, target.strides, target.item, order);
      if (may_overlap(given, target) || may_overlap_itself(target, order)) return {};
    }

    const Index item = fill ? PyBytes_GET_SIZE(fill.ptr()) : given.item;
    if (item != given.item) {  // It is a colour, so a whole pixel is the item.
      if (order[rank - 1] != rank - 1 || item != shape[rank - 1] * given.item) return {};
      if (given.strides[rank - 1] != given.item || target.strides[rank - 1] != given.item)
        return {};
      --box.rank;
    }
    const BoxJob job = jobs_.find(box, given, target, order, item, is_adjoint ? format : kNoSums);
    box.rank = rank;
    if (!out.is_none()) start_writing_(out, "out");
    std::string bytes(item, 0);
    if (fill) bytes.assign(PyBytes_AS_STRING(fill.ptr()), item);
    job.run(given, target, bytes, team_);
    return y;
  }

  // The fill's bytes, or None. A number cannot change, so the last one's are remembered.
  nb::object bytes_of(nb::handle x, nb::handle dtype, const CopiedBox& box) {
    if (last_fill_.number.is(box.fill) && last_fill_.dtype.is(dtype)) return last_fill_.bytes;
    const Box::Axis& last = box.axes[box.rank - 1];
    const bool has_channels = box.rank > 1 && last.widths[0] == 0 && last.widths[1] == 0;
    const nb::object bytes = fill_bytes_(x, box.fill, has_channels ? last.size : 0);
    if (PyFloat_CheckExact(box.fill.ptr()) || PyLong_CheckExact(box.fill.ptr())) {
      // The old ones are released only once all three are set.
      LastFill latest{box.fill, nb::borrow(dtype), bytes};
      std::swap(last_fill_, latest);
    }
    return bytes;
  }

  nb::object dtype_of(nb::handle x) const {
    return is_numpy_ ? nb::borrow(Ndarray::of(x).dtype) : nb::getattr(x, dtype_name_);
  }

  Buffer buffer_of(nb::handle x, Index itemsize, nb::object& exported) const {
    if (is_numpy_) return Buffer(Ndarray::of(x), itemsize);
    if (exchange_) return Buffer(*exchange_, x);
    exported = export_(x);
    return Buffer(exported, /*writable=*/false);
  }

  void find_order(nb::handle x, const Buffer& given, int* order) const {
    if (is_numpy_ || exchange_ || !std::count(given.shape, given.shape + given.rank, 1)) {
      return stride_order(given.rank, given.shape, given.strides, given.item, order);
    }
    // Older exports change the stride of an axis of length 1, which decides that axis's place.
    const auto own = nb::cast<nb::tuple>(strides_(x));
    Index strides[kMaxBoxRank];
    for (int a = 0; a < given.rank; ++a) strides[a] = nb::cast<Index>(own[a]);
    stride_order(given.rank, given.shape, strides, 1, order);
  }

  nb::object allocate(nb::handle x, int rank, const Index* shape, int* order, Index item) const {
    const Index unit = is_numpy_ ? item : 1;
    Index strides[kMaxBoxRank];
    dense_strides(rank, shape, order, unit, strides);
    if (!std::is_sorted(order, order + rank)) {  // An axis that is cut to one cell loses its place.
      stride_order(rank, shape, strides, unit, order);
      dense_strides(rank, shape, order, unit, strides);
    }
    return is_numpy_ ? new_ndarray(allocate_, x, rank, shape, strides)
                     : allocate_(x, integers(shape, rank), integers(strides, rank));
  }

  // Gives the library a checked box. One mode stands for all sides, if all padded ones have it.
  nb::object hand_over(nb::handle x, const CopiedBox& box, bool is_adjoint) const {
    const auto mode_at = [&](int index) -> nb::handle {
      const Cycle* cycle = box.cycles[index / 2][index % 2];
      return cycle ? nb::handle(cycle->mode) : constant_;
    };
    nb::handle shared = box.fill ? constant_ : nb::handle();
    bool is_shared = true;
    Index flat[2 * kMaxBoxRank];
    int count = 0;
    for (int index = 0; index < 2 * box.rank; ++index) {
      const int place = 2 * (box.rank - 1 - index / 2) + index % 2;
      flat[place] = box.axes[index / 2].widths[index % 2];
      if (flat[place] != 0) count = std::max(count, place / 2 * 2 + 2);
      if (flat[place] <= 0) continue;
      is_shared &= !shared || shared.is(mode_at(index));
      shared = mode_at(index);
    }
    const auto sides_at = [&](int a) { return types_.sides(mode_at(2 * a), mode_at(2 * a + 1)); };
    const nb::object modes =
        is_shared ? nb::borrow(shared ? shared : constant_) : tuple_of(box.rank, sides_at);
    double cells = 1;
    for (int a = 0; a < box.rank; ++a) cells *= double(box.axes[a].padded_size());
    if (cells > double(kLimit)) return nb::none();
    return take_over_(x, integers(flat, count), Index(cells), modes,
                      box.fill ? box.fill : nb::none(), is_adjoint);
  }

  static nb::object unpadded(nb::handle x, const Box& box) {
    return x[tuple_of(box.rank, [&](int a) {
      const Box::Axis& axis = box.axes[a];
      return nb::slice(Py_ssize_t(axis.widths[0]), Py_ssize_t(axis.widths[0] + axis.size));
    })];
  }

  static nb::dict named_widths(Box& box) {
    nb::dict widths;
    for (int i = 0; i < box.named_count; ++i) {
      widths[nb::int_(box.named[i])] = pair_of(box.named_axis(i));
    }
    return widths;
  }

  const ArgumentTypes types_;
  const nb::object forms_, kinds_, dtypes_, access_, export_, strides_, allocate_, start_writing_,
      fill_bytes_, take_over_, team_;
  const bool is_numpy_;
  const DlpackExchange* const exchange_;
  const nb::handle dtype_name_ = PyUnicode_InternFromString("dtype");
  const nb::handle constant_ = PyUnicode_InternFromString("constant");
  BoxJobs jobs_;
  std::vector<Cycle> cycles_;
  struct LastFill {
    nb::object number, dtype, bytes;
  } last_fill_;
};

}  // namespace

void bind_direct(nb::module_& module, const Kernels& (*kernels_named)(const std::string&)) {
  nb::class_<Direct>(module, "Direct")
      .def("__init__",
           [kernels_named](Direct* self, nb::handle arguments, nb::handle library,
                           const std::string& isa, Index rows_before_tables, Index long_sum) {
             new (self)
                 Direct(arguments, library, kernels_named(isa), rows_before_tables, long_sum);
           })
      .def("run", &Direct::run, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("sides", &Direct::sides);
}

}  // namespace anypad
