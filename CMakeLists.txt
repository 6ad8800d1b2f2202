cmake_minimum_required(VERSION 3.21)
project(lengthwise LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(WARNING "Neither GCC nor Clang was found: Lengthwise will run on its torch backend.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# On Linux torch loads libgomp, so GCC's OpenMP runs on torch's own threads. Any other OpenMP
# runtime would be a second pool spinning against the first; plain threads are used there.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP COMPONENTS CXX)
endif()

option(LENGTHWISE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(LENGTHWISE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)

# Each instruction set is a module of its own, so the linker can never pick a wide copy of an
# inline function for a narrow processor.
function(add_kernels isa)
  set(target _kernels_${isa})
  nanobind_add_module(${target} NOMINSIZE ${sources})
  target_include_directories(${target} PRIVATE csrc)
  target_compile_definitions(${target} PRIVATE LENGTHWISE_MODULE=${target})
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION lengthwise/ops/backends/native)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon)
else()
  add_kernels(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mfma -mavx512f -mavx512vl -mavx512bw -mavx512dq)
endif()
