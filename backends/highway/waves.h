// Products over paged weights. They are apart from the others so that the
// plugin for llama.cpp, which pages nothing, links no Abseil library.

#ifndef BACKENDS_HIGHWAY_WAVES_H_
#define BACKENDS_HIGHWAY_WAVES_H_

#include "backends/highway/grouped_product.h"
#include "moe/weights/storage.h"

namespace moe {

// Null unless `storage` is paged. Weights that cannot be read throw a
// DeviceFailure.
GroupedProduct::Waves WavesFor(const Storage& storage);

}  // namespace moe

#endif  // BACKENDS_HIGHWAY_WAVES_H_
