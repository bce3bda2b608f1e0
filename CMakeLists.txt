cmake_minimum_required(VERSION 3.22)
project(whimbrel LANGUAGES NONE)

option(WHIMBREL_EMULATE "For tests: every x86 ISA, with plain loops for its intrinsics" OFF)
option(WHIMBREL_SANITIZE "For tests: AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(WHIMBREL_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(cmake/prerequisites.cmake)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
# Every fused multiply-add is written out: one that the compiler chose could differ between two
# tile sizes, and the same request must give the same bits.
target_compile_options(options INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
if(WHIMBREL_WERROR)
  target_compile_options(options INTERFACE -Werror)
endif()
if(WHIMBREL_EMULATE)
  target_compile_definitions(options INTERFACE WHIMBREL_EMULATED)
  target_compile_options(options INTERFACE -O1)
endif()
if(WHIMBREL_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(options INTERFACE ${sanitizers} -O1 -g1)
  target_link_options(options INTERFACE ${sanitizers})
endif()

# The ops are compiled here for their bindings, and below for each ISA; see csrc/ops/family.h.
file(GLOB_RECURSE op_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
file(GLOB shared_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp csrc/runtime/*.cpp)
nanobind_add_module(_native NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${shared_sources} ${op_sources})
target_link_libraries(_native PRIVATE options Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION whimbrel)

# stubgen imports the module, which this Python cannot do in a cross or sanitized build.
if(NOT CMAKE_CROSSCOMPILING AND NOT WHIMBREL_SANITIZE)
  nanobind_add_stub(stub MODULE _native OUTPUT _native.pyi DEPENDS _native
                    PYTHON_PATH $<TARGET_FILE_DIR:_native>)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION whimbrel)
endif()

# Compiles the ops' SIMD kernels for one instruction set, into the namespace `name`.
function(add_isa name)
  cmake_parse_arguments(isa "" "" "FEATURES;FLAGS" ${ARGN})
  list(TRANSFORM isa_FEATURES PREPEND WHIMBREL_)
  add_library(${name} STATIC ${op_sources})
  target_link_libraries(${name} PRIVATE options)
  target_compile_definitions(${name} PRIVATE WHIMBREL_ISA=${name} ${isa_FEATURES})
  # Left to itself, GCC shuffles a tile's sums between registers in every iteration of the inner loop.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-coalesce-vars>)
  if(NOT WHIMBREL_EMULATE)
    target_compile_options(${name} PRIVATE ${isa_FLAGS})
  endif()
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Slowest first: of an inline function that several ISAs share, the linker keeps the first copy.
# Static libraries, unlike object libraries, also come after the module's own objects.
# csrc/runtime/isa.h has the same list.
add_isa(portable)
if(WHIMBREL_EMULATE OR CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mtune=icelake-server)
  add_isa(avx2 FEATURES AVX2 FLAGS ${avx2})
  add_isa(avx_vnni FEATURES AVX2 VNNI FLAGS ${avx2} -mavxvnni)
  add_isa(avx512_vnni FEATURES AVX512 VNNI FLAGS ${avx512})
  add_isa(amx FEATURES AVX512 VNNI AMX FLAGS ${avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon FEATURES NEON FLAGS -march=armv8.2-a+dotprod)
endif()
