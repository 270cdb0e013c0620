// The memory behind a Python object, with the bytes that a job may touch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>

#include "geometry.h"
#include "ndarray.h"

namespace anypad {

// The start of DLPack's C exchange API, version 1. It shows a tensor with no allocation.
struct DlpackExchange {
  std::uint32_t major, minor;
  void *older, *allocate, *to_managed, *from_managed;
  int (*show)(void* object, nanobind::dlpack::dltensor*);

  // Null unless `capsule` holds one.
  static const DlpackExchange* in(nanobind::handle capsule) {
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
    const auto* found =
        static_cast<DlpackExchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    return found->major == 1 && found->show ? found : nullptr;
  }
};

// Accepts the buffer protocol, or a DLPack capsule.
class Buffer {
 public:
  Buffer(nanobind::handle object, bool writable) {
    if (PyCapsule_CheckExact(object.ptr())) {
      const auto* tensor =
          static_cast<nanobind::dlpack::dltensor*>(PyCapsule_GetPointer(object.ptr(), "dltensor"));
      if (!tensor) throw nanobind::python_error();
      show(*tensor);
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

  Buffer(const DlpackExchange& exchange, nanobind::handle object) {
    nanobind::dlpack::dltensor tensor;
    if (exchange.show(object.ptr(), &tensor)) throw nanobind::python_error();
    show(tensor);
  }

  // The caller knows that its cells hold no objects, and checks that it may be written.
  Buffer(const Ndarray& array, Index itemsize) : data_(array.data) {
    measure(array.rank, array.shape, array.strides, itemsize, 1);
  }

  // Checks that the array holds all the bytes that are `needed`, and returns its first element.
  char* data(const Extent& needed) const {
    require(extent_.holds(needed), "the job reaches outside its array");
    return data_;
  }

  const Extent& extent() const { return extent_; }

  int rank;
  Index item, shape[kMaxRank], strides[kMaxRank];  // In bytes.

 private:
  void show(const nanobind::dlpack::dltensor& tensor) {
    require(tensor.device.device_type == nanobind::device::cpu::value && tensor.data,
            "the tensor has no memory on the CPU");
    const Index bytes = tensor.dtype.bits * tensor.dtype.lanes / 8;
    data_ = static_cast<char*>(tensor.data) + tensor.byte_offset;
    measure(tensor.ndim, tensor.shape, tensor.strides, bytes, bytes);
  }

  template <class Int>
  void measure(int axes, const Int* sizes, const Int* steps, Index bytes, Index step_unit) {
    require(axes <= kMaxRank, "the array has too many axes");
    rank = axes;
    item = bytes;
    extent_ = {0, item};
    for (int axis = rank - 1; axis >= 0; --axis) {
      shape[axis] = sizes[axis];
      strides[axis] = steps ? checked_product(steps[axis], step_unit) : extent_.high;
      extent_.stretch(shape[axis], strides[axis]);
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
