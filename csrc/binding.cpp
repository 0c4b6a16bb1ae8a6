// lbd_kernels._C: the CPU kernels behind CPython's limited API.
//
// Nothing here includes or links torch, so one binary serves every torch and Python version.
// Tensors arrive as addresses, which cannot be checked: lbd_kernels._ops vouches for them.
#include <Python.h>

#include <new>

#include "cpu/driver.h"

namespace {

using namespace lbd;
using namespace lbd::cpu;

// Fastest first; null where unavailable.
const Kernels* const kInstructionSets[] = {avx512_kernels(), avx2_kernels(), portable_kernels()};
constexpr int kInstructionSetCount = sizeof kInstructionSets / sizeof *kInstructionSets;

// Reads positional arguments in order, at a fraction of the cost of PyArg_ParseTuple.
// A bad one leaves a Python error set.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : next_(items), end_(items + count) {}

  PyObject* object() {
    if (next_ != end_) return *next_++;
    PyErr_SetString(PyExc_TypeError, "too few arguments");
    return Py_None;
  }
  int64_t integer() { return PyLong_AsLongLong(object()); }
  template <class T>
  T* address() {
    return static_cast<T*>(PyLong_AsVoidPtr(object()));
  }
  Layout layout() {
    PyObject* tuple = object();
    const auto item = [&](int i) { return int64_t(PyLong_AsLongLong(PyTuple_GetItem(tuple, i))); };
    return {item(0), item(1), item(2), item(3), item(4), item(5)};
  }

 private:
  PyObject* const* next_;
  PyObject* const* end_;
};

// The arguments that lead every call, in their order.
struct Call {
  explicit Call(Arguments& arguments)
      : instruction_set(arguments.integer()),
        parallel_for(reinterpret_cast<ParallelFor>(arguments.address<void>())),
        layout(arguments.layout()),
        dtype(Dtype(arguments.integer())),
        key(arguments.address<uint64_t>()),
        logits(arguments.object()) {}

  // Calls body(executor, noise), without the GIL unless the tensor is small.
  template <class Body>
  PyObject* run(Body body) const {
    // A frozen rate comes as a float, in place of the logits' address.
    const bool frozen = PyFloat_Check(logits);
    const float fixed_logit = frozen ? float(PyFloat_AsDouble(logits)) : 0.0f;
    const float* keep_logit = frozen ? &fixed_logit : static_cast<float*>(PyLong_AsVoidPtr(logits));
    if (PyErr_Occurred()) return nullptr;
    if (instruction_set < 0 || instruction_set >= kInstructionSetCount ||
        !kInstructionSets[instruction_set]) {
      PyErr_SetString(PyExc_ValueError, "this processor lacks the instruction set asked for");
      return nullptr;
    }
    bool out_of_memory = false;
    PyThreadState* thread = layout.numel > 16384 ? PyEval_SaveThread() : nullptr;
    try {
      const std::vector<float> keep = keep_probs(keep_logit, layout.features);
      body(Executor{*kInstructionSets[instruction_set], parallel_for}, Noise{*key, keep.data()});
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    if (thread) PyEval_RestoreThread(thread);
    return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
  }

  int64_t instruction_set;
  ParallelFor parallel_for;
  Layout layout;
  Dtype dtype;
  const uint64_t* key;
  PyObject* logits;
};

PyObject* dropout_forward(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments arguments(items, count);
  const Call call(arguments);
  const void* x = arguments.address<void>();
  void* y = arguments.address<void>();
  void* antithetic = arguments.address<void>();
  return call.run([&](const Executor& executor, const Noise& noise) {
    forward(executor, {call.layout, call.dtype, noise, x, y, antithetic});
  });
}

PyObject* dropout_backward(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments arguments(items, count);
  const Call call(arguments);
  const void* grad_y = arguments.address<void>();
  const void* x = arguments.address<void>();
  const float* gap = arguments.address<float>();
  void* grad_x = arguments.address<void>();
  float* grad_logit = arguments.address<float>();
  return call.run([&](const Executor& executor, const Noise& noise) {
    backward(executor, {call.layout, call.dtype, noise, grad_y, x, gap, grad_x}, grad_logit);
  });
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* numbers = PyDict_New();
  for (int i = 0; numbers && i < kInstructionSetCount; ++i) {
    if (!kInstructionSets[i]) continue;
    PyObject* number = PyLong_FromLong(i);
    if (!number || PyDict_SetItemString(numbers, kInstructionSets[i]->name, number) != 0) {
      Py_CLEAR(numbers);
    }
    Py_XDECREF(number);
  }
  return numbers;
}

PyCFunction fast(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"dropout_forward", fast(dropout_forward), METH_FASTCALL, nullptr},
    {"dropout_backward", fast(dropout_backward), METH_FASTCALL, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS,
     "This processor's instruction sets, fastest first, each with the number that selects it."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_C", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
