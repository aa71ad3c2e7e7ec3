// The threads and scratch memory of a call from Python.

#ifndef PYTHON_BINDING_THREADS_H_
#define PYTHON_BINDING_THREADS_H_

#include "moe/base/context.h"

namespace moe::python {

// The calling thread's context, which serves all layers. Valid until that
// thread's next call of either function.
Context& OwnThreads(int threads);

// The same, on the OpenMP threads of the host (PyTorch), which spin after each
// of its operations and would take the cores from a second pool. Falls back to
// our own if there is no OpenMP, or in the child of a fork, where it may hang.
Context& HostThreads(int threads);

}  // namespace moe::python

#endif  // PYTHON_BINDING_THREADS_H_
