// libFuzzer's entry points, for the reader that $MOE_FUZZ_READER names.
// tools/fuzz/run builds and starts it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "tests/fuzz/mutate.h"
#include "tests/fuzz/readers.h"
#include "tests/io/files.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace moe::fuzz {
namespace {

const Reader& ChosenReader() {
  const char* name = std::getenv("MOE_FUZZ_READER");
  for (const Reader& reader : Readers()) {
    if (name != nullptr && reader.name == name) return reader;
  }
  std::fputs("the reader must be config, safetensors, checkpoint or gguf\n",
             stderr);
  std::exit(2);
}

struct Session {
  ~Session() { std::filesystem::remove_all(folder); }

  const Reader& reader = ChosenReader();
  const std::vector<std::string> seeds = reader.seeds();
  const std::filesystem::path folder = files::NewFolder();
};

const Session& TheSession() {
  static const Session session;
  return session;
}

}  // namespace

// Puts the seeds in the corpus, before libFuzzer reads it.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const std::vector<std::string>& seeds = TheSession().seeds;
  const char* corpus = std::getenv("MOE_FUZZ_CORPUS");
  for (size_t i = 0; corpus != nullptr && i < seeds.size(); ++i)
    files::Write(corpus + ("/seed-" + std::to_string(i)), seeds[i]);
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size,
                                          size_t most, unsigned seed) {
  if (seed % 3 == 0) return LLVMFuzzerMutate(data, size, most);
  const std::vector<std::string>& seeds = TheSession().seeds;
  const std::string changed =
      Mutate({data, data + size}, seeds[seed / 3 % seeds.size()], seed)
          .substr(0, most);
  std::ranges::copy(changed, data);
  return changed.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Session& session = TheSession();
  session.reader
      .read({reinterpret_cast<const char*>(data), size}, session.folder)
      .IgnoreError();
  return 0;
}

}  // namespace moe::fuzz
