// Ranks that are MPI processes. It needs only MPI 3.0.

#ifndef TRANSPORTS_MPI_H_
#define TRANSPORTS_MPI_H_

#include <mpi.h>

#include <chrono>
#include <memory>

#include "absl/status/statusor.h"
#include "moe/parallel/transport.h"

namespace moe {

// All the ranks of `communicator` call it, after MPI_Init_thread. It works on
// a duplicate, so the caller's own messages are safe.
//
// A layer has threads of its own, so MPI must grant MPI_THREAD_FUNNELED at
// least. To make calls from any thread but the main one, it must grant
// MPI_THREAD_SERIALIZED. Anything else is refused.
//
// A call fails once it has waited for `time_limit`. MPI cannot cancel it, and
// may still use its buffers: after any failure, call nothing but MPI_Abort.
absl::StatusOr<std::unique_ptr<Transport>> NewMpiTransport(
    MPI_Comm communicator,
    std::chrono::duration<double> time_limit = std::chrono::minutes(10));

}  // namespace moe

#endif  // TRANSPORTS_MPI_H_
