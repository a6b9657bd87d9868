file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(simulator_tests ${sources})
troupe_settings(simulator_tests)
# Unlike other tests, these spend their time in their own code.
target_compile_options(simulator_tests PRIVATE $<IF:$<BOOL:${TROUPE_SANITIZE}>,-O0,-O1>
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_include_directories(simulator_tests PRIVATE "${PROJECT_SOURCE_DIR}/pipeline/src")
target_link_libraries(simulator_tests PRIVATE troupe::pipeline GTest::gmock_main)
gtest_discover_tests(simulator_tests DISCOVERY_MODE PRE_TEST PROPERTIES LABELS simulator TIMEOUT 300)
