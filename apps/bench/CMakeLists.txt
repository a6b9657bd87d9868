find_package(nlohmann_json REQUIRED)

add_library(troupe_bench STATIC rpc_bench.cpp)
troupe_settings(troupe_bench)
target_include_directories(troupe_bench PUBLIC .)
target_link_libraries(troupe_bench PUBLIC troupe::actors PRIVATE nlohmann_json::nlohmann_json)
