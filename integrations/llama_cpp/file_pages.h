#ifndef INTEGRATIONS_LLAMA_CPP_FILE_PAGES_H_
#define INTEGRATIONS_LLAMA_CPP_FILE_PAGES_H_

#include <cstddef>

namespace moe::ggml {

// If these bytes are in a shared, read-only mapping of a file, takes their
// whole pages out of the process's memory. They can still be read.
void DropFilePages(const void* start, size_t bytes);

}  // namespace moe::ggml

#endif  // INTEGRATIONS_LLAMA_CPP_FILE_PAGES_H_
