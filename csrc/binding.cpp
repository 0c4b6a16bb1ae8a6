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
using Address = unsigned long long;

// Fastest first; null where unavailable.
const Kernels* const kInstructionSets[] = {avx512_kernels(), avx2_kernels(), portable_kernels()};
constexpr int kInstructionSetCount = sizeof kInstructionSets / sizeof *kInstructionSets;

template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(static_cast<uintptr_t>(address));
}

// The arguments that lead every call.
struct Call {
  int instruction_set, dtype;
  Address parallel_for, key, keep_logit;
  float fixed_logit;  // Stands in when keep_logit is null.
  long long numel, features, inner, examples, example_stride, channels;

  Layout layout() const { return {numel, features, inner, examples, example_stride, channels}; }

  // Calls body(executor, noise) without the GIL.
  template <class Body>
  PyObject* run(Body body) const {
    if (instruction_set < 0 || instruction_set >= kInstructionSetCount ||
        !kInstructionSets[instruction_set]) {
      PyErr_SetString(PyExc_ValueError, "this processor lacks the instruction set asked for");
      return nullptr;
    }
    bool out_of_memory = false;
    PyThreadState* thread = PyEval_SaveThread();
    try {
      const Rates rates(keep_logit ? pointer<float>(keep_logit) : &fixed_logit, features);
      body(Executor{*kInstructionSets[instruction_set], reinterpret_cast<ParallelFor>(parallel_for)},
           Noise{*pointer<uint64_t>(key), rates.keep.data(), rates.scale.data()});
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    PyEval_RestoreThread(thread);
    return out_of_memory ? PyErr_NoMemory() : Py_BuildValue("");
  }
};

template <class... Addresses>
bool parse(PyObject* args, const char* format, Call& c, Addresses&... addresses) {
  return PyArg_ParseTuple(args, format, &c.instruction_set, &c.parallel_for, &c.numel, &c.features,
                          &c.inner, &c.examples, &c.example_stride, &c.channels, &c.dtype, &c.key,
                          &c.keep_logit, &c.fixed_logit, &addresses...);
}
#define LBD_CALL_FORMAT "iK(LLLLLL)iKKf"

PyObject* dropout_forward(PyObject*, PyObject* args) {
  Call call;
  Address x, y, antithetic;
  if (!parse(args, LBD_CALL_FORMAT "KKK", call, x, y, antithetic)) return nullptr;
  return call.run([&](const Executor& executor, const Noise& noise) {
    forward(executor, {call.layout(), Dtype(call.dtype), noise, pointer<void>(x), pointer<void>(y),
                       pointer<void>(antithetic)});
  });
}

PyObject* dropout_backward(PyObject*, PyObject* args) {
  Call call;
  Address grad_y, x, gap, grad_x, grad_logit;
  if (!parse(args, LBD_CALL_FORMAT "KKKKK", call, grad_y, x, gap, grad_x, grad_logit)) {
    return nullptr;
  }
  return call.run([&](const Executor& executor, const Noise& noise) {
    backward(executor,
             {call.layout(), Dtype(call.dtype), noise, pointer<void>(grad_y), pointer<void>(x),
              pointer<float>(gap), pointer<void>(grad_x)},
             pointer<float>(grad_logit));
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

PyMethodDef methods[] = {
    {"dropout_forward", dropout_forward, METH_VARARGS, nullptr},
    {"dropout_backward", dropout_backward, METH_VARARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS,
     "This processor's instruction sets, fastest first, each with the number that selects it."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_C", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
