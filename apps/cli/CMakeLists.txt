file(GLOB corpus CONFIGURE_DEPENDS
  "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md"
  "${PROJECT_SOURCE_DIR}/*/include/troupe/*/*.hpp")
add_custom_command(OUTPUT embedded_text.cpp
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${corpus}" -DOUTPUT=embedded_text.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/EmbedText.cmake"
  DEPENDS ${corpus} "${PROJECT_SOURCE_DIR}/cmake/EmbedText.cmake" VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(troupe ${sources} embedded_text.cpp)
troupe_settings(troupe)
target_include_directories(troupe PRIVATE .)
target_link_libraries(troupe PRIVATE troupe_bench troupe::lm nlohmann_json::nlohmann_json)
set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/embedded_text.cpp"
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
