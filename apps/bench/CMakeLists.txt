find_package(nlohmann_json REQUIRED)

add_library(troupe_bench STATIC rpc_bench.cpp)
troupe_settings(troupe_bench)
target_include_directories(troupe_bench PUBLIC .)
target_link_libraries(troupe_bench PUBLIC troupe::actors PRIVATE nlohmann_json::nlohmann_json)

find_package(benchmark QUIET)
if(benchmark_FOUND)
  add_executable(kernel_bench kernel_bench.cpp)
  troupe_settings(kernel_bench)
  target_compile_options(kernel_bench PRIVATE -ffp-contract=fast)
  target_link_libraries(kernel_bench PRIVATE troupe::tensor benchmark::benchmark)
endif()
