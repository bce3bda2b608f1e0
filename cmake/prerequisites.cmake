# Finds a C++20 compiler and Python's headers, or stops with the commands that install them.

include(CheckCXXSourceCompiles)
include(CheckLanguage)

function(stop_without what)
  message(FATAL_ERROR
    "Whimbrel compiles its kernels, and found no ${what}. Run one of these, and try again:\n"
    "  sudo apt install g++ python3-dev          # Debian, Ubuntu\n"
    "  sudo dnf install gcc-c++ python3-devel    # Fedora, RHEL\n"
    "  xcode-select --install                    # macOS\n")
endfunction()

# The probe's result is not kept: it would outlast an install, and drop the arguments in $CXX.
function(require_compiler)
  check_language(CXX)
  set(found ${CMAKE_CXX_COMPILER})
  unset(CMAKE_CXX_COMPILER CACHE)
  if(NOT found)
    stop_without("C++ compiler")
  endif()
endfunction()

if(NOT CMAKE_CXX_COMPILER)
  require_compiler()
endif()
enable_language(CXX)

check_cxx_source_compiles("
  #include <atomic>
  int main() { std::atomic<int>().notify_one(); }" WHIMBREL_HAS_CXX20)
if(NOT WHIMBREL_HAS_CXX20)
  unset(WHIMBREL_HAS_CXX20 CACHE)
  stop_without("C++20 in ${CMAKE_CXX_COMPILER} (GCC has it from version 11; CXX names another compiler)")
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  stop_without("headers for Python 3.11 or newer")
endif()
