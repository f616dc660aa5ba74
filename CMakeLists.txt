cmake_minimum_required(VERSION 3.26)
project(jax_ext LANGUAGES CXX)

option(JAX_EXT_TESTS "Build the C++ tests for ctest. They need GoogleTest." OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# Sets `result` to the folder that holds `header`. The interpreter's `package` comes first, in the
# order of its path, since a namespace package can lie in several folders.
function(find_headers result header package requirement)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u
print(*u.find_spec('${package}').submodule_search_locations, sep=';', end='')"
    OUTPUT_VARIABLE folders ERROR_QUIET)
  find_path(${result} ${header} PATHS ${folders} ${ARGN} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
  if(NOT ${result})
    message(FATAL_ERROR "The build needs ${header}. Install it with\n"
                        "  ${Python_EXECUTABLE} -m pip install '${requirement}'\n"
                        "or set the CMake variable ${result} to the folder that holds it.")
  endif()
  message(STATUS "Found ${header} in ${${result}}")
  set(${result} "${${result}}" PARENT_SCOPE)
endfunction()

set(TOOLKITS $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /usr)
find_headers(XLA_INCLUDE_DIR xla/ffi/api/ffi.h jaxlib "jaxlib==0.11.2")
find_headers(CUDA_INCLUDE_DIR cuda.h nvidia.cu13 "nvidia-cuda-runtime>=13,<14" ${TOOLKITS})
find_headers(NCCL_INCLUDE_DIR nccl.h nvidia.nccl "nvidia-nccl-cu13>=2.32" ${TOOLKITS})

include_directories("${CMAKE_SOURCE_DIR}")
# NCCL's come first, as a toolkit may hold another nccl.h.
include_directories(SYSTEM "${NCCL_INCLUDE_DIR}" "${CUDA_INCLUDE_DIR}")

# Parsing headers takes half of the build, so each folder is one unit. Its local names must differ.
foreach(folder core runtime handlers bindings)
  file(GLOB_RECURSE in_folder CONFIGURE_DEPENDS ffi/${folder}/*.cc)
  set_source_files_properties(${in_folder} PROPERTIES UNITY_GROUP ${folder})
  list(APPEND SOURCES ${in_folder})
endforeach()
nanobind_add_module(_native STABLE_ABI NOMINSIZE ${SOURCES})
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(_native SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS} rt)

install(TARGETS _native LIBRARY DESTINATION jax_ext)
install(DIRECTORY ffi/include ffi/kernels DESTINATION jax_ext)

if(JAX_EXT_TESTS)
  find_package(GTest REQUIRED)
  enable_testing()
  add_compile_options(-Wall -Wextra)
  file(GLOB_RECURSE TESTED CONFIGURE_DEPENDS ffi/core/*.cc ffi/runtime/*.cc ffi/testing/*.cc)
  # The fakes take its place, and dlsym finds them among a test's own exports.
  list(FILTER TESTED EXCLUDE REGEX "/libraries\\.cc$")
  add_library(fake_runtime OBJECT ${TESTED})
  target_link_libraries(fake_runtime PUBLIC GTest::gtest_main ${CMAKE_DL_LIBS} rt)
  file(GLOB TESTS CONFIGURE_DEPENDS ffi/tests/*_test.cc)
  foreach(source IN LISTS TESTS)
    cmake_path(GET source STEM test)
    add_executable(${test} "${source}")
    set_target_properties(${test} PROPERTIES ENABLE_EXPORTS ON)
    target_link_libraries(${test} PRIVATE fake_runtime)
    add_test(NAME ${test} COMMAND ${test})
  endforeach()
endif()
