# Finds the C++ Actor Framework 0.17, which has no package file, as CAF::core, CAF::io, CAF::openssl.

find_path(CAF_INCLUDE_DIR caf/all.hpp)
if(CAF_INCLUDE_DIR AND EXISTS "${CAF_INCLUDE_DIR}/caf/config.hpp")
  file(STRINGS "${CAF_INCLUDE_DIR}/caf/config.hpp" line REGEX "^#define CAF_VERSION [0-9]+")
  if(line MATCHES "([0-9][0-9])0?([0-9]+)$")
    set(CAF_VERSION "0.${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
  endif()
endif()
foreach(part core io openssl)
  find_library(CAF_${part}_LIBRARY caf_${part})
endforeach()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CAF VERSION_VAR CAF_VERSION HANDLE_VERSION_RANGE
  REQUIRED_VARS CAF_core_LIBRARY CAF_io_LIBRARY CAF_openssl_LIBRARY CAF_INCLUDE_DIR CAF_VERSION)

foreach(part core io openssl)
  if(CAF_FOUND AND NOT TARGET CAF::${part})
    add_library(CAF::${part} UNKNOWN IMPORTED GLOBAL)
    set_target_properties(CAF::${part} PROPERTIES
      IMPORTED_LOCATION "${CAF_${part}_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${CAF_INCLUDE_DIR}")
  endif()
endforeach()
