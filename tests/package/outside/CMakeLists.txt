# A user's project: one program from each source in the folder SOURCES. Troupe comes from the git
# repository FETCH_FROM if that is set, and otherwise from an installation.

cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)

if(FETCH_FROM)
  include(FetchContent)
  FetchContent_Declare(troupe GIT_REPOSITORY "${FETCH_FROM}" GIT_TAG main)
  FetchContent_MakeAvailable(troupe)
else()
  find_package(troupe 0.1 REQUIRED COMPONENTS pipeline lm cli testing)
  find_package(troupe REQUIRED)  # As a subproject might, again.
endif()

file(GLOB sources CONFIGURE_DEPENDS "${SOURCES}/*.cpp")
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} "${source}")
  target_compile_options(${name} PRIVATE -Wall -Werror)

  # It links the layers whose headers it includes, and no others.
  file(READ "${source}" text)
  string(REGEX MATCHALL "include \"troupe/[a-z]+" layers "${text}")
  list(TRANSFORM layers REPLACE ".*/" "troupe::")
  list(REMOVE_DUPLICATES layers)
  target_link_libraries(${name} PRIVATE ${layers})
  if(text MATCHES "gtest")
    find_package(GTest REQUIRED)
    target_link_libraries(${name} PRIVATE GTest::gtest)
  endif()
endforeach()
