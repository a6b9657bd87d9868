troupe_library(lm)
target_link_libraries(troupe_lm PUBLIC troupe::pipeline PRIVATE nlohmann_json::nlohmann_json)
