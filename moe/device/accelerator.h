// A device that can run layers: what Backend::OpenDevice returns.

#ifndef MOE_DEVICE_ACCELERATOR_H_
#define MOE_DEVICE_ACCELERATOR_H_

#include <memory>

#include "absl/functional/function_ref.h"
#include "moe/base/device.h"
#include "moe/device/kernels.h"
#include "moe/parameters/host_parameter.h"

namespace moe {

// A stream of its own, whose work can be recorded in a graph and replayed.
class Recorder {
 public:
  virtual ~Recorder() = default;

  // For Context::set_stream.
  virtual void* stream() const = 0;
  // Replaces the graph by what `body` queues, which does not run.
  virtual void Record(absl::FunctionRef<void()> body) = 0;
  // Queues the graph.
  virtual void Replay() = 0;
};

class Accelerator : public Device, public ArrayReader {
 public:
  virtual const DeviceKernels& kernels() const = 0;

  virtual std::unique_ptr<Recorder> NewRecorder() const = 0;
};

}  // namespace moe

#endif  // MOE_DEVICE_ACCELERATOR_H_
