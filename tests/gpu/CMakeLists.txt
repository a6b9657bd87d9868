if(NOT TROUPE_CUDA_FOUND)
  add_test(NAME Cuda.EveryTest COMMAND "${CMAKE_COMMAND}" -E echo
    "Cuda.EveryTest: Skipped\nit needs CUDA 12.8 or 13, cuDNN 9 and NCCL when Troupe is built")
  set_tests_properties(Cuda.EveryTest PROPERTIES
    LABELS "cuda;cuda-emulated" SKIP_REGULAR_EXPRESSION Skipped)
  return()
endif()
find_package(Boost REQUIRED COMPONENTS context)

# The emulator checks addresses itself, and AddressSanitizer cannot follow its fibers.
function(emulated_settings target)
  troupe_settings(${target})
  target_compile_options(${target} PRIVATE
    $<IF:$<BOOL:${TROUPE_SANITIZE}>,-O1,-O2> -fno-sanitize=address -fwrapv -fno-strict-aliasing)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" UNITY_BUILD_BATCH_SIZE 0)
endfunction()

file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(emulator SHARED ${emulator_sources})
target_include_directories(emulator PUBLIC emulator)
target_link_libraries(emulator PUBLIC troupe_gpu_headers PRIVATE Boost::context Threads::Threads)
emulated_settings(emulator)
set_source_files_properties(emulator/unused_calls.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The plug-in again, from the same host objects and the same kernels, compiled as C++.
file(GLOB kernel_sources CONFIGURE_DEPENDS ../../gpu/src/kernels/*.cu)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(troupe_cuda_emulated SHARED ${kernel_sources})
target_link_libraries(troupe_cuda_emulated PRIVATE troupe_gpu_host troupe_attention_plan PUBLIC emulator)
emulated_settings(troupe_cuda_emulated)

# gpu_suite(TARGET LABEL SOURCE... LIBRARIES LIBRARY...)
function(gpu_suite target label)
  cmake_parse_arguments(suite "" "" LIBRARIES ${ARGN})
  add_executable(${target} ${suite_UNPARSED_ARGUMENTS})
  test_settings(${target})
  target_link_libraries(${target} PRIVATE test_support ${suite_LIBRARIES})
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES LABELS ${label} TIMEOUT 300)
endfunction()

# These link the emulator, and the real cuDNN and NCCL, which no other program may.
gpu_suite(emulator_tests cuda-emulated emulator_test.cpp LIBRARIES emulator GTest::gmock_main)
gpu_suite(cudnn_tests cuda cudnn_test.cpp ../../gpu/src/cudnn_plan.cpp ../../gpu/src/layout.cpp
  LIBRARIES troupe_attention_plan CUDA::cudnn CUDA::cudart $<TARGET_NAME_IF_EXISTS:CUDA::nvrtc>
    nlohmann_json::nlohmann_json GTest::gmock_main)
add_library(stand_in_driver SHARED stand_in_driver.cpp)
troupe_settings(stand_in_driver)
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/stand_in_driver")
target_compile_definitions(cudnn_tests PRIVATE STAND_IN_DRIVER="$<TARGET_FILE:stand_in_driver>")
add_dependencies(cudnn_tests stand_in_driver)
gpu_suite(nccl_tests cuda nccl_test.cpp ../../gpu/src/nccl_network.cpp
  LIBRARIES troupe_gpu_headers CUDA::nccl GTest::gmock_main)

file(GLOB backend_sources CONFIGURE_DEPENDS backend/*.cpp)
gpu_suite(gpu_tests cuda ${backend_sources} LIBRARIES GTest::gmock_main)
add_dependencies(gpu_tests troupe_cuda troupe_cuda_emulated)

if(TROUPE_BUILD_APPS)
  gpu_suite(training_tests cuda training_test.cpp LIBRARIES test_harness troupe::lm unet_model)
  add_dependencies(training_tests troupe_cuda_emulated)

  add_executable(launch_counts launch_counts.cpp)
  troupe_settings(launch_counts)
  target_compile_definitions(launch_counts PRIVATE
    EMULATED_PLUGIN="$<TARGET_FILE:troupe_cuda_emulated>")
  target_link_libraries(launch_counts PRIVATE troupe::lm)
  add_dependencies(launch_counts troupe_cuda_emulated)
  add_test(NAME Emulated.Llama1bStaysWithinItsLaunchesAndBytes COMMAND launch_counts)
  set_tests_properties(Emulated.Llama1bStaysWithinItsLaunchesAndBytes PROPERTIES
    LABELS cuda-emulated TIMEOUT 300 DISABLED $<NOT:$<BOOL:${TROUPE_FUSED_ATTENTION}>>)
endif()

# Runs the suites for GPUs once more, on the emulator. See support/devices.hpp.
function(emulate_tests)
  foreach(folder gpu tensor actors rpc pipeline apps training)
    if(NOT TARGET ${folder}_tests)
      continue()
    endif()
    gtest_discover_tests(${folder}_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
      TEST_PREFIX Emulated. TEST_FILTER "Cuda*:Device*"
      PROPERTIES LABELS cuda-emulated TIMEOUT 600 FAIL_REGULAR_EXPRESSION "the.emulator.found"
        ENVIRONMENT "TROUPE_CUDA_PLUGIN=$<TARGET_FILE:troupe_cuda_emulated>"
        ENVIRONMENT_MODIFICATION TROUPE_TEST_DEVICE=set:cuda)
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY .. CALL emulate_tests)
