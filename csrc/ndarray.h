// The little of NumPy's binary interface that the direct entry uses, so that the build needs no
// NumPy. It is the same in every release of NumPy 2. The buffer protocol takes as long as a small
// pad does.
#pragma once

#include <nanobind/nanobind.h>

#include "kernels.h"

namespace anypad {

struct Ndarray {
  PyObject head;
  char* data;
  int rank;
  Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;

  // The caller knows that it is one.
  static const Ndarray& of(nanobind::handle array) {
    return *reinterpret_cast<const Ndarray*>(array.ptr());
  }
};

// A new array with the type and dtype of `like`. `api` is NumPy's capsule `_ARRAY_API`.
inline nanobind::object new_ndarray(nanobind::handle api, nanobind::handle like, int rank,
                                    const Index* shape, const Index* strides) {
  static_assert(sizeof(Index) == sizeof(Py_ssize_t));
  using NewFromDescr = PyObject* (*)(PyTypeObject*, PyObject*, int, const Index*, const Index*,
                                     void*, int, PyObject*);
  constexpr int kNewFromDescr = 94;
  auto* functions = static_cast<NewFromDescr*>(PyCapsule_GetPointer(api.ptr(), nullptr));
  if (!functions) throw nanobind::python_error();
  PyObject* array =
      functions[kNewFromDescr](Py_TYPE(like.ptr()), Py_NewRef(Ndarray::of(like).dtype), rank, shape,
                               strides, nullptr, 0, nullptr);
  if (!array) throw nanobind::python_error();
  return nanobind::steal(array);
}

}  // namespace anypad
