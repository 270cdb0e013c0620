#include "direct.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <unordered_map>

#include "adjoint_sum.h"
#include "box.h"
#include "buffer.h"
#include "copy.h"
#include "gil.h"
#include "layout.h"
#include "pages.h"

namespace nb = nanobind;

namespace anypad {
namespace {

constexpr size_t kMaxKept = 256, kMaxSeen = 128, kMaxRuns = 2;
constexpr Index kMinKeptRows = 8;  // A copy of fewer is made as quickly as it is found.

// What a mode is, as in _api/direct.py. From 0 up it is the number of a cycle.
enum { kUnknown = -5, kSimplifies, kHasValue, kTakesValue, kZeros };
constexpr int kNoSums = -1;  // In place of a `Float`.

// A mode that copies. Each run is (source, step, length) on an empty axis, and then how much its
// source and its length grow with each cell of the axis.
struct Cycle {
  nb::object mode;
  Index shortest_axis;
  std::vector<std::array<Index, 5>> runs;
};

// A box whose modes have been looked up. A side with no cycle holds the fill.
struct CopiedBox : Box {
  const Cycle* cycles[kMaxBoxRank][2] = {};
  nb::object fill;  // Null for zeros.

  bool only_fills() const {
    return std::none_of(cycles, cycles + rank, [](auto& both) { return both[0] || both[1]; });
  }
};

// The segments of an axis: a border, the data and a border, as far as they lie in the box.
// `most_reads` is roughly how many cells of a border read one data cell.
std::vector<Segment> segments_of(const Box::Axis& axis, const Cycle* const* cycles,
                                 Index& most_reads) {
  const Index size = axis.size, start = -axis.widths[0], stop = size + axis.widths[1];
  const Index cuts[] = {start, std::clamp<Index>(0, start, stop), std::clamp(size, start, stop),
                        stop};
  std::vector<Segment> segments;
  if (cuts[1] == start && cuts[2] == stop) {
    segments.push_back(Segment::straight(0, stop - start, start));
    return segments;
  }
  segments.reserve(3);
  for (const int part : {0, 1, 2}) {
    const Index first = cuts[part], length = cuts[part + 1] - first;
    if (length == 0) continue;
    if (part == 1) {
      const Run data{0, 1, size};
      segments.push_back(Segment::of_cycle(first - start, length, first, &data, 1));
      continue;
    }
    // A cycle gives depths from the edge, outwards. A segment needs positions, from left to right.
    const Cycle* cycle = cycles[part / 2];
    const Index count = cycle ? Index(cycle->runs.size()) : 0;
    Run runs[kMaxRuns];
    Index period = 0, phase = 0;
    for (Index i = 0; i < count; ++i) {
      const auto [source, step, cells, source_growth, growth] = cycle->runs[i];
      const Index depth = source + source_growth * size, span = cells + growth * size;
      if (part == 0) runs[count - 1 - i] = {depth + step * (span - 1), -step, span};
      if (part == 2) runs[i] = {size - 1 - depth, -step, span};
      period += span;
    }
    if (cycle) {
      phase = part == 0 ? period - 1 - (-first - 1) % period : (first - size) % period;
      most_reads = std::max(most_reads, (length * count + period - 1) / period);
    }
    segments.push_back(Segment::of_cycle(first - start, length, phase, runs, count));
  }
  return segments;
}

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
        kernels_(kernels),
        rows_before_tables_(rows_before_tables),
        long_sum_(long_sum) {
    for (const nb::handle cycle : arguments.attr("cycles")) {
      cycles_.push_back({cycle[0], nb::cast<Index>(cycle[1]),
                         nb::cast<std::vector<std::array<Index, 5>>>(cycle[2])});
      require(cycles_.back().runs.size() <= kMaxRuns, "a cycle has too many runs");
    }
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
  // A copy or a sum, as it is kept for the next call with the same layouts, widths and modes.
  struct Kept {
    std::shared_ptr<const Copy> copy;
    std::shared_ptr<const AdjointSum> sum;
    Index offset = 0, rows_before_tables = 0;
  };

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
      const Box::Axis& axis = box.axes[index / 2];
      const Index width = axis.widths[index % 2];
      nb::object mode = axis.modes[index % 2];
      if (form == Form::kUnpad && width < 0) return false;
      if (!mode) continue;
      const bool is_number = PyLong_CheckExact(mode.ptr()) || PyFloat_CheckExact(mode.ptr());
      int kind = is_number ? kHasValue : kind_of(mode);
      if (kind == kSimplifies) kind = kind_of(mode.attr("simplified")());
      if (kind <= kSimplifies) return false;
      if (kind >= 0 && width > 0) {
        if (axis.size < cycles_.at(kind).shortest_axis) return false;
        box.cycles[index / 2][index % 2] = &cycles_[kind];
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
    nb::object exports[2];
    const Buffer given = buffer_of(x, itemsize, exports[0]);
    const int rank = box.rank = given.rank;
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
    const Buffer target = buffer_of(y, itemsize, exports[1]);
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
      if (given.strides[rank - 1] != given.item || target.strides[rank - 1] != given.item) return {};
      --box.rank;
    }
    const Kept job = job_for(box, given, target, order, item, is_adjoint ? format : kNoSums);
    box.rank = rank;
    if (!out.is_none()) start_writing_(out, "out");
    write(job, given, target, fill ? PyBytes_AS_STRING(fill.ptr()) : nullptr, item);
    return y;
  }

  void write(const Kept& job, const Buffer& given, const Buffer& target, const char* fill,
             Index item) const {
    const Index bytes = job.sum ? job.sum->bytes : job.copy->bytes;
    const Team team = team_for(bytes, team_);
    if (job.sum) {
      char* sums = target.data(job.sum->geometry.source);
      const char* gradient = given.data(job.sum->geometry.padded);
      return without_gil_if_large(bytes, [&] { job.sum->run(sums, gradient, team); });
    }
    const Extent read = job.copy->geometry.source;
    const char* source = given.data({read.low + job.offset, read.high + job.offset}) + job.offset;
    char* padded = target.data(job.copy->geometry.padded);
    const std::string cell = fill ? std::string(fill, item) : std::string(item, 0);
    without_gil_if_large(bytes, [&] { job.copy->run(source, padded, cell, team); });
  }

  // The fill's bytes, or None. A number cannot change, so the last one's are remembered.
  nb::object bytes_of(nb::handle x, nb::handle dtype, const CopiedBox& box) {
    if (last_fill_ && last_fill_[0].is(box.fill) && last_fill_[1].is(dtype)) return last_fill_[2];
    const Box::Axis& last = box.axes[box.rank - 1];
    const bool has_channels = box.rank > 1 && last.widths[0] == 0 && last.widths[1] == 0;
    const nb::object bytes = fill_bytes_(x, box.fill, has_channels ? last.size : 0);
    if (PyFloat_CheckExact(box.fill.ptr()) || PyLong_CheckExact(box.fill.ptr())) {
      last_fill_ = nb::make_tuple(box.fill, dtype, bytes);
    }
    return bytes;
  }

  nb::object dtype_of(nb::handle x) const {
    return is_numpy_ ? nb::borrow(Ndarray::of(x).dtype) : nb::getattr(x, dtype_name_);
  }

  Buffer buffer_of(nb::handle x, Index itemsize, nb::object& exported) const {
    if (is_numpy_) return Buffer(Ndarray::of(x), itemsize);
    return exchange_ ? Buffer(*exchange_, x) : Buffer(exported = export_(x), false);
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

  // Finds the job or makes it. `format` is that of an adjoint's sums. The GIL guards `kept_`.
  Kept job_for(const CopiedBox& box, const Buffer& given, const Buffer& target, const int* order,
               Index item, int format) {
    Index numbers[2 + 7 * kMaxBoxRank] = {item, format}, *end = numbers + 2, rows = 1;
    for (int i = 0; i < box.rank; ++i) {
      const int a = order[i];
      const Box::Axis& axis = box.axes[a];
      for (const Index number : {axis.size, given.strides[a], target.strides[a]}) *end++ = number;
      for (const int side : {0, 1}) {
        *end++ = axis.widths[side];
        *end++ = box.cycles[a][side] ? box.cycles[a][side] - cycles_.data() : kZeros;
      }
      if (i < box.rank - 1) rows *= target.shape[a];
    }
    if (rows < kMinKeptRows) return make_job(box, given, target, order, item, format);
    key_.assign(reinterpret_cast<const char*>(numbers), (end - numbers) * sizeof(Index));
    auto found = kept_.find(key_);
    Kept made;
    if (found == kept_.end()) {
      made = make_job(box, given, target, order, item, format);
      if (is_repeated(std::hash<std::string>()(key_))) {
        if (kept_.size() >= kMaxKept) kept_.clear();
        found = kept_.emplace(key_, made).first;
      }
    }
    Kept& job = found == kept_.end() ? made : found->second;
    if (job.copy && job.rows_before_tables >= 0 && (job.rows_before_tables -= job.copy->rows) < 0) {
      job.copy = std::make_shared<const Copy>(job.copy->geometry, item, kernels_, true);
    }
    return job;
  }

  // Only a job that comes twice is kept. The many small blocks of jobs that never return would
  // fragment the heap, so that each result lay in memory that is not in cache.
  bool is_repeated(size_t hash) {
    if (std::count(seen_, seen_ + kMaxSeen, hash)) return true;
    seen_[misses_++ % kMaxSeen] = hash;
    return false;
  }

  Kept make_job(const CopiedBox& box, const Buffer& given, const Buffer& target, const int* order,
                Index item, int format) const {
    const bool is_sum = format != kNoSums && !box.only_fills();
    const Buffer &source = is_sum ? target : given, &padded = is_sum ? given : target;
    std::vector<Axis> axes;
    axes.reserve(box.rank);
    double addends = 1;
    for (int i = 0; i < box.rank; ++i) {
      const int a = order[i];
      // The adjoint of a constant border crops what was padded, and pads what was cropped.
      const Index sign = format != kNoSums && !is_sum ? -1 : 1, *widths = box.axes[a].widths;
      const Box::Axis axis{source.shape[a], {sign * widths[0], sign * widths[1]}, {}};
      Index most_reads = 0;
      axes.push_back({axis.size, axis.padded_size(), source.strides[a], padded.strides[a],
                      segments_of(axis, box.cycles[a], most_reads)});
      addends *= double(1 + most_reads);
    }
    Kept job{nullptr, nullptr, 0, rows_before_tables_};
    Geometry geometry = Geometry::merged(std::move(axes), item, is_sum, job.offset);
    if (is_sum) {
      job.sum = std::make_shared<const AdjointSum>(std::move(geometry), Float(format),
                                                   addends > double(long_sum_), kernels_);
    } else {
      job.copy = std::make_shared<const Copy>(std::move(geometry), item, kernels_, false);
    }
    return job;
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
  const Kernels& kernels_;
  const Index rows_before_tables_, long_sum_;
  std::vector<Cycle> cycles_;
  std::unordered_map<std::string, Kept> kept_;
  std::string key_;
  size_t seen_[kMaxSeen] = {}, misses_ = 0;
  nb::object last_fill_;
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
