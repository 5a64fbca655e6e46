add_executable(test_kernels test_kernels.c ../library/shapes.c)
target_link_libraries(test_kernels PRIVATE rig internal)

function(add_gpu_test name environment)
    add_test(NAME ${name} COMMAND ${ARGN})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}")
endfunction()

# A double takes the name of a runtime, in a folder that only tests put on the library path.
function(add_double engine runtime)
    set(folder ${PROJECT_BINARY_DIR}/doubles/${engine})
    add_library(double_${engine} SHARED double/runtime.c double/kernels.c)
    target_link_libraries(double_${engine} PRIVATE ${system_libraries})
    set_target_properties(double_${engine} PROPERTIES OUTPUT_NAME ${runtime} PREFIX "" SUFFIX "" LIBRARY_OUTPUT_DIRECTORY ${folder})
    add_executable(test_driver_${engine} test_driver.c)
    target_link_libraries(test_driver_${engine} PRIVATE rig internal double_${engine})
    if(TQ_HOST)
        add_library(backend_${engine} MODULE double/backend.c)
        target_link_libraries(backend_${engine} PRIVATE double_${engine} host_ggml)
        set_target_properties(backend_${engine} PROPERTIES OUTPUT_NAME backend LIBRARY_OUTPUT_DIRECTORY ${folder})
    endif()

    set(environment "TEST_ENGINE=${engine};LD_LIBRARY_PATH=${folder}")
    add_gpu_test(driver_${engine} "${environment}" test_driver_${engine})
    add_gpu_test(kernels_on_double_${engine} "${environment}" test_kernels ${ARGN})
endfunction()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_double(cuda libcuda.so.1)
    add_double(hip libamdhip64.so.7 "every_head*")
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/doubles/hip)
    file(CREATE_LINK libamdhip64.so.7 ${PROJECT_BINARY_DIR}/doubles/hip/libhiprtc.so.7 SYMBOLIC)
    target_compile_definitions(double_hip PRIVATE DOUBLE_OF_HIP)
    set(direct_route "TEST_ENGINE=cuda;TEST_DIRECT=1;LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/doubles/cuda")
    add_gpu_test(random_on_double "${direct_route};TEST_SEEDS=2;TEST_OPERATIONS=100" test_random)
    add_gpu_test(restores_on_double "${direct_route}" test_restores "s*")
endif()

if(TQ_OPENCL_TESTS)
    add_gpu_test(opencl_kernels_128 TEST_ENGINE=opencl test_kernels)
    add_gpu_test(opencl_kernels_24 "TEST_ENGINE=opencl;TEST_GROUP=24" test_kernels)
    add_gpu_test(opencl_kernels_256 "TEST_ENGINE=opencl;TEST_GROUP=256" test_kernels)
    add_gpu_test(opencl_sequences "TEST_ENGINE=opencl;TEST_DIRECT=1" test_sequences)

    # Oclgrind takes the place of the OpenCL library. It reports on standard error and leaves the exit status alone.
    find_library(oclgrind oclgrind-rt PATH_SUFFIXES oclgrind REQUIRED)
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/oclgrind)
    file(CREATE_LINK ${oclgrind} ${PROJECT_BINARY_DIR}/oclgrind/libOpenCL.so.1 SYMBOLIC)
    add_gpu_test(opencl_races "TEST_ENGINE=opencl;OCLGRIND_DATA_RACES=1;LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/oclgrind"
                 test_kernels "a_small*")
    set_tests_properties(opencl_races PROPERTIES FAIL_REGULAR_EXPRESSION "Kernel:|OCLGRIND|FAILED" PASS_REGULAR_EXPRESSION "Oclgrind.*PASSED  . 1 ")
endif()

add_executable(gpu_times ${PROJECT_SOURCE_DIR}/bench/gpu_times.c)
target_link_libraries(gpu_times PRIVATE internal)

# All that `make gpu-check` runs, for a machine that has no compiler, cmocka or network.
file(REAL_PATH ${cmocka} cmocka_file)
set(check_programs command gpu_times test_kernels test_sequences)
install(TARGETS ${check_programs} DESTINATION bin COMPONENT gpu_check EXCLUDE_FROM_ALL)
install(TARGETS plugin DESTINATION lib/turboquant COMPONENT gpu_check EXCLUDE_FROM_ALL)
install(FILES ${cmocka_file} DESTINATION lib RENAME libcmocka.so.0 COMPONENT gpu_check EXCLUDE_FROM_ALL)
add_custom_target(gpu_check_programs)
add_dependencies(gpu_check_programs ${check_programs} plugin)
