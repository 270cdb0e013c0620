cmake_minimum_required(VERSION 3.18...4.0)
project(anypad LANGUAGES CXX)

option(ANYPAD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(NOT MSVC)
  # Fused multiply-adds would round differently from the portable engine.
  add_compile_options(-ffp-contract=off)
endif()
if(ANYPAD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_native NOMINSIZE
  csrc/adjoint_sum.cpp csrc/arguments.cpp csrc/box.cpp csrc/box_job.cpp csrc/copy.cpp
  csrc/correlation.cpp csrc/direct.cpp csrc/extension.cpp csrc/geometry.cpp csrc/kernels.cpp
  csrc/module.cpp csrc/program.cpp csrc/recipe.cpp csrc/stack.cpp csrc/sweep.cpp csrc/tables.cpp
  csrc/threads.cpp csrc/tile_worker.cpp csrc/xla.cpp)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# The leaf kernels are compiled once more for each wider instruction set; one is chosen at run time.
function(add_kernels name)
  add_library(${name} OBJECT csrc/kernels.cpp)
  target_compile_definitions(${name} PRIVATE ANYPAD_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

include(CheckCXXSourceCompiles)
# Clang only warns of a feature name that it does not know, so the target is tested as well.
check_cxx_source_compiles("
  #ifndef __x86_64__
  #error
  #endif
  int main() { return __builtin_cpu_supports(\"avx512vbmi\"); }" ANYPAD_X86)
if(ANYPAD_X86)
  target_compile_definitions(_native PRIVATE ANYPAD_X86)
  add_kernels(avx2 -mavx2 -mf16c -mfma)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512vbmi -mf16c)
endif()

install(TARGETS _native LIBRARY DESTINATION anypad)
