# The settings that all of Troupe's targets share.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
elseif(NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
  # A project that chose no build type would get kernels that are many times slower.
  add_compile_options($<$<AND:$<CONFIG:>,$<COMPILE_LANGUAGE:CXX>>:-O2>)
endif()

# -O3 doubles the build time of code that waits on kernels anyway. The kernels ask for it themselves.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_EXTENSIONS OFF)

# Most of a file's compile time goes into the templates of CAF, fmt and the standard library, which a
# precompiled header does not save. Compiling several files as one does, and so does linting them so.
# Private names must therefore be unique within a target.
option(TROUPE_UNITY "Compile several source files at a time" ON)
set(CMAKE_UNITY_BUILD ${TROUPE_UNITY})
set(TROUPE_UNITY_FILES 10 CACHE STRING "How many")
mark_as_advanced(TROUPE_UNITY_FILES)
set(CMAKE_UNITY_BUILD_BATCH_SIZE ${TROUPE_UNITY_FILES})

function(troupe_settings target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  # Designated initializers leave fields out on purpose, and GCC 12 sees overlaps in std::string
  # that are not there (its bug 105329).
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wno-missing-field-initializers $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>
    $<$<BOOL:${TROUPE_WERROR}>:-Werror>)
  # A compiler fuses a product and a sum only where the processor can, which would change the bits.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
  if(TROUPE_SANITIZE)
    set(flags -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE ${flags} -fno-omit-frame-pointer)
    target_compile_definitions(${target} PRIVATE _GLIBCXX_ASSERTIONS)
    target_link_options(${target} PUBLIC ${flags})
  endif()
endfunction()

# Makes troupe::<name> from the current folder: include/ is public, and src/ is private.
function(troupe_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
  add_library(troupe_${name} STATIC ${sources})
  add_library(troupe::${name} ALIAS troupe_${name})
  target_include_directories(troupe_${name} PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" PRIVATE src)
  set_target_properties(troupe_${name} PROPERTIES EXPORT_NAME ${name})
  troupe_settings(troupe_${name})
endfunction()
