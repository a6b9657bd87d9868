# What `cmake --install` and CPack do. Nothing that is installed names the prefix.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/troupe")
set(plugin_folder "${CMAKE_INSTALL_LIBDIR}/troupe")

set(components "")
foreach(name tensor actors pipeline lm cli testing)
  if(TARGET troupe_${name})
    list(APPEND components ${name})
    get_target_property(folder troupe_${name} SOURCE_DIR)
    install(TARGETS troupe_${name} EXPORT troupe INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
    install(DIRECTORY "${folder}/include/" TYPE INCLUDE)
  endif()
endforeach()

# These are built with the search path that they are installed with. CMake would otherwise leave
# room for it with empty entries, which stand for the working directory.
if(TARGET troupe)
  file(RELATIVE_PATH to_libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_target_properties(troupe PROPERTIES INSTALL_RPATH "$ORIGIN/${to_libraries}/troupe"
    INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS troupe)
endif()
if(TARGET troupe_cuda)
  set_target_properties(troupe_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS troupe_cuda DESTINATION "${plugin_folder}")
endif()
install(FILES README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
install(FILES CHANGELOG.md TYPE DOC)

install(EXPORT troupe NAMESPACE troupe:: FILE troupe-targets.cmake DESTINATION "${package_folder}")
configure_package_config_file(cmake/troupe-config.cmake.in package/troupe-config.cmake
  INSTALL_DESTINATION "${package_folder}" PATH_VARS plugin_folder)
write_basic_package_version_file(package/troupe-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/FindCAF.cmake cmake/ImportLibrary.cmake
  "${PROJECT_BINARY_DIR}/package/troupe-config.cmake"
  "${PROJECT_BINARY_DIR}/package/troupe-config-version.cmake" DESTINATION "${package_folder}")

if(PROJECT_IS_TOP_LEVEL AND TARGET troupe)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The Troupe developers")
  set(CPACK_PACKAGE_DESCRIPTION
    "The troupe program, and the C++ libraries, headers and CMake package for models of your own.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_PROJECT_CONFIG_FILE "${PROJECT_SOURCE_DIR}/cmake/DebianDepends.cmake")
  set(CPACK_TROUPE_PROGRAM "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/troupe")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
