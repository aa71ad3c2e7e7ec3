// A ggml of a version that the plugin cannot know.

#include <cstddef>

extern "C" const char* ggml_version() { return "9.0.0"; }
extern "C" size_t ggml_backend_dev_count() { return 1; }
extern "C" size_t count_as_llama_does() {
  return 10 * ggml_backend_dev_count();
}
