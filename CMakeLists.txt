cmake_minimum_required(VERSION 4.4)
project(turboquant VERSION 0.1.0 LANGUAGES C)

set(least_GNU 16)
set(least_Clang 22)
if(CMAKE_C_COMPILER_VERSION VERSION_LESS "${least_${CMAKE_C_COMPILER_ID}}")
    message(FATAL_ERROR "turboquant needs GCC ${least_GNU} or Clang ${least_Clang}, and ${CMAKE_C_COMPILER} is version "
                        "${CMAKE_C_COMPILER_VERSION}. Name a newer compiler in CC, and build in a new folder.")
endif()

option(TQ_TESTS "Build the tests, which need cmocka" OFF)
option(TQ_OPENCL_TESTS "Also test the GPU kernels on OpenCL, which needs a device such as PoCL, and Oclgrind" OFF)
set(TQ_HOST "" CACHE PATH "The folder that tools/host.sh filled, for the tests that need llama.cpp")
set(TQ_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address;undefined")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)

# A newer compiler's new warning must not stop a user's install.
add_compile_options(-Wall -Wextra $<$<BOOL:${TQ_TESTS}>:-Werror> -ffp-contract=fast -fno-math-errno -fno-strict-aliasing)
add_compile_definitions(_GNU_SOURCE TQ_BUILDING_SHARED TQ_VERSION="${PROJECT_VERSION}")
include_directories(include src)
if(MINGW AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # GCC does not align the stack for AVX on Windows.
    add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wa,-muse-unaligned-vector-move>)
endif()
foreach(sanitizer ${TQ_SANITIZE})
    add_compile_options(-g -O1 -fsanitize=${sanitizer} -fno-sanitize-recover=all)
    add_link_options(-fsanitize=${sanitizer})
endforeach()

# The kernels are compiled once for each CPU level.
set(kernel_sources src/cpu/level.c src/cpu/encode.c src/cpu/weight_encode.c src/cpu/weight_products.c)
set(vector_sources ${kernel_sources} src/cpu/attend.c src/cpu/decode.c)
list(TRANSFORM vector_sources PREPEND ${PROJECT_SOURCE_DIR}/)

function(add_level target level)
    string(TOUPPER ${level} upper)
    add_library(${target} OBJECT ${vector_sources})
    target_compile_definitions(${target} PRIVATE TQ_LEVEL_${upper} TQ_LEVEL_NAME="${level}")
    target_compile_options(${target} PRIVATE ${ARGN})
endfunction()

add_library(level_scalar OBJECT ${kernel_sources} src/cpu/reference.c)
target_compile_definitions(level_scalar PRIVATE TQ_LEVEL_NAME="scalar")
set(levels level_scalar)
set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_level(level_avx2 avx2 ${avx2_flags})
    add_level(level_avxvnni avxvnni ${avx2_flags} -mavxvnni)
    set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
    add_level(level_avx512vnni avx512vnni ${avx512_flags})
    add_level(level_avx512 avx512 ${avx512_flags} -mavx512vbmi -mavx512vbmi2)
    list(APPEND levels level_avx2 level_avxvnni level_avx512vnni level_avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_level(level_neon neon -march=armv8.2-a+dotprod)
    list(APPEND levels level_neon)
endif()

file(GLOB kernel_inputs CONFIGURE_DEPENDS src/gpu/kernels/*.h src/gpu/arguments.h src/codec/*.h src/cache/tile.h src/weights/*.h)
add_custom_command(
    OUTPUT kernels.cl
    COMMAND ${CMAKE_COMMAND} -DSOURCES=${PROJECT_SOURCE_DIR}/src -DOUTPUT=${PROJECT_BINARY_DIR}
            -P ${PROJECT_SOURCE_DIR}/cmake/join_kernels.cmake
    DEPENDS ${kernel_inputs} cmake/join_kernels.cmake
    VERBATIM)
set_source_files_properties(src/gpu/kernel_source.c PROPERTIES
    OBJECT_DEPENDS ${PROJECT_BINARY_DIR}/kernels.cl COMPILE_OPTIONS --embed-dir=${PROJECT_BINARY_DIR})

if(WIN32)
    set(system src/system/windows)
    set(system_resources ${system}/command.rc)
    add_link_options(-static)
    set(CMAKE_C_USE_RESPONSE_FILE_FOR_INCLUDES OFF) # so that compile_commands.json is whole
else()
    set(system src/system/posix)
endif()
find_package(Threads REQUIRED)
set(system_libraries m Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB core_sources CONFIGURE_DEPENDS src/codec/*.c src/cache/*.c src/gpu/*.c src/quantizer/*.c src/weights/*.c)
set_source_files_properties(src/weights/blocks.c PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
add_library(core OBJECT ${core_sources} ${system}/runtime.c)
add_library(engines OBJECT src/cpu/engines.c)

# The plug-in and the command use more than the public API, so each has the library inside it.
add_library(internal STATIC)
target_link_libraries(internal PRIVATE core engines ${levels} PUBLIC ${system_libraries})

add_library(turboquant SHARED)
target_link_libraries(turboquant PRIVATE core engines ${levels} ${system_libraries})

file(GLOB plugin_sources CONFIGURE_DEPENDS src/plugin/*.c)
add_library(plugin MODULE ${plugin_sources} src/settings/settings.c)
target_link_libraries(plugin PRIVATE internal)
set_target_properties(plugin PROPERTIES OUTPUT_NAME turboquant-plugin LIBRARY_OUTPUT_DIRECTORY lib/turboquant)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(plugin PRIVATE -Wl,--exclude-libs,ALL)
endif()

file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(command ${command_sources} ${system}/os.c ${system_resources} src/settings/settings.c)
target_compile_definitions(command PRIVATE TQ_HOST_FOLDER="llama.cpp-v1.0.0" TQ_PLUGIN_FILE="$<TARGET_FILE_NAME:plugin>")
target_link_libraries(command PRIVATE internal)
set_target_properties(command PROPERTIES OUTPUT_NAME turboquant)

set(host_scripts tools/host.sh tools/need.sh)
foreach(script ${host_scripts})
    cmake_path(GET script FILENAME name)
    configure_file(${script} share/turboquant/${name} COPYONLY)
endforeach()

include(cmake/install.cmake)

if(TQ_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
