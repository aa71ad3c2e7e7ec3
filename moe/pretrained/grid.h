// Reads rows of a two-dimensional array that lies in a stored tensor, perhaps
// transposed or interleaved with another.

#ifndef MOE_PRETRAINED_GRID_H_
#define MOE_PRETRAINED_GRID_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "moe/base/arena.h"
#include "moe/base/buffer.h"
#include "moe/io/safetensors_reader.h"

namespace moe::pretrained {

// Rows `first`, `first + step` and so on, of an array whose rows number a
// multiple of `step`.
struct Rows {
  int64_t operator[](int64_t i) const { return first + i * step; }

  int64_t first;
  int64_t count;
  int64_t step = 1;
};

struct Grid;

// The rows of a transposed array would take a system call for every few bytes.
// The whole array is read instead, once for all the threads that work on it,
// and its memory is reused when they have all moved on.
class GridCache {
 public:
  // The array as it is stored, until this thread's next call for a tensor
  // of the same kind: one whose name ends alike.
  absl::StatusOr<const std::byte*> Get(const Grid& grid);

 private:
  struct Slot {
    Buffer buffer;
    std::string tensor;
    int64_t index = -1;
    std::vector<std::thread::id> holders;
    // Threads that wait for an array help to read it.
    int64_t next_band = 0;
    int64_t bands_done = 0;
    absl::Status status;
  };

  Slot& Hold(const Grid& grid);

  std::mutex mutex_;
  std::condition_variable filled_;
  std::map<std::string, std::list<Slot>> slots_;  // By kind.
};

struct Grid {
  // Stores each row's elements `stride` bytes after those of the one before,
  // and zeros between them.
  absl::Status Read(Rows wanted, int64_t stride, void* to, GridCache& cache,
                    Arena& scratch) const;

  // Starts to read the array, if there is one, in the background.
  void ReadAhead() const {
    if (tensor.file == nullptr) return;
    const int64_t bytes = rows * row_bytes();
    tensor.file->ReadAhead(tensor.offset + index * bytes, bytes);
  }

  int64_t row_bytes() const { return cols * SizeOf(tensor.type); }

  StoredTensor tensor;
  int64_t rows = 0;
  int64_t cols = 0;
  bool transposed = false;  // Stored as [cols, rows].
  int64_t index = 0;        // Among the arrays that the tensor stacks.
};

}  // namespace moe::pretrained

#endif  // MOE_PRETRAINED_GRID_H_
