// lbd_kernels._C: the CPU kernels behind CPython's limited API.
//
// Nothing here includes or links torch, so one binary serves every torch and Python version.
// Tensors arrive as addresses, which cannot be checked: the ops of lbd_kernels vouch for them.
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
  float real() { return float(PyFloat_AsDouble(object())); }
  Dtype dtype() { return Dtype(integer()); }
  template <class T>
  T* address() {
    return static_cast<T*>(PyLong_AsVoidPtr(object()));
  }
  Layout layout() {
    PyObject* tuple = object();
    const auto item = [&](int i) { return int64_t(PyLong_AsLongLong(PyTuple_GetItem(tuple, i))); };
    return {item(0), item(1), item(2), item(3), item(4), item(5)};
  }

  Fused fused() {
    PyObject* tuple = object();
    if (tuple == Py_None) return {};
    PyObject* items[5];
    for (int i = 0; i < 5; ++i) {
      if (!(items[i] = PyTuple_GetItem(tuple, i))) return {};
    }
    Arguments a(items, 5);
    return {Activation(a.integer()), a.address<float>(), a.integer(), a.integer(),
            a.address<void>()};
  }

 private:
  PyObject* const* next_;
  PyObject* const* end_;
};

// The arguments that lead every call.
class Call {
 public:
  explicit Call(Arguments& arguments)
      : instruction_set_(arguments.integer()),
        parallel_for_(reinterpret_cast<ParallelFor>(arguments.address<void>())) {}

  // Calls body(executor), without the GIL unless the tensor is small.
  template <class Body>
  PyObject* run(int64_t numel, Body body) const {
    if (PyErr_Occurred()) return nullptr;
    if (instruction_set_ < 0 || instruction_set_ >= kInstructionSetCount ||
        !kInstructionSets[instruction_set_]) {
      PyErr_SetString(PyExc_ValueError, "this processor lacks the instruction set asked for");
      return nullptr;
    }
    bool out_of_memory = false;
    PyThreadState* thread = numel > 16384 ? PyEval_SaveThread() : nullptr;
    try {
      body(Executor{kInstructionSets[instruction_set_]->sweeps, parallel_for_});
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    if (thread) PyEval_RestoreThread(thread);
    return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
  }

 private:
  int64_t instruction_set_;
  ParallelFor parallel_for_;
};

// The arguments that lead a dropout call, in their order.
struct DropoutCall {
  explicit DropoutCall(Arguments& arguments)
      : call(arguments),
        layout(arguments.layout()),
        dtype(arguments.dtype()),
        output_dtype(arguments.dtype()),
        key(arguments.address<uint64_t>()),
        logits(arguments.object()) {}

  // Calls body(executor, noise).
  template <class Body>
  PyObject* run(Body body) const {
    // A frozen rate comes as a float, in place of the logits' address.
    const bool frozen = PyFloat_Check(logits);
    const float fixed_logit = frozen ? float(PyFloat_AsDouble(logits)) : 0.0f;
    const float* keep_logit = frozen ? &fixed_logit : static_cast<float*>(PyLong_AsVoidPtr(logits));
    return call.run(layout.numel, [&](const Executor& executor) {
      const std::vector<float> keep = keep_probs(keep_logit, layout.features);
      body(executor, Noise{*key, keep.data()});
    });
  }

  Call call;
  Layout layout;
  Dtype dtype, output_dtype;
  const uint64_t* key;
  PyObject* logits;
};

PyObject* dropout_forward(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const DropoutCall call(a);
  Forward job{call.layout,       call.dtype,           call.output_dtype,
              Noise{},           a.address<void>(),    a.address<void>(),
              a.address<void>(), a.address<int64_t>(), a.fused()};
  return call.run([&](const Executor& executor, const Noise& noise) {
    job.noise = noise;
    forward(executor, job);
  });
}

PyObject* dropout_backward(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const DropoutCall call(a);
  float* grad_logit = a.address<float>();
  float* grad_bias = a.address<float>();
  Backward job{
      call.layout,
      call.dtype,
      call.output_dtype,
      Noise{},
      a.address<void>(),
      a.address<void>(),
      a.address<void>(),
      {Estimator(a.integer()), a.address<float>(), a.address<int64_t>(), a.address<float>()},
      a.fused()};
  return call.run([&](const Executor& executor, const Noise& noise) {
    job.noise = noise;
    backward(executor, job, grad_logit, grad_bias);
  });
}

template <void (*operation)(const Executor&, const Sample&)>
PyObject* sampling(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const Call call(a);
  const uint64_t* key = a.address<uint64_t>();
  Sample job{a.integer(),       a.dtype(),         a.dtype(),        0,
             a.address<void>(), a.address<void>(), a.address<void>()};
  return call.run(job.numel, [&](const Executor& executor) {
    job.key = *key;
    operation(executor, job);
  });
}

PyObject* variational_kl(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const Call call(a);
  const Kl job{a.integer(),       a.dtype(),          {a.real(), a.real(), a.real()},
               a.address<void>(), a.address<float>(), a.address<float>(),
               a.address<float>()};
  float* total = a.address<float>();
  return call.run(job.numel, [&](const Executor& executor) { *total = kl(executor, job); });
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
    {"sample_forward", fast(sampling<sample_forward>), METH_FASTCALL, nullptr},
    {"sample_backward", fast(sampling<sample_backward>), METH_FASTCALL, nullptr},
    {"variational_kl", fast(variational_kl), METH_FASTCALL, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS,
     "This processor's instruction sets, fastest first, each with the number that selects it."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_C", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
