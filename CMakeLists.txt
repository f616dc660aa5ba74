cmake_minimum_required(VERSION 3.26)
project(jax_ext LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS ffi/core/*.cc ffi/runtime/*.cc ffi/handlers/*.cc ffi/bindings/*.cc)
nanobind_add_module(_native STABLE_ABI NOMINSIZE ${SOURCES})
target_include_directories(_native PRIVATE "${CMAKE_SOURCE_DIR}")
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS} rt)

install(TARGETS _native LIBRARY DESTINATION jax_ext)
install(DIRECTORY ffi/include ffi/kernels DESTINATION jax_ext)
