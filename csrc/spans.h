// Finds where many tensors lie in memory. A Python loop takes longer over a small tensor than the scan does, and
// without libtorch the quickest way in is to call the descriptors of torch.Tensor directly.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>

#include <map>
#include <tuple>

#include "kernels.h"

namespace gradguard {

class TensorReader {
 public:
  explicit TensorReader(const nanobind::tuple& tools) {
    for (int i = 0; i < kToolCount; ++i) tools_[i] = nanobind::handle(tools[i]).ptr();
  }

  // False unless this is a plain, contiguous float tensor with memory of its own, on a device that has kernels.
  bool read(PyObject* tensor, Span& span, int& device) {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    if (type != tools_[kTensor] && type != tools_[kParameter]) return false;
    if (!read_format(tensor) || holds(get(kIsNested, tensor))) return false;
    if (holds(get(kIsCpu, tensor))) {
      device = -1;
    } else if (tools_[kHasCuda] == Py_True && holds(get(kIsCuda, tensor))) {
      device = nanobind::cast<int>(call(kGetDevice, tensor));
    } else {
      return false;
    }
    if (!holds(call(kIsContiguous, tensor))) return false;
    const auto address = nanobind::cast<std::uintptr_t>(call(kDataPtr, tensor));
    span = {reinterpret_cast<const void*>(address), nanobind::cast<std::size_t>(get(kNbytes, tensor)) / format_.bytes,
            format_};
    return address != 0;
  }

 private:
  // The order of `_TOOLS` in gradguard/ops/finite.py.
  enum Tool {
    kTensor, kParameter, kFormats, kHasCuda,
    kDtype, kIsNested, kIsCpu, kIsCuda, kNbytes,
    kIsContiguous, kDataPtr, kGetDevice,
    kToolCount,
  };

  static bool holds(const nanobind::object& value) { return value.ptr() == Py_True; }

  static nanobind::object owned(PyObject* result) {
    if (result == nullptr) throw nanobind::python_error();
    return nanobind::steal(result);
  }

  nanobind::object get(Tool property, PyObject* tensor) const {
    return owned(Py_TYPE(tools_[property])->tp_descr_get(tools_[property], tensor, tools_[kTensor]));
  }

  nanobind::object call(Tool method, PyObject* tensor) const {
    return owned(PyObject_CallOneArg(tools_[method], tensor));
  }

  bool read_format(PyObject* tensor) {
    const nanobind::object dtype = get(kDtype, tensor);
    if (dtype.is(dtype_)) return true;
    PyObject* bits = PyDict_GetItem(tools_[kFormats], dtype.ptr());
    if (bits == nullptr) return false;
    std::tie(format_.bytes, format_.mask, format_.pattern) =
        nanobind::cast<std::tuple<int, std::uint64_t, std::uint64_t>>(nanobind::handle(bits));
    dtype_ = dtype;
    return true;
  }

  PyObject* tools_[kToolCount];
  nanobind::object dtype_;  // the last one seen, whose format is format_
  Format format_{};
};

// Returns ({CUDA device index, or -1 for the CPU: its spans as bytes}, [every other value except None]).
inline nanobind::tuple spans_of(const nanobind::list& tensors, const nanobind::tuple& tools) {
  TensorReader reader(tools);
  std::map<int, std::vector<Span>> found;
  nanobind::list others;
  for (nanobind::handle tensor : tensors) {
    if (tensor.is_none()) continue;
    Span span;
    int device;
    bool readable = false;
    try {
      readable = reader.read(tensor.ptr(), span, device);
    } catch (const nanobind::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;  // sparse tensors and torch.func wrappers have no address
    }
    readable ? found[device].push_back(span) : others.append(tensor);
  }
  nanobind::dict packed;
  for (const auto& [device, spans] : found) {
    packed[nanobind::int_(device)] = nanobind::bytes(spans.data(), spans.size() * sizeof(Span));
  }
  return nanobind::make_tuple(packed, others);
}

}  // namespace gradguard
