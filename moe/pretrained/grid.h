// Reads rows of a two-dimensional array that lies in a stored tensor, perhaps
// transposed or interleaved with another.

#ifndef MOE_PRETRAINED_GRID_H_
#define MOE_PRETRAINED_GRID_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "moe/base/buffer.h"
#include "moe/io/safetensors_reader.h"

namespace moe::pretrained {

// Rows `first`, `first + step` and so on.
struct Rows {
  int64_t operator[](int64_t i) const { return first + i * step; }

  int64_t first;
  int64_t count;
  int64_t step = 1;
};

// Rows that are scattered over a file would take a system call for every few
// bytes. Their whole array is read instead, once for all threads, and its
// memory is reused for the tensor's next array.
class GridCache {
 public:
  // Calls `use` on the elements of `tensor` from `first` on. All calls for one
  // tensor give the same `count`.
  absl::Status With(const StoredTensor& tensor, int64_t first, int64_t count,
                    absl::FunctionRef<void(const std::byte*)> use);

 private:
  struct Slot {
    std::string tensor;
    Buffer buffer;
    int64_t first = -1;
    int users = 0;
    // Threads that wait for an array help to read it.
    int64_t next_chunk = 0;
    int64_t chunks_done = 0;
    absl::Status status;
  };

  Slot& Acquire(const StoredTensor& tensor, int64_t first, int64_t count);

  std::mutex mutex_;
  std::condition_variable filled_;
  std::list<Slot> slots_;
};

struct Grid {
  // Stores each row's elements `stride` bytes after those of the one before,
  // and zeros between them.
  absl::Status Read(Rows wanted, int64_t stride, void* to,
                    GridCache& cache) const;

  int64_t row_bytes() const { return cols * SizeOf(tensor.type); }

  StoredTensor tensor;
  int64_t rows = 0;
  int64_t cols = 0;
  bool transposed = false;  // Stored as [cols, rows].
  int64_t index = 0;        // Among the arrays that the tensor stacks.
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_GRID_H_
