find_package(GTest REQUIRED)
find_package(nlohmann_json REQUIRED)
include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC . harness/include)
target_link_libraries(test_support PUBLIC troupe::tensor GTest::gmock)
target_compile_definitions(test_support PRIVATE TROUPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# Tests spend their time in the libraries, so optimizing them would only slow the build.
function(test_settings target)
  troupe_settings(${target})
  target_compile_options(${target} PRIVATE -O0)
endfunction()

test_settings(test_support)

add_library(test_harness INTERFACE)
target_link_libraries(test_harness INTERFACE test_support troupe::testing)

# Makes <folder>_tests from the files under <folder>. Its tests may include that layer's private headers.
function(troupe_tests folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_tests ${sources})
  test_settings(${folder}_tests)
  target_include_directories(${folder}_tests PRIVATE ${folder} ../${folder}/src)
  target_link_libraries(${folder}_tests PRIVATE test_support ${ARGN})
  gtest_discover_tests(${folder}_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES LABELS ${folder} TIMEOUT 300)
endfunction()

troupe_tests(tensor GTest::gmock_main hwy)
troupe_tests(actors test_harness CAF::io CAF::openssl)
troupe_tests(pipeline test_harness troupe::pipeline)
troupe_tests(rpc test_harness troupe::pipeline nlohmann_json::nlohmann_json)
target_include_directories(rpc_tests PRIVATE ../actors/src)
# Looking into a mailbox inlines CAF's queue, which casts its own sentinel to a message.
target_compile_options(rpc_tests PRIVATE -fno-sanitize=vptr)
if(TROUPE_BUILD_APPS)
  add_dependencies(rpc_tests actor_app cartpole parameter_server troupe)
  troupe_tests(apps test_harness troupe::lm unet_model hwy nlohmann_json::nlohmann_json)
  target_include_directories(apps_tests PRIVATE ../apps/lm/src ../tensor/src)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(http_client REQUIRED IMPORTED_TARGET cpp-httplib)
  target_link_libraries(apps_tests PRIVATE PkgConfig::http_client)
  add_dependencies(apps_tests programs)
endif()

file(GLOB further CONFIGURE_DEPENDS */CMakeLists.txt)
list(FILTER further EXCLUDE REGEX "/harness/CMakeLists.txt$")
foreach(list IN LISTS further)
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory("${folder}")
endforeach()
