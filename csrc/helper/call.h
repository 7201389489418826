// Reads the Python arguments of a call into a key and a row of integer registers. Part of helper.cpp.
#pragma once

#include "python_abi.h"

namespace {

constexpr int kMaxKey = 256, kMaxInputs = 4000, kMaxRegisters = 4096;

struct Shared {
  Object *ndarray, *borrowed;   // types
  Object* kinds;                // dict: type -> (Kind, ...), filled by Python as it meets types
  Object* stream_handle;        // function: stream object -> int
  Object *simulation, *target;  // a thread-local object, and the name of its attribute
  Object *requires_grad, *is_neg, *current_level;
} shared;

enum Kind { kUnknown, kNumpy, kTorch, kInteger, kReal, kOption, kLent, kIntegers };
constexpr i64 kWritable = 1;  // the one flag of a Borrowed that the helper sets itself
enum KindField { kLend = 1, kExchangeApi, kGradEnabled, kBumpVersions, kForwardMode };  // all but the first are torch's
constexpr int kCpu = 1, kComplex = 5;                                                   // DLPack's codes

[[gnu::noinline]] i64 integer_at(Object* tuple, int index) { return PyLong_AsLong(PyTuple_GetItem(tuple, index)); }

// Consumes a new reference, and says whether it was True.
bool is_true(Object* result) {
  Py_DecRef(result);
  return result == &_Py_TrueStruct;
}

// Whether forward-mode autograd is on, so that Python must look for tangents.
bool has_forward_level(Object* kind) {
  Object* level = PyObject_GetAttr(PyTuple_GetItem(kind, kForwardMode), shared.current_level);
  const bool is_on = !level || PyLong_AsLong(level) >= 0;
  Py_DecRef(level);
  return is_on;
}

struct Call {
  i64 key[kMaxKey];
  i64 registers[kMaxRegisters];  // 0 is the stream
  int key_size = 0, inputs = 1;
  Object* handle;  // of an explicit stream, as an int; else None
  bool has_stream;
  Object* torch = nullptr;  // the `kinds` entry of any torch argument
  al::u64 torch_arguments = 0;
  bool torch_on_gpu = false;
  Object* fresh = nullptr;  // an output that the op has just allocated, of which autograd knows nothing

  [[gnu::noinline]] bool add_array(i64 data, int rank, const i64* shape, i64 dtype, i64 device, i64 flags) {
    if (unsigned(rank) > 64 || inputs + 2 * rank + 1 > kMaxInputs) return false;
    key[key_size++] = kNumpy | flags << 8 | i64(rank) << 16;
    key[key_size++] = dtype;
    key[key_size++] = device;
    registers[inputs++] = data;
    for (int axis = 0; axis < rank; ++axis) registers[inputs++] = shape[axis];
    return true;
  }

  [[gnu::noinline]] bool add_numpy(const NumpyArray& array) {
    if (!(array.flags & kNumpyAligned) ||
        !add_array(address(array.data), array.rank, array.shape, address(array.dtype->scalar_type),
                   array.dtype->byte_order, array.flags & kNumpyWriteable ? kWritable : 0)) {
      return false;
    }
    for (int axis = 0; axis < array.rank; ++axis) registers[inputs++] = array.byte_strides[axis];
    return true;
  }

  [[gnu::noinline]] bool add_tensor(const DLTensor& tensor, i64 flags, i64 offset = 0) {
    const i64 dtype = tensor.code | tensor.bits << 8 | i64(tensor.lanes) << 16;
    const i64 device = i64(tensor.device_type) << 32 | tensor.device_id;
    const i64 data = address(tensor.data) + tensor.byte_offset + offset;
    if (!add_array(data, tensor.rank, tensor.shape, dtype, device, flags)) return false;
    const al::u64 element = tensor.bits * tensor.lanes / 8;
    i64 compact = 1;
    for (int axis = tensor.rank; axis-- > 0; compact *= tensor.shape[axis]) {
      registers[inputs + axis] = (tensor.strides ? tensor.strides[axis] : compact) * element;
    }
    inputs += tensor.rank;
    return true;
  }

  // False if two libraries are on different streams, which Python must put in order.
  bool follow(i64 stream) {
    if (!has_stream) has_stream = true, registers[0] = stream;
    return handle != &_Py_NoneStruct || registers[0] == stream;
  }

  // See Lend in aiter_lite/arrays/producers.py. The argument keeps the memory alive, so a capsule can go at once.
  [[gnu::noinline]] bool add_lent(Object* argument, Object* kind) {
    Object* lent = PyObject_CallFunctionObjArgs(PyTuple_GetItem(kind, kLend), argument, handle, nullptr);
    if (!lent) return false;
    Object* first = PyTuple_GetItem(lent, 0);
    const auto* tensor = static_cast<DLTensor*>(first->type == &PyLong_Type ? PyLong_AsVoidPtr(first)
                                                                            : PyCapsule_GetPointer(first, "dltensor"));
    const bool added = tensor && tensor->code != kComplex &&
                       add_tensor(*tensor, integer_at(lent, 3), integer_at(lent, 1)) &&
                       (tensor->device_type == kCpu || follow(integer_at(lent, 2)));
    Py_DecRef(lent);
    return added;
  }

  bool holds_plain_values(Object* argument, Object* kind) {
    if (is_true(PyObject_GetAttr(argument, shared.requires_grad)) &&
        is_true(PyObject_CallNoArgs(PyTuple_GetItem(kind, kGradEnabled)))) {
      return false;
    }
    if (PyErr_Occurred() || is_true(PyObject_CallMethodObjArgs(argument, shared.is_neg, nullptr))) return false;
    return !PyErr_Occurred();
  }

  // Here and in add_lent, a complex tensor goes to Python, since it may be lazily conjugated.
  bool add_torch(Object* argument, Object* kind) {
    if (argument != fresh && !holds_plain_values(argument, kind)) return false;
    if (!torch && has_forward_level(kind)) return false;
    torch = kind;
    const auto* api = reinterpret_cast<DLExchangeApi*>(integer_at(kind, kExchangeApi));
    if (!api) return add_lent(argument, kind);
    DLTensor tensor;
    if (api->borrow(argument, &tensor) || tensor.code == kComplex || !add_tensor(tensor, kWritable)) return false;
    if (torch_on_gpu || tensor.device_type == kCpu || handle != &_Py_NoneStruct) return true;
    torch_on_gpu = true;
    void* stream = nullptr;
    return !api->current_stream(tensor.device_type, tensor.device_id, &stream) && follow(address(stream));
  }

  [[gnu::noinline]] bool add_integer(Object* argument) {
    i64 value = PyLong_AsLong(argument);
    const bool beyond_signed = value == -1 && PyErr_Occurred();
    if (beyond_signed) PyErr_Clear(), value = PyLong_AsUnsignedLongLong(argument);
    key[key_size++] = kInteger | beyond_signed << 8;
    registers[inputs++] = value;
    return !beyond_signed || !PyErr_Occurred();
  }

  [[gnu::noinline]] bool add_real(Object* argument) {
    const double value = PyFloat_AsDouble(argument);
    key[key_size++] = kReal;
    __builtin_memcpy(&registers[inputs++], &value, sizeof value);
    return value != -1 || !PyErr_Occurred();
  }

  bool add_integers(Object* tuple) {
    const i64 count = PyTuple_Size(tuple);
    if (inputs + count > kMaxInputs) return false;
    key[key_size++] = kIntegers | count << 16;
    for (i64 i = 0; i < count; ++i) {
      if ((registers[inputs++] = PyLong_AsLong(PyTuple_GetItem(tuple, i))) == -1 && PyErr_Occurred()) return false;
    }
    return true;
  }

  bool add_option(Object* argument) {
    key[key_size++] = address(argument);  // the plan keeps the object alive
    return true;
  }

  bool add_text(Object* text) {
    Py_IncRef(text);
    PyUnicode_InternInPlace(&text);  // so that equal texts share a plan
    add_option(text);
    Py_DecRef(text);
    return true;
  }

  bool add(Object* argument, int position) {
    Object* type = argument->type;
    if (type == shared.ndarray) return add_numpy(*static_cast<NumpyArray*>(argument));
    if (argument == &_Py_NoneStruct || type == &PyBool_Type) return add_option(argument);
    if (type == &PyFloat_Type) return add_real(argument);
    if (type == &PyLong_Type) return add_integer(argument);
    if (type == &PyTuple_Type) return add_integers(argument);
    if (type == &PyUnicode_Type) return add_text(argument);
    if (type == shared.borrowed) {
      return add_tensor(*reinterpret_cast<DLTensor*>(integer_at(argument, 0)), integer_at(argument, 1));
    }
    Object* kind = PyDict_GetItem(shared.kinds, type);
    switch (kind ? integer_at(kind, 0) : i64(kUnknown)) {
      case kLent:
        return add_lent(argument, kind);
      case kNumpy:
        return add_numpy(*static_cast<NumpyArray*>(argument));
      case kTorch:
        torch_arguments |= al::u64(argument != fresh) << position;
        return add_torch(argument, kind);
      case kInteger:
        return add_integer(argument);
      case kReal:
        return add_real(argument);
      case kOption:
        return add_option(argument);
      default:
        return false;
    }
  }

  // False if Python must convert, or refuse, some argument first.
  bool read(Object* stream, Object* const* arguments, i64 count) {
    has_stream = stream != &_Py_NoneStruct;
    if (has_stream && stream->type != &PyLong_Type) {
      if (!(handle = PyObject_CallFunctionObjArgs(shared.stream_handle, stream, nullptr))) return false;
    } else {
      Py_IncRef(handle = stream);
    }
    registers[0] = has_stream ? PyLong_AsLong(handle) : 0;
    bool readable = registers[0] >= 0 && count <= 64 && add_simulation();
    for (int i = 0; readable && i < count; ++i) readable = add(arguments[i], i);
    Py_DecRef(handle);
    return readable;
  }

  bool add_simulation() {
    Object* target = PyObject_GetAttr(shared.simulation, shared.target);
    add_option(target);
    Py_DecRef(target);
    return true;
  }
};

}  // namespace
