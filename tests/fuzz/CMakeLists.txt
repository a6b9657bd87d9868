if(NOT TROUPE_BUILD_APPS)
  return()
endif()
option(TROUPE_FUZZ "Build the libFuzzer program, which needs Clang" OFF)

set(lm "${PROJECT_SOURCE_DIR}/apps/lm")
add_library(fuzz_targets OBJECT targets.cpp fuzzer.cpp)
test_settings(fuzz_targets)
target_include_directories(fuzz_targets PRIVATE
  "${lm}/include" "${lm}/src" "${PROJECT_SOURCE_DIR}/actors/include"
  "${PROJECT_SOURCE_DIR}/pipeline/include")
target_compile_definitions(fuzz_targets PRIVATE
  TROUPE_REFERENCE_DIR="${PROJECT_SOURCE_DIR}/tests/reference")
target_link_libraries(fuzz_targets PUBLIC troupe::tensor nlohmann_json::nlohmann_json)

add_executable(fuzz_tests replay_test.cpp)
test_settings(fuzz_tests)
target_link_libraries(fuzz_tests PRIVATE fuzz_targets test_support troupe::lm GTest::gmock_main)
add_dependencies(apps_tests fuzz_tests)  # They are one suite.
gtest_discover_tests(fuzz_tests DISCOVERY_MODE PRE_TEST PROPERTIES LABELS apps TIMEOUT 300)

if(TROUPE_FUZZ)
  # Only the readers, which spares building the actors and the pipeline a second time.
  set(patterns text/* tokenizer/* jinja/* chat/* rows/* files/*_json files/shards families/* settings/*
    adapters/adapter_json adapters/targets weights/stored_names model/config layers/activation
    data/columns data/document data/messages data/record data/record_encoder)
  list(TRANSFORM patterns REPLACE "(.+)" "${lm}/src/\\1.cpp")
  file(GLOB readers ${patterns})
  add_executable(fuzzer ${readers})
  troupe_settings(fuzzer)
  target_compile_definitions(fuzzer PRIVATE $<TARGET_PROPERTY:troupe_lm,COMPILE_DEFINITIONS>)
  target_include_directories(fuzzer PRIVATE $<TARGET_PROPERTY:fuzz_targets,INCLUDE_DIRECTORIES>)
  target_link_libraries(fuzzer PRIVATE fuzz_targets ${ARCHIVE_LIBRARY} ${CSV_LIBRARY}
    ${ICUUC_LIBRARY} ${ONIG_LIBRARY} ${UTF8PROC_LIBRARY} crypto z)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
