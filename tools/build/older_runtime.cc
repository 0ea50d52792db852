// GCC 13's headers call two functions that GCC 12's C++ runtime lacks. With copies of its own, the library loads beside
// the system's runtime, whichever of those that is.

#include <string>

#if _GLIBCXX_RELEASE >= 13
template void std::string::_M_replace_cold(char*, size_type, const char*, size_type, size_type);
#endif

// <iostream> names this to be sure that the standard streams are set up. Only run_program() uses them, and it sees to
// that.
void standard_streams_marker() asm("_ZSt21ios_base_library_initv");
void standard_streams_marker() {}
