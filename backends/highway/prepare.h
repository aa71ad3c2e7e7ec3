// Bringing all the rows of a product's input into the form that it takes.

#ifndef BACKENDS_HIGHWAY_PREPARE_H_
#define BACKENDS_HIGHWAY_PREPARE_H_

#include <cstdint>

#include "moe/base/context.h"
#include "moe/kernels/inputs.h"
#include "moe/kernels/plain_matrix.h"

namespace moe {

// `source` in the given layout: itself, or a copy in scratch memory. `reads` is
// how many reads of a row there will be in all.
ConstTensor PrepareInput(Context& context, const InputLayout& layout,
                         ConstTensor source, int64_t reads);

// A copy, in scratch memory, of rows whose columns are in the order of a gated
// matrix's panels, with the columns in the order in which its rows lie.
ConstTensor InStoredOrder(Context& context, const PlainOutputs& outputs,
                          ConstTensor source);

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_PREPARE_H_
