// Python has usually loaded the system's libstdc++ before it loads us or a
// plugin, and a process can have only one. These are the two symbols that our
// compiler would otherwise need from a libstdc++ newer than GCC 12's.

#include <cstddef>
#include <exception>
#include <string>

#if defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE >= 13

template void std::string::_M_replace_cold(char*, std::size_t, const char*,
                                           std::size_t, std::size_t);

extern "C" void __cxa_call_terminate(void* /*exception*/) noexcept {
  std::terminate();
}

#endif
