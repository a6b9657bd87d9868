find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

troupe_library(lm)
target_link_libraries(troupe_lm
  PUBLIC troupe::pipeline
  PRIVATE CURL::libcurl nlohmann_json::nlohmann_json OpenSSL::Crypto ${PCRE2_LIBRARY}
          ${UTF8PROC_LIBRARY})
