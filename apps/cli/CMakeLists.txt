find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
# Its header must see the definitions that the library was built with.
pkg_check_modules(httplib_package REQUIRED cpp-httplib>=0.11)
troupe_import_library(HTTPLIB cpp-httplib REQUIRED)

file(GLOB corpus CONFIGURE_DEPENDS
  "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md"
  "${PROJECT_SOURCE_DIR}/*/include/troupe/*/*.hpp")
add_custom_command(OUTPUT embedded_text.cpp
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${corpus}" -DOUTPUT=embedded_text.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/EmbedText.cmake"
  DEPENDS ${corpus} "${PROJECT_SOURCE_DIR}/cmake/EmbedText.cmake" VERBATIM)

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
add_library(troupe_cli STATIC ${sources} embedded_text.cpp)
add_library(troupe::cli ALIAS troupe_cli)
set_target_properties(troupe_cli PROPERTIES EXPORT_NAME cli)
troupe_settings(troupe_cli)
target_include_directories(troupe_cli PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" PRIVATE .)
target_link_libraries(troupe_cli PUBLIC troupe::lm PRIVATE troupe::imported_cpp-httplib OpenSSL::SSL)
target_compile_options(troupe_cli PRIVATE ${httplib_package_CFLAGS})
set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/embedded_text.cpp"
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(troupe main.cpp)
troupe_settings(troupe)
target_link_libraries(troupe PRIVATE troupe_bench troupe::cli)
