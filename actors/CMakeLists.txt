find_package(CAF 0.17.6...<0.18 REQUIRED)
find_package(CLI11 REQUIRED)
find_package(OpenMP REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(tomlplusplus 3.3 REQUIRED)
troupe_import_library(ICUUC icuuc REQUIRED)
find_path(ASIO_INCLUDE_DIR asio/io_context.hpp REQUIRED)

troupe_library(actors)
target_link_libraries(troupe_actors
  PUBLIC troupe::tensor CAF::core
  PRIVATE $<BUILD_INTERFACE:CLI11::CLI11> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
    OpenMP::OpenMP_CXX OpenSSL::SSL tomlplusplus::tomlplusplus troupe::imported_icuuc)
target_include_directories(troupe_actors SYSTEM PRIVATE "${ASIO_INCLUDE_DIR}")
target_compile_definitions(troupe_actors PRIVATE TROUPE_VERSION="${PROJECT_VERSION}")

# Reading flags takes no time, but optimizing CLI11 and toml++ does.
set_source_files_properties(src/flags/program.cpp src/flags/settings_file.cpp PROPERTIES
  COMPILE_OPTIONS -O0 SKIP_UNITY_BUILD_INCLUSION ON)
