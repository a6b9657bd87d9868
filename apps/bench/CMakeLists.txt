find_package(nlohmann_json REQUIRED)

add_library(troupe_bench STATIC actor_bench.cpp rpc_bench.cpp)
troupe_settings(troupe_bench)
target_include_directories(troupe_bench PUBLIC .)
target_link_libraries(troupe_bench PUBLIC troupe::actors PRIVATE nlohmann_json::nlohmann_json)

find_package(benchmark QUIET)
if(benchmark_FOUND)
  add_executable(kernel_bench kernel_bench.cpp)
  troupe_settings(kernel_bench)
  target_compile_options(kernel_bench PRIVATE -ffp-contract=fast)
  target_link_libraries(kernel_bench PRIVATE troupe::tensor benchmark::benchmark)

  add_library(mkl_any_vendor MODULE mkl_any_vendor.cpp)
  troupe_settings(mkl_any_vendor)
  set_target_properties(mkl_any_vendor PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
  add_dependencies(kernel_bench mkl_any_vendor)
endif()
