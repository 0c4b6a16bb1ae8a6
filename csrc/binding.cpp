// _lbd_cpu: the CPU kernels behind CPython's limited API.
//
// Nothing here includes or links torch, so one binary serves every torch and Python version.
// Tensors arrive as addresses, which cannot be checked: lbd_kernels/_runtime/gate.py vouches for them.
#include <Python.h>

#include <cstring>
#include <new>

#include "cpu/driver.h"
#include "cpu/flips.h"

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
  uint64_t key() { return uint64_t(integer()); }  // An int, or a tensor that holds one.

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

// A frozen rate's logit is a float, in place of an address. It is then put in `fixed`.
const float* logits_at(PyObject* logits, float& fixed) {
  if (!PyFloat_Check(logits)) return static_cast<float*>(PyLong_AsVoidPtr(logits));
  fixed = float(PyFloat_AsDouble(logits));
  return &fixed;
}

// The arguments that lead a dropout call, in their order. They are the same for a whole form.
struct DropoutForm {
  explicit DropoutForm(Arguments& a)
      : call(a),
        layout{a.integer(), a.integer(), a.integer(), a.integer(), a.integer(), a.integer()},
        dtype(a.dtype()),
        output_dtype(a.dtype()),
        fused{Activation(a.integer()), nullptr, a.integer(), a.integer(), nullptr} {}

  // Calls body(executor, noise).
  template <class Body>
  PyObject* run(uint64_t key, PyObject* logits, Body body) const {
    float fixed_logit;
    const float* keep_logit = logits_at(logits, fixed_logit);
    return call.run(layout.numel, [&](const Executor& executor) {
      const std::vector<float> keep = keep_probs(keep_logit, layout.features);
      body(executor, Noise{key, keep.data()});
    });
  }

  Call call;
  Layout layout;
  Dtype dtype, output_dtype;
  Fused fused;
};

PyObject* dropout_forward(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const DropoutForm form(a);
  const uint64_t key = a.key();
  PyObject* logits = a.object();
  Forward job{form.layout,       form.dtype,           form.output_dtype,
              Noise{},           a.address<void>(),    a.address<void>(),
              a.address<void>(), a.address<int64_t>(), form.fused};
  job.fused.bias = a.address<float>();
  job.fused.residual = a.address<void>();
  return form.run(key, logits, [&](const Executor& executor, const Noise& noise) {
    job.noise = noise;
    forward(executor, job);
  });
}

PyObject* dropout_backward(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const DropoutForm form(a);
  const Estimator estimator = Estimator(a.integer());
  const uint64_t key = a.key();
  PyObject* logits = a.object();
  Backward job{form.layout,
               form.dtype,
               form.output_dtype,
               Noise{},
               a.address<void>(),
               a.address<void>(),
               a.address<void>(),
               {estimator, a.address<float>(), a.address<int64_t>(), a.address<float>()},
               form.fused};
  job.fused.bias = a.address<float>();
  float* grad_logit = a.address<float>();
  float* grad_bias = a.address<float>();
  return form.run(key, logits, [&](const Executor& executor, const Noise& noise) {
    job.noise = noise;
    backward(executor, job, grad_logit, grad_bias);
  });
}

PyObject* picking(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const DropoutForm form(a);
  Forward job{form.layout, form.dtype, form.output_dtype, Noise{},   a.address<void>(),
              nullptr,     nullptr,    nullptr,           form.fused};
  job.fused.bias = a.address<float>();
  const Draw* draws = a.address<Draw>();
  int64_t* entries = a.address<int64_t>();
  float* weights = a.address<float>();
  return form.call.run(0, [&](const Executor&) { pick_flips(job, draws, entries, weights); });
}

template <void (*operation)(const Executor&, const Sample&)>
PyObject* sampling(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const Call call(a);
  const Sample job{a.integer(),       a.dtype(),         a.dtype(),        a.key(),
                   a.address<void>(), a.address<void>(), a.address<void>()};
  return call.run(job.numel, [&](const Executor& executor) { operation(executor, job); });
}

PyObject* variational_kl(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const Call call(a);
  const Kl job{a.integer(),       a.dtype(),          {a.real(), a.real(), a.real()},
               a.address<void>(), a.address<float>(), a.address<float>(),
               a.address<float>()};
  float* total = a.address<float>();
  const bool add = a.integer();
  return call.run(job.numel, [&](const Executor& executor) {
    *total = (add ? *total : 0.0f) + kl(executor, job);
  });
}

template <void (*operation)(const Executor&, const Attention&)>
PyObject* attention(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const Call call(a);
  PyObject* fields = a.object();
  Attention job;
  if (PyBytes_Size(fields) != sizeof job) {
    PyErr_SetString(PyExc_ValueError, "these kernels are from another version: reinstall them");
    return nullptr;
  }
  std::memcpy(&job, PyBytes_AsString(fields), sizeof job);
  const int64_t scores = job.batch * job.heads * job.queries * job.keys;
  return call.run(scores, [&](const Executor& executor) { operation(executor, job); });
}

template <bool kBackward>
PyObject* add_norm(PyObject*, PyObject* const* items, Py_ssize_t count) {
  Arguments a(items, count);
  const Call call(a);
  AddNorm job{a.integer(), a.integer(), a.integer(),      a.dtype(),
              a.dtype(),   a.dtype(),   a.integer() != 0, a.real()};
  NormVectors vectors{{a.dtype()}, {a.dtype()}, {a.dtype()}};
  job.key = a.key();
  float fixed_logit;
  const float* keep_logit = logits_at(a.object(), fixed_logit);
  auto& [bias, weight, shift] = vectors;
  float* grad_logit = nullptr;
  // The orders are those of lbd_kernels/_ops/add_norm/kernels.py.
  if (kBackward) {
    for (void** tensor : {&job.y, &job.sum}) *tensor = a.address<void>();
    for (const void** input : {&weight.values, &job.x, &bias.values}) *input = a.address<void>();
    job.grad_x = a.address<void>();
    grad_logit = a.address<float>();
    for (void** gradient : {&bias.gradient, &job.residual, &weight.gradient, &shift.gradient}) {
      *gradient = a.address<void>();
    }
    job.sums_bias = bias.gradient;
  } else {
    job.x = a.address<void>();
    for (void** tensor : {&job.residual, &job.sum, &job.y}) *tensor = a.address<void>();
    for (NormVector& vector : vectors) vector.values = a.address<void>();
  }
  return call.run(job.rows * job.width, [&](const Executor& executor) {
    job.keep = keep_probs(keep_logit, 1)[0];
    if (kBackward) return add_norm_backward(executor, job, vectors, grad_logit);
    add_norm_forward(executor, job, vectors);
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
    {"pick_flips", fast(picking), METH_FASTCALL, nullptr},
    {"sample_forward", fast(sampling<sample_forward>), METH_FASTCALL, nullptr},
    {"sample_backward", fast(sampling<sample_backward>), METH_FASTCALL, nullptr},
    {"variational_kl", fast(variational_kl), METH_FASTCALL, nullptr},
    {"attention_forward", fast(attention<attention_forward>), METH_FASTCALL, nullptr},
    {"attention_backward", fast(attention<attention_backward>), METH_FASTCALL, nullptr},
    {"add_norm_forward", fast(add_norm<false>), METH_FASTCALL, nullptr},
    {"add_norm_backward", fast(add_norm<true>), METH_FASTCALL, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS,
     "This processor's instruction sets, fastest first, each with the number that selects it."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_lbd_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

#define LBD_QUOTE(text) #text
#define LBD_TEXT_OF(macro) LBD_QUOTE(macro)

// setup.py defines LBD_SOURCES: see lbd_kernels/_runtime/stamp.py.
PyMODINIT_FUNC PyInit__lbd_cpu() {
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddStringConstant(module, "SOURCES", LBD_TEXT_OF(LBD_SOURCES)) != 0) {
    Py_CLEAR(module);
  }
  return module;
}
