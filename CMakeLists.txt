cmake_minimum_required(VERSION 3.18...3.31)
project(gradguard LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)

# Not linked to libtorch, so one build serves many torch versions. No fast-math: it assumes that NaN does not exist.
nanobind_add_module(_cpu NOMINSIZE csrc/cpu_module.cpp csrc/finite_cpu.cpp)
if(OpenMP_CXX_FOUND AND NOT APPLE)  # on macOS a second OpenMP runtime beside torch's aborts the process
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

install(TARGETS _cpu LIBRARY DESTINATION gradguard/ops)
install(DIRECTORY configs/ DESTINATION gradguard/presets FILES_MATCHING PATTERN "*.yaml")
