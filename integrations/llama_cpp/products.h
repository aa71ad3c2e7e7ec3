// Runs what patterns.h found, on the grouped products of the CPU backend.

#ifndef INTEGRATIONS_LLAMA_CPP_PRODUCTS_H_
#define INTEGRATIONS_LLAMA_CPP_PRODUCTS_H_

#include "integrations/llama_cpp/patterns.h"
#include "moe/base/context.h"

namespace moe::ggml {

void RunProduct(Context& context, const Node& product);
void RunGatedNetwork(Context& context, const GatedNetwork& network);

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_PRODUCTS_H_
