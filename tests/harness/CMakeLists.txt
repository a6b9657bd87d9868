# troupe::testing, which is installed for users' tests, and so exists without Troupe's own.
troupe_library(testing)
target_link_libraries(troupe_testing PUBLIC troupe::actors)
# A simulation runs the real workers, on a platform of its own.
target_include_directories(troupe_testing PRIVATE "${PROJECT_SOURCE_DIR}/actors/src")
if(NOT TROUPE_INSTALL)
  set_target_properties(troupe_testing PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
