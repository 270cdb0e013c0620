#include "arguments.h"

#include <string>
#include <vector>

#include "kernels.h"

namespace nb = nanobind;

namespace anypad {
namespace {

constexpr int kMaxDepth = 8;

// Which kind of argument is being read. That decides if a number is a size, an operand or an
// option.
enum class Role { kSizes, kModes, kOptions };

// The values of `kinds`, as in _api/calls.py. For a record type the value is a tuple instead.
enum { kUnknown, kNumber, kInteger, kHasList };

// True if a field's value is an operand. `choices` is null for a field that never holds one, and
// otherwise lists the values that select an option instead.
bool is_operand(PyObject* value, PyObject* choices) {
  const bool may_choose =
      PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || value == Py_None;
  return choices && !(may_choose && PySequence_Contains(choices, value) == 1);
}

// Splits arguments into their operands, and a description of all else.
class Splitter {
 public:
  explicit Splitter(nb::handle kinds) : kinds_(kinds) { text.reserve(256); }

  // Adds an exact description to `text`, in which 1, 1.0 and True differ, as do 0.0 and -0.0.
  // False if the object may change, or is of an unknown type.
  bool describe(PyObject* item, Role role, int depth = 0) {
    if (depth > kMaxDepth) return false;
    if (item == Py_None) return add('n');
    if (PyUnicode_CheckExact(item)) {
      Py_ssize_t size;
      const char* letters = PyUnicode_AsUTF8AndSize(item, &size);
      if (letters) return add_bytes('s', letters, size);
      PyErr_Clear();
      return false;
    }
    const bool is_sized = PyTuple_Check(item) && role == Role::kSizes;  // Such as torch.Size.
    if (is_sized || PyTuple_CheckExact(item) || PyList_CheckExact(item)) {
      add(PyList_CheckExact(item) ? '[' : '(', int(PySequence_Fast_GET_SIZE(item)));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(item); ++i) {
        const nb::object entry = nb::borrow(PySequence_Fast_GET_ITEM(item, i));
        if (!describe(entry.ptr(), role, depth + 1)) return false;
      }
      return true;
    }
    if (PyDict_CheckExact(item)) {
      add('{', int(PyDict_Size(item)));
      for (const auto [key, entry] : nb::borrow<nb::dict>(item)) {
        if (!describe(key.ptr(), Role::kOptions, depth + 1)) return false;
        if (!describe(entry.ptr(), role, depth + 1)) return false;
      }
      return true;
    }
    if (PyLong_CheckExact(item) || PyBool_Check(item) || PyFloat_CheckExact(item) ||
        PyComplex_CheckExact(item)) {
      return role == Role::kModes ? take_operand(item) : describe_number(item);
    }
    return describe_other(item, role, depth);
  }

  // The integer 0 is not an operand, and one that serves several sides is recorded once.
  bool take_operand(PyObject* operand) {
    if (PyLong_CheckExact(operand) && PyObject_Not(operand)) return add('0');
    size_t index = 0;
    while (index < operands.size() && !operands[index].is(nb::handle(operand))) ++index;
    if (index == operands.size()) operands.push_back(nb::borrow(operand));
    return add('?', int(index));
  }

  std::string text;
  std::vector<nb::object> operands;

 private:
  // Adds a letter for the type, and then the bytes of each value.
  template <class... Values>
  bool add(char type, Values... values) {
    text += type;
    (text.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
    return true;
  }

  bool add_bytes(char type, const char* bytes, size_t size) {
    add(type, size);
    text.append(bytes, size);
    return true;
  }

  bool describe_number(PyObject* item) {
    if (PyBool_Check(item)) return add(item == Py_True ? 'T' : 'F');
    if (PyFloat_CheckExact(item)) return add('f', PyFloat_AS_DOUBLE(item));
    if (PyComplex_CheckExact(item)) return add('c', PyComplex_AsCComplex(item));
    int overflow;
    const Index number = PyLong_AsLongLongAndOverflow(item, &overflow);
    return !overflow && add('i', number);
  }

  bool describe_other(PyObject* item, Role role, int depth) {
    const nb::handle object(item), type = object.type();
    // `kinds_` keeps the type alive, so its address stays unique.
    const nb::object kind = kinds_[type];
    if (PyTuple_CheckExact(kind.ptr())) {
      // A record. Some fields of a mode are operands. A record that has none, such as Sides, may
      // hold modes instead.
      PyObject* const operand_fields = PyTuple_GET_ITEM(kind.ptr(), 0);
      const bool holds_modes = PyTuple_GET_ITEM(kind.ptr(), 1) == Py_True;
      if (role != Role::kModes) return false;
      add('r', type.ptr());
      for (const auto [name, field] : nb::cast<nb::dict>(object.attr("__dict__"))) {
        const Role inner = holds_modes ? Role::kModes : Role::kOptions;
        PyObject* const choices = PyDict_GetItem(operand_fields, name.ptr());
        const bool is_known = is_operand(field.ptr(), choices)
                                  ? take_operand(field.ptr())
                                  : describe(field.ptr(), inner, depth + 1);
        if (!is_known) return false;
      }
      return add('.');
    }
    const int code = nb::cast<int>(kind);
    if (role == Role::kSizes) {
      return code >= kInteger && describe(object.attr("tolist")().ptr(), role, depth + 1);
    }
    if (code != kNumber && code != kInteger) return false;
    if (role == Role::kModes) return take_operand(item);
    const nb::bytes bits(object.attr("tobytes")());
    return add('g', type.ptr()) && add_bytes('b', bits.c_str(), bits.size());
  }

  const nb::handle kinds_;
};

}  // namespace

nb::object split(nb::tuple arguments, nb::handle kinds) {
  if (arguments.size() != 4) throw nb::value_error("there must be four arguments");
  const auto argument = [&](int index) { return PyTuple_GET_ITEM(arguments.ptr(), index); };
  PyObject *sizes = argument(0), *modes = argument(1), *value = argument(2), *options = argument(3);
  Splitter parts(kinds);
  const bool is_known =
      parts.describe(sizes, Role::kSizes) && parts.describe(modes, Role::kModes) &&
      (value == Py_None ? parts.describe(value, Role::kOptions) : parts.take_operand(value)) &&
      parts.describe(options, Role::kOptions);
  if (!is_known) return nb::none();
  nb::list operands;
  for (const nb::object& operand : parts.operands) operands.append(operand);
  return nb::make_tuple(nb::bytes(parts.text.data(), parts.text.size()), operands);
}

}  // namespace anypad
