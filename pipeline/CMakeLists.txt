troupe_library(pipeline)
target_link_libraries(troupe_pipeline PUBLIC troupe::actors PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# GCC 12 takes the alternatives that a nested std::variant does not hold for uninitialized.
target_compile_options(troupe_pipeline PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
