find_library(cmocka cmocka REQUIRED)
find_path(cmocka_headers cmocka.h REQUIRED)

add_library(rig STATIC library/rig.c library/rig_inside.c library/rig_state.c)
target_include_directories(rig PUBLIC library)
target_include_directories(rig SYSTEM PUBLIC ${cmocka_headers})
target_link_libraries(rig PUBLIC ${cmocka} ${system_libraries})

foreach(name codec engines quantizer random restores sequences threads weights)
    add_executable(test_${name} library/test_${name}.c)
    target_link_libraries(test_${name} PRIVATE rig internal)
    add_test(NAME ${name} COMMAND test_${name})
endforeach()

target_sources(test_engines PRIVATE library/shapes.c)
target_compile_definitions(test_restores PRIVATE TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/library")

if(TQ_HOST)
    add_library(host_ggml INTERFACE)
    set(ggml ${TQ_HOST}/source/ggml)
    target_include_directories(host_ggml SYSTEM INTERFACE ${TQ_HOST}/source/include ${ggml}/include ${ggml}/src ${ggml}/src/ggml-cpu)
    foreach(name llama ggml ggml-cpu ggml-base)
        find_library(host_${name}_library ${name} PATHS ${TQ_HOST}/build/bin NO_DEFAULT_PATH REQUIRED)
        target_link_libraries(host_ggml INTERFACE ${host_${name}_library})
    endforeach()
endif()

if(NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(gpu)
endif()

if(NOT TQ_HOST)
    return()
endif()

# The generator rounds as written, so that it gives the same tables on every CPU.
add_executable(make_codebooks ../tools/make_codebooks.c)
target_compile_options(make_codebooks PRIVATE -ffp-contract=off)
target_link_libraries(make_codebooks PRIVATE m)
add_test(NAME codebooks COMMAND sh -c "\"$0\" | cmp - \"$1\"" $<TARGET_FILE:make_codebooks>
                                ${PROJECT_SOURCE_DIR}/src/codec/codebooks.c)

option(TQ_EMULATE "Also test AVX-512 and AVX-VNNI on SIMDe, for machines that lack them" OFF)
if(TQ_EMULATE AND TARGET level_avx512)
    foreach(level avx512vnni avxvnni)
        add_level(emulated_${level} ${level} ${avx2_flags} -O1 -Wno-psabi -DTQ_EMULATE)
        target_include_directories(emulated_${level} PRIVATE library)
    endforeach()
    foreach(name engines weights)
        add_executable(test_emulated_${name} library/test_${name}.c ../src/cpu/engines.c)
        target_compile_definitions(test_emulated_${name} PRIVATE TQ_EMULATE)
        target_link_libraries(test_emulated_${name} PRIVATE rig core level_scalar emulated_avx512vnni emulated_avxvnni)
        add_test(NAME emulated_${name} COMMAND test_emulated_${name})
    endforeach()
    target_sources(test_emulated_engines PRIVATE library/shapes.c)
endif()

add_library(abi_layout OBJECT abi_layout.c)
target_link_libraries(abi_layout PRIVATE host_ggml)

add_library(driver MODULE host/driver.c)
target_link_libraries(driver PRIVATE host_ggml)

# `make fuzz` links it with libFuzzer.
add_library(fuzz_gguf OBJECT fuzz_gguf.c)
