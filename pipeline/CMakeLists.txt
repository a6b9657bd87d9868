troupe_library(pipeline)
target_link_libraries(troupe_pipeline PUBLIC troupe::actors PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
