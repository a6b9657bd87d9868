find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED)
troupe_import_library(PCRE2 pcre2-8 REQUIRED)
troupe_import_library(UTF8PROC utf8proc REQUIRED)

troupe_library(lm)
target_link_libraries(troupe_lm
  PUBLIC troupe::pipeline
  PRIVATE CURL::libcurl $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenSSL::Crypto
    troupe::imported_pcre2-8 troupe::imported_utf8proc)
