# Under the sanitizers these would only repeat themselves.
if(NOT TROUPE_INSTALL OR NOT TROUPE_BUILD_APPS OR TROUPE_SANITIZE)
  return()
endif()

add_custom_target(package_tests)
add_dependencies(package_tests programs)

function(package_test name step)
  add_test(NAME Package.${name} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check" ${step} "${PROJECT_BINARY_DIR}")
  set_tests_properties(Package.${name} PROPERTIES LABELS package TIMEOUT 900 ENVIRONMENT
    "CXX=${CMAKE_CXX_COMPILER};CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}")
endfunction()

package_test(ManualsProgramsRunAgainstAMovedInstallation installed)
package_test(FetchContentGivesOnlyLibraries fetched)
package_test(PyTorchTableNamesOnlyWhatTheHeadersHave names)
