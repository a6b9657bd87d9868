find_package(fmt 9 REQUIRED GLOBAL)
find_package(hwy REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED GLOBAL)
find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)
find_path(KISSFFT_INCLUDE_DIR kissfft/kissfft.hh REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
troupe_import_library(XXHASH xxhash REQUIRED)

troupe_library(tensor)
target_link_libraries(troupe_tensor
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE hwy::hwy $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenMP::OpenMP_CXX
    troupe::imported_xxhash ${CMAKE_DL_LIBS})
target_include_directories(troupe_tensor SYSTEM PRIVATE "${DLPACK_INCLUDE_DIR}" "${KISSFFT_INCLUDE_DIR}")

# The CUDA plug-in must share this library's state, such as each thread's current stream, so it has
# no copy of its own. A program holds all of the library and lets the plug-in call it.
target_link_options(troupe_tensor INTERFACE
  "LINKER:--whole-archive,$<TARGET_FILE:troupe::tensor>,--no-whole-archive"
  "LINKER:--export-dynamic-symbol=*6troupe*")

# Integer tensors wrap around on overflow, as they do in PyTorch.
target_compile_options(troupe_tensor PRIVATE -fwrapv)
set_source_files_properties(
  src/cpu/kernels/convert.cpp src/cpu/kernels/recurrence.cpp src/cpu/kernels/reduce.cpp
  src/cpu/simd/simd.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3>" SKIP_UNITY_BUILD_INCLUSION ON)
# Unoptimized, this would make a debug build's training a hundred times slower.
set_source_files_properties(
  src/cpu/gemm/tiles.cpp PROPERTIES
  COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)
# Tracking the scope of each vector in these inlined loops would take most of their compile time.
set_property(SOURCE src/cpu/gemm/tiles.cpp src/cpu/simd/simd.cpp APPEND PROPERTY COMPILE_OPTIONS
  $<$<BOOL:${TROUPE_SANITIZE}>:-fno-sanitize-address-use-after-scope>)
# Sanitized tests spend most of their time here, in small functions that -O1 inlines.
target_compile_options(troupe_tensor PRIVATE $<$<BOOL:${TROUPE_SANITIZE}>:-O1>)
