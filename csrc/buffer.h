// The memory behind a Python object, with the bytes that a job may touch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>

#include "geometry.h"

namespace anypad {

// Accepts the buffer protocol, or a DLPack capsule, which is the fastest export of a tensor.
class Buffer {
 public:
  Buffer(nanobind::handle object, bool writable) {
    if (PyCapsule_CheckExact(object.ptr())) {
      const auto* tensor =
          static_cast<nanobind::dlpack::dltensor*>(PyCapsule_GetPointer(object.ptr(), "dltensor"));
      if (!tensor) throw nanobind::python_error();
      require(tensor->device.device_type == nanobind::device::cpu::value && tensor->data,
              "the tensor has no memory on the CPU");
      const Index item = tensor->dtype.bits * tensor->dtype.lanes / 8;
      data_ = static_cast<char*>(tensor->data) + tensor->byte_offset;
      measure(tensor->ndim, tensor->shape, tensor->strides, item, item);
      return;
    }
    Py_buffer& view = held_.view;
    if (PyObject_GetBuffer(object.ptr(), &view, writable ? PyBUF_RECORDS : PyBUF_RECORDS_RO)) {
      throw nanobind::python_error();
    }
    require(!view.format || !std::strchr(view.format, 'O'), "objects cannot be moved as bytes");
    data_ = static_cast<char*>(view.buf);
    measure(view.ndim, view.shape, view.strides, view.itemsize, 1);
  }

  // Checks that the array holds all the bytes that are `needed`, and returns its first element.
  char* data(const Extent& needed) const {
    require(extent_.holds(needed), "the job reaches outside its array");
    return data_;
  }

  const Extent& extent() const { return extent_; }

 private:
  template <class Int>
  void measure(int rank, const Int* shape, const Int* strides, Index item, Index stride_unit) {
    extent_ = {0, item};
    for (int axis = rank - 1; axis >= 0; --axis) {
      extent_.stretch(shape[axis], strides ? strides[axis] * stride_unit : extent_.high);
    }
  }

  struct Held {  // A member, so that it is released when the constructor throws too.
    Py_buffer view{};
    ~Held() { PyBuffer_Release(&view); }
  } held_;
  char* data_;
  Extent extent_;
};

}  // namespace anypad
