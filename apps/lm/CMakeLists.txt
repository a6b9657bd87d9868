find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(ZLIB REQUIRED)
troupe_import_library(ARCHIVE archive REQUIRED)
troupe_import_library(LIBC c REQUIRED)
troupe_import_library(CSV csv REQUIRED)
troupe_import_library(ICUUC icuuc REQUIRED)
troupe_import_library(ONIG onig REQUIRED)
troupe_import_library(UTF8PROC utf8proc REQUIRED)

troupe_library(lm)
# Debian's Oniguruma has its own regcomp and regexec. The C library comes first, so that a program
# which calls those gets the ones that <regex.h> declares.
target_link_libraries(troupe_lm
  PUBLIC troupe::pipeline nlohmann_json::nlohmann_json
  PRIVATE CURL::libcurl OpenSSL::Crypto
    ZLIB::ZLIB troupe::imported_archive troupe::imported_csv troupe::imported_icuuc
    troupe::imported_c troupe::imported_onig troupe::imported_utf8proc)

# Each file in src/families/ defines a function of its own name.
file(GLOB families CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/src/families" src/families/*.cpp)
list(JOIN families "," families)
string(REPLACE ".cpp" "" families "${families}")
target_compile_definitions(troupe_lm PRIVATE "TROUPE_FAMILIES=${families}")
