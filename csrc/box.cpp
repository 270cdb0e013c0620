#include "box.h"

#include <algorithm>

namespace nb = nanobind;

namespace anypad {
namespace {

constexpr Index kMaxInteger = Index{1} << 48;  // Sums of a few cannot overflow.

nb::handle item(nb::handle tuple, int index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }
Py_ssize_t length(nb::handle tuple) { return PyTuple_GET_SIZE(tuple.ptr()); }
bool is_tuple(nb::handle given) { return PyTuple_Check(given.ptr()); }

bool is_word(nb::handle given, const char* word) {
  return PyUnicode_CheckExact(given.ptr()) && !PyUnicode_CompareWithASCIIString(given.ptr(), word);
}

class ArgumentReader {
 public:
  ArgumentReader(const ArgumentTypes& types, Box& box) : types_(types), box_(box) {}

  bool widths(nb::handle given, nb::handle axes) {
    if (PyDict_CheckExact(given.ptr())) {
      has_dict_widths_ = true;
      for (const auto [axis, width] : nb::borrow<nb::dict>(given)) {
        if (!name(axis) || !pair(width, box_.named_axis(box_.named_count - 1))) return false;
      }
      return axes.is_none();
    }
    if (!name_all(axes)) return false;
    const nb::object all = plain(given);
    bool is_flat = true;
    for (int i = 0; is_tuple(all) && i < length(all); ++i) is_flat &= is_integer(item(all, i));
    if (!is_flat && length(all) != box_.named_count) return false;
    for (int i = 0; i < box_.named_count; ++i) {
      if (!pair(is_flat ? nb::handle(all) : item(all, i), box_.named_axis(i))) return false;
    }
    const Index* first = box_.named_axis(0).widths;
    const bool may_be_per_axis = is_flat && !axes.is_none() && box_.named_count == 2;
    return !may_be_per_axis || first[0] == first[1];
  }

  bool window(nb::handle start, nb::handle size, nb::handle axes) {
    if (!name_all(axes)) return false;
    const nb::object starts = plain(start), sizes = plain(size);
    for (int i = 0; i < box_.named_count; ++i) {
      const auto first = integer(entry(starts, i)), count = integer(entry(sizes, i));
      if (!first || !count) return false;
      Box::Axis& axis = box_.named_axis(i);
      axis.widths[0] = -*first;
      axis.widths[1] = *first + *count - axis.size;
    }
    return true;
  }

  bool up_to(nb::handle size, nb::handle multiple_of, nb::handle side, nb::handle axes,
             nb::handle crop) {
    const bool is_after = is_word(side, "after"), is_both = !is_after && is_word(side, "both");
    if (!(is_after || is_both || is_word(side, "before"))) return false;
    if (!PyBool_Check(crop.ptr()) || !name_all(axes)) return false;
    const nb::object sizes = plain(size), multiples = plain(multiple_of);
    if (axes.is_none() && box_.rank > 1 && (is_integer(sizes) || is_integer(multiples))) {
      return false;
    }
    for (int i = 0; i < box_.named_count; ++i) {
      Box::Axis& axis = box_.named_axis(i);
      const nb::handle wanted = entry(sizes, i), step = entry(multiples, i);
      if (!wanted || !step) return false;
      const auto target = wanted.is_none() ? axis.size : integer(wanted);
      const auto multiple = step.is_none() ? 1 : integer(step);
      const Index least = crop.ptr() == Py_True ? 0 : axis.size;
      if (!target || !multiple || *target < least || *multiple < 1) return false;
      const Index total = (*target + *multiple - 1) / *multiple * *multiple - axis.size;
      axis.widths[0] = is_after ? 0 : is_both ? total / 2 : total;
      axis.widths[1] = total - axis.widths[0];
    }
    return true;
  }

  // PyTorch's widths: a flat sequence, with the last axis first.
  bool flat(nb::handle given, bool may_crop) {
    const nb::object all = plain(given);
    if (!is_tuple(all) || length(all) % 2 != 0 || length(all) > 2 * box_.rank) return false;
    for (int i = 0; i < length(all); ++i) {
      const auto width = integer(item(all, i));
      if (!width || (*width < 0 && !may_crop)) return false;
      if (i % 2 == 0) box_.named[box_.named_count++] = -1 - i / 2;
      box_.named_axis(i / 2).widths[i % 2] = *width;
    }
    return true;
  }

  bool modes(nb::handle given) {
    if (PyDict_CheckExact(given.ptr())) return modes_by_axis(nb::borrow<nb::dict>(given));
    const nb::object all = PyList_CheckExact(given.ptr()) ? plain(given) : nb::borrow(given);
    bool is_colour = is_tuple(all);  // A sequence of numbers may be meant as one.
    for (int i = 0; i < box_.named_count; ++i) {
      const nb::handle mode = entry(all, i);
      if (!mode) return false;
      is_colour = is_colour && PyNumber_Check(mode.ptr());
      set_modes(mode, box_.named_axis(i));
    }
    return !is_colour && !(is_tuple(all) && has_dict_widths_);
  }

  std::optional<Index> integer(nb::handle given) const {
    if (!given || !is_integer(given)) return {};
    int overflow;
    const Index number = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
    if (number == -1 && PyErr_Occurred()) throw nb::python_error();
    if (overflow || number > kMaxInteger || number < -kMaxInteger) return {};
    return number;
  }

 private:
  bool is_integer(nb::handle given) const {
    auto* const kind = reinterpret_cast<PyTypeObject*>(types_.integer.ptr());
    return PyLong_CheckExact(given.ptr()) || PyObject_TypeCheck(given.ptr(), kind);
  }

  // Lists and arrays become tuples, which no other thread can change.
  nb::object plain(nb::handle given) const {
    if (given.type().is(types_.array)) return plain(given.attr("tolist")());
    return PyList_CheckExact(given.ptr()) ? nb::object(nb::tuple(given)) : nb::borrow(given);
  }

  // A named axis's entry of a tuple, or what serves them all. Null if the count is wrong.
  nb::handle entry(nb::handle given, int index) const {
    if (!is_tuple(given)) return given;
    return length(given) == box_.named_count ? item(given, index) : nb::handle();
  }

  int place_of(Index axis) const {
    const auto is_same = [&](int other) { return (other - axis) % box_.rank == 0; };
    return int(std::find_if(box_.named, box_.named + box_.named_count, is_same) - box_.named);
  }

  std::optional<Index> axis_number(nb::handle given) const {
    const auto axis = integer(given);
    return axis && -box_.rank <= *axis && *axis < box_.rank ? axis : std::nullopt;
  }

  bool name(nb::handle given) {
    const auto axis = axis_number(given);
    if (!axis || place_of(*axis) < box_.named_count) return false;
    box_.named[box_.named_count++] = int(*axis);
    return true;
  }

  bool name_all(nb::handle given) {
    if (given.is_none()) {
      for (int axis = -box_.rank; axis < 0; ++axis) box_.named[box_.named_count++] = axis;
      return true;
    }
    const nb::object all = plain(given);
    if (!is_tuple(all)) return name(all);
    for (int i = 0; i < length(all); ++i) {
      if (!name(item(all, i))) return false;
    }
    return box_.named_count > 0;
  }

  bool pair(nb::handle given, Box::Axis& axis) const {
    const nb::object both = plain(given);
    if (is_tuple(both) && length(both) != 1 && length(both) != 2) return false;
    for (const int side : {0, 1}) {
      const auto width =
          integer(is_tuple(both) ? item(both, side % length(both)) : nb::handle(both));
      if (!width) return false;
      axis.widths[side] = *width;
    }
    return true;
  }

  void set_modes(nb::handle given, Box::Axis& axis) const {
    static const nb::handle before = PyUnicode_InternFromString("before"),
                            after = PyUnicode_InternFromString("after");
    const bool is_two = given.type().is(types_.sides);
    axis.modes[0] = is_two ? nb::getattr(given, before) : nb::borrow(given);
    axis.modes[1] = is_two ? nb::getattr(given, after) : nb::borrow(given);
  }

  bool modes_by_axis(const nb::dict& given) {
    for (const auto [key, mode] : given) {
      const auto axis = axis_number(key);
      const int place = axis ? place_of(*axis) : box_.named_count;
      if (place == box_.named_count || box_.named_axis(place).modes[0]) return false;
      set_modes(mode, box_.named_axis(place));
    }
    return std::all_of(box_.axes, box_.axes + box_.rank, [](const Box::Axis& axis) {
      return axis.modes[0] || std::max(axis.widths[0], axis.widths[1]) <= 0;
    });
  }

  const ArgumentTypes& types_;
  Box& box_;
  bool has_dict_widths_ = false;
};

bool read_sizes(Form form, ArgumentReader& reader, nb::handle sizes, nb::handle options) {
  const auto holds = [](nb::handle given, int count) {
    return is_tuple(given) && length(given) == count;
  };
  if (form == Form::kWindow) {
    if (!holds(sizes, 2)) return false;
    const nb::handle start = item(sizes, 0), size = item(sizes, 1);
    return reader.window(start, size, /*axes=*/options);
  }
  if (form != Form::kPadTo) return reader.widths(sizes, /*axes=*/options);
  if (!holds(sizes, 2) || !holds(options, 3)) return false;
  const nb::handle size = item(sizes, 0), multiple_of = item(sizes, 1);
  const nb::handle side = item(options, 0), axes = item(options, 1), crop = item(options, 2);
  return reader.up_to(size, multiple_of, side, axes, crop);
}

}  // namespace

bool read_box(Form form, const nb::tuple& arguments, const ArgumentTypes& types, Box& box) {
  if (arguments.size() != 4) return false;
  ArgumentReader reader(types, box);
  const nb::handle sizes = item(arguments, 0), mode = item(arguments, 1);
  nb::handle value = item(arguments, form == Form::kTorchPad ? 3 : 2);
  if (form == Form::kTorchPad) {
    // PyTorch casts the value through a double, and lets a zero pass with any mode. Its circular
    // crops before it wraps.
    const bool is_constant = is_word(mode, "constant");
    const bool is_double = PyFloat_CheckExact(value.ptr()) || reader.integer(value);
    if (!(value.is_none() || is_double) || !reader.flat(sizes, is_constant)) return false;
    if (is_double && !is_constant && PyObject_Not(value.ptr()) == 1) value = Py_None;
  } else if (!read_sizes(form, reader, sizes, item(arguments, 3))) {
    return false;
  }
  if (!value.is_none()) box.value = nb::borrow(value);
  if (box.named_count == 0 || !reader.modes(mode)) return false;
  const bool is_given_padded = form == Form::kAdjoint || form == Form::kUnpad;
  for (int a = 0; a < box.rank; ++a) {
    Box::Axis& axis = box.axes[a];
    if (is_given_padded) axis.size -= axis.widths[0] + axis.widths[1];
    if (axis.size <= 0 || axis.padded_size() <= 0) return false;
  }
  return true;
}

}  // namespace anypad
