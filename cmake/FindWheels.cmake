# Finds XLA's headers, CUDA, cuDNN and cudnn-frontend: in the build's Python environment first, and
# then on the system. Set any of the variables below to choose another copy.

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE python_path
  COMMAND_ERROR_IS_FATAL ANY)
set(toolkits ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda)

# For a Python that cudnn-frontend has no wheel for. Its headers are the same in every wheel.
if(JAX_CUDNN_FETCH_FRONTEND AND NOT CUDNN_FRONTEND_INCLUDE_DIR)
  set(fetched ${CMAKE_BINARY_DIR}/frontend)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --only-binary :all:
            --python-version 3.12 --abi cp312 --dest ${fetched} ${JAX_CUDNN_FETCH_FRONTEND}
    RESULT_VARIABLE failure)
  if(failure)
    message(FATAL_ERROR "pip could not download ${JAX_CUDNN_FETCH_FRONTEND}. Set "
                        "CUDNN_FRONTEND_INCLUDE_DIR to a folder with its cudnn_frontend.h.")
  endif()
  file(GLOB wheel ${fetched}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${fetched} PATTERNS include)
  list(PREPEND python_path ${fetched})
endif()

macro(find_in_wheel kind variable name wheel_folder toolkit_folder)
  cmake_language(CALL find_${kind} ${variable} ${name}
    PATHS ${python_path} PATH_SUFFIXES ${wheel_folder} NO_DEFAULT_PATH)
  cmake_language(CALL find_${kind} ${variable} ${name}
    PATHS ${toolkits} PATH_SUFFIXES ${toolkit_folder})
  if(NOT ${variable})
    message(FATAL_ERROR "${name} was not found. Install the build requirements in pyproject.toml, "
                        "or set ${variable}.")
  endif()
endmacro()

find_in_wheel(path XLA_INCLUDE_DIR xla/ffi/api/ffi.h jaxlib/include include)
find_in_wheel(path CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h include include)
find_in_wheel(path CUDNN_INCLUDE_DIR cudnn.h nvidia/cudnn/include include)
find_in_wheel(library CUDNN_LIBRARY libcudnn.so.9 nvidia/cudnn/lib lib64)
find_in_wheel(library CUDART_LIBRARY libcudart.so.13 nvidia/cu13/lib lib64)
find_in_wheel(library NVRTC_LIBRARY libnvrtc.so.13 nvidia/cu13/lib lib64)
find_in_wheel(program CMAKE_CUDA_COMPILER nvcc nvidia/cu13/bin bin)
# These come with the compiler; the run-time wheel's headers are incomplete without them.
find_in_wheel(path CUDA_INCLUDE_DIR crt/host_config.h nvidia/cu13/include include)

cmake_path(GET CUDART_LIBRARY PARENT_PATH CUDA_LIBRARY_DIR)
