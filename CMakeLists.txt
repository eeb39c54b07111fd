cmake_minimum_required(VERSION 3.24)
project(jax_cudnn LANGUAGES CXX)

option(JAX_CUDNN_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include(cmake/FindWheels.cmake)

# NVIDIA's wheels have no lib64 and no unversioned links, so every library is named in full.
string(APPEND CMAKE_CUDA_FLAGS " -L${CUDA_LIBRARY_DIR}")
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 20)
string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")  # older CMake has no name for it
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include_directories(ffi jax_cudnn/kernels)  # the host shares the .h files with the kernels
include_directories(SYSTEM
  ${XLA_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ffi/*.cc ffi/*.cu)
nanobind_add_module(_native FREE_THREADED NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
# cudnn-frontend takes twice as long to compile at higher levels, and mostly builds plans.
set_source_files_properties(ffi/conv/engines.cc PROPERTIES COMPILE_OPTIONS -O1)
target_compile_definitions(_native PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
target_link_libraries(_native PRIVATE ${CUDNN_LIBRARY} ${CUDART_LIBRARY} ${NVRTC_LIBRARY})
set_target_properties(_native PROPERTIES
  COMPILE_WARNING_AS_ERROR ${JAX_CUDNN_WERROR}
  INSTALL_RPATH "$ORIGIN/../nvidia/cudnn/lib;$ORIGIN/../nvidia/cu13/lib")

install(TARGETS _native LIBRARY DESTINATION jax_cudnn)
