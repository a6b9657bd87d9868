# CPack reads this when it packs. Its own scan would also take in the CUDA plug-in, and make
# NVIDIA's libraries a condition for training on the CPU, so this scans only the program.

if(NOT CPACK_GENERATOR STREQUAL DEB)
  return()
endif()

cmake_path(REPLACE_FILENAME CPACK_OUTPUT_CONFIG_FILE package OUTPUT_VARIABLE scratch)
file(WRITE "${scratch}/debian/control" "")
execute_process(COMMAND dpkg-shlibdeps -O --warnings=0 "${CPACK_TROUPE_PROGRAM}"
  WORKING_DIRECTORY "${scratch}" OUTPUT_VARIABLE to_run OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE errors RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "dpkg-shlibdeps, from dpkg-dev, failed: ${status}\n${errors}")
endif()
string(REPLACE "shlibs:Depends=" "" to_run "${to_run}")

# What troupe-config.cmake looks for.
set(to_link libarchive-dev libcaf-dev libcpp-httplib-dev libcsv-dev "libcurl4-openssl-dev | libcurl-dev"
  libfmt-dev libhwy-dev libicu-dev libonig-dev libssl-dev libtomlplusplus-dev libutf8proc-dev
  libxxhash-dev nlohmann-json3-dev zlib1g-dev)
list(JOIN to_link ", " to_link)

set(CPACK_DEBIAN_PACKAGE_DEPENDS "${to_run}, ${to_link}")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ca-certificates, cmake, g++, make")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libdlpack-dev, libgtest-dev")
