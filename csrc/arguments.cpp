#include "arguments.h"

#include <string>
#include <vector>

#include "kernels.h"

namespace nb = nanobind;

namespace anypad {
namespace {

constexpr int kMaxDepth = 8;

// Which kind of argument is being read. That decides if a number is a size, a fill or an option.
enum class Place { kSizes, kModes, kOptions };

// The values of `kinds`, as in _api/splitting.py. For a record type the value is a tuple instead.
enum { kUnknown, kNumber, kInteger, kHasList };

template <class T>
void append(std::string& text, T value) {
  text.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// True if a field's value is an operand. `choices` is null for a field that never holds one, and
// otherwise lists the values that select an option instead.
bool is_operand(PyObject* value, PyObject* choices) {
  const bool may_choose =
      PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || value == Py_None;
  return choices && !(may_choose && PySequence_Contains(choices, value) == 1);
}

// Splits arguments into a cache key for their form, and their sizes and fills.
class Splitter {
 public:
  explicit Splitter(nb::handle kinds) : kinds_(kinds) {}

  // Adds an exact description to `text`, in which 1, 1.0 and True differ, as do 0.0 and -0.0.
  // False if the object may change, or is of an unknown type.
  bool describe(PyObject* item, Place place, std::string& text, int depth = 0) {
    if (depth > kMaxDepth) return false;
    if (item == Py_None) return text += 'n', true;
    if (PyUnicode_CheckExact(item)) {
      Py_ssize_t size;
      const char* letters = PyUnicode_AsUTF8AndSize(item, &size);
      if (!letters) return PyErr_Clear(), false;
      return append(text += 's', size), text.append(letters, size), true;
    }
    const bool is_sized = PyTuple_Check(item) && place == Place::kSizes;  // Such as torch.Size.
    if (is_sized || PyTuple_CheckExact(item) || PyList_CheckExact(item)) {
      append(text += PyList_CheckExact(item) ? '[' : '(', int(PySequence_Fast_GET_SIZE(item)));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(item); ++i) {
        const nb::object entry = nb::borrow(PySequence_Fast_GET_ITEM(item, i));
        if (!describe(entry.ptr(), place, text, depth + 1)) return false;
      }
      return true;
    }
    if (PyDict_CheckExact(item)) {
      append(text += '{', int(PyDict_Size(item)));
      for (const auto [key, entry] : nb::borrow<nb::dict>(item)) {
        if (!describe(key.ptr(), Place::kOptions, text, depth + 1)) return false;
        if (!describe(entry.ptr(), place, text, depth + 1)) return false;
      }
      return true;
    }
    if (PyLong_CheckExact(item) || PyBool_Check(item) || PyFloat_CheckExact(item) ||
        PyComplex_CheckExact(item)) {
      return place == Place::kModes ? take_fill(item) : describe_number(item, place, text);
    }
    return describe_other(item, place, text, depth);
  }

  // Records a fill. The integer 0 is not an operand, and a fill that serves several sides is
  // recorded once.
  bool take_fill(PyObject* fill) {
    if (PyLong_CheckExact(fill) && PyObject_Not(fill)) return form += '0', true;
    size_t index = 0;
    while (index < fills.size() && !fills[index].is(nb::handle(fill))) ++index;
    if (index == fills.size()) {
      fills.push_back(nb::borrow(fill));
      has_values = has_values && describe(fill, Place::kOptions, values);
    }
    return append(form += '?', int(index)), true;
  }

  std::string form, sizes, values;
  std::vector<nb::object> fills;
  bool has_values = true;

 private:
  bool describe_number(PyObject* item, Place place, std::string& text) {
    if (PyBool_Check(item)) return text += item == Py_True ? 'T' : 'F', true;
    if (PyFloat_CheckExact(item)) return append(text += 'f', PyFloat_AS_DOUBLE(item)), true;
    if (PyComplex_CheckExact(item)) return append(text += 'c', PyComplex_AsCComplex(item)), true;
    int overflow;
    const Index number = PyLong_AsLongLongAndOverflow(item, &overflow);
    text += 'i';
    append(place == Place::kSizes ? sizes : text, number);
    return !overflow;
  }

  bool describe_other(PyObject* item, Place place, std::string& text, int depth) {
    const nb::handle object(item), type = object.type();
    // `kinds_` keeps the type alive, so its address stays unique.
    const nb::object kind = kinds_[type];
    if (PyTuple_CheckExact(kind.ptr())) {
      // A record. Some fields of a mode are operands. A record that has none, such as Sides, may
      // hold modes instead.
      PyObject* const operand_fields = PyTuple_GET_ITEM(kind.ptr(), 0);
      const bool holds_modes = PyTuple_GET_ITEM(kind.ptr(), 1) == Py_True;
      if (place != Place::kModes) return false;
      append(text += 'r', type.ptr());
      for (const auto [name, field] : nb::cast<nb::dict>(object.attr("__dict__"))) {
        const Place inner = holds_modes ? Place::kModes : Place::kOptions;
        if (is_operand(field.ptr(), PyDict_GetItem(operand_fields, name.ptr()))
                ? !take_fill(field.ptr())
                : !describe(field.ptr(), inner, text, depth + 1)) {
          return false;
        }
      }
      return text += '.', true;
    }
    const int code = nb::cast<int>(kind);
    if (place == Place::kSizes) {
      return code >= kInteger && describe(object.attr("tolist")().ptr(), place, text, depth + 1);
    }
    if (code != kNumber && code != kInteger) return false;
    if (place == Place::kModes) return take_fill(item);
    const nb::bytes bits(object.attr("tobytes")());
    append(text += 'g', type.ptr());
    return text.append(bits.c_str(), bits.size()), true;
  }

  const nb::handle kinds_;
};

nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

}  // namespace

nb::object split(nb::tuple arguments, nb::handle kinds) {
  if (arguments.size() != 4) throw nb::value_error("there must be four arguments");
  const auto argument = [&](int index) { return PyTuple_GET_ITEM(arguments.ptr(), index); };
  Splitter parts(kinds);
  parts.form.reserve(256);
  parts.sizes.reserve(128);
  const bool is_known = parts.describe(argument(0), Place::kSizes, parts.form) &&
                        parts.describe(argument(1), Place::kModes, parts.form) &&
                        (argument(2) == Py_None || parts.take_fill(argument(2))) &&
                        parts.describe(argument(3), Place::kOptions, parts.form += ',');
  if (!is_known) return nb::none();
  const nb::object fills = nb::steal(PyTuple_New(parts.fills.size()));
  if (!fills) throw nb::python_error();
  for (size_t i = 0; i < parts.fills.size(); ++i) {
    PyTuple_SET_ITEM(fills.ptr(), i, parts.fills[i].release().ptr());
  }
  const nb::bytes form = as_bytes(parts.form), sizes = as_bytes(parts.sizes);
  // The form encodes its own end and the number of sizes, so concatenating cannot give two
  // different calls the same key.
  const nb::object exact = parts.has_values
                               ? nb::object(as_bytes(parts.form += parts.sizes += parts.values))
                               : nb::none();
  return nb::make_tuple(exact, form, sizes, fills);
}

}  // namespace anypad
