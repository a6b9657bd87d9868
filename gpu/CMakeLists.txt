# Machine code runs on later GPUs of the same major version, and the driver compiles the PTX for any
# that are newer than the toolkit. Builds with tests take one architecture, to save time.
if(TROUPE_BUILD_TESTS)
  set(architectures 90)
elseif(CUDAToolkit_VERSION VERSION_LESS 13)
  set(architectures 80 90 100 120)
else()
  set(architectures 80 90 100 110 120)
endif()
set(TROUPE_CUDA_ARCHITECTURES "" CACHE STRING "Compute capabilities to compile for, as 80;90")
if(TROUPE_CUDA_ARCHITECTURES)
  set(architectures ${TROUPE_CUDA_ARCHITECTURES})
endif()
list(GET architectures -1 newest)
list(TRANSFORM architectures APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest}-virtual)

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
# Kernels are debugged on the emulator, so all build types can share one cached compilation.
set(CMAKE_CUDA_FLAGS_DEBUG "${CMAKE_CUDA_FLAGS_RELEASE}")

# The headers of the tensor library and of NVIDIA's, without their code.
add_library(troupe_gpu_headers INTERFACE)
target_include_directories(troupe_gpu_headers INTERFACE src ../tensor/include)
target_include_directories(troupe_gpu_headers SYSTEM INTERFACE
  ${CUDAToolkit_INCLUDE_DIRS} "${cudnn_INCLUDE_DIR}" "${nccl_INCLUDE_DIR}")
target_compile_definitions(troupe_gpu_headers INTERFACE CUDNN_WARN_DEPRECATED)
target_link_libraries(troupe_gpu_headers INTERFACE fmt::fmt)

# The tests link these same objects to an emulator.
file(GLOB host_sources CONFIGURE_DEPENDS src/*.cpp src/attention/*.cpp)
add_library(troupe_gpu_host OBJECT ${host_sources})
target_link_libraries(troupe_gpu_host PUBLIC troupe_gpu_headers)
set_target_properties(troupe_gpu_host PROPERTIES POSITION_INDEPENDENT_CODE ON)
troupe_settings(troupe_gpu_host)

# cuDNN's fused attention needs the headers of cudnn-frontend, which `./run` fetches.
find_path(cudnn_frontend_INCLUDE_DIR cudnn_frontend.h HINTS "${TROUPE_CUDNN_FRONTEND}" NO_CACHE)
add_library(troupe_attention_plan STATIC src/frontend/plan.cpp)
if(cudnn_frontend_INCLUDE_DIR AND TARGET CUDA::nvrtc)
  target_include_directories(troupe_attention_plan SYSTEM PRIVATE "${cudnn_frontend_INCLUDE_DIR}")
  target_compile_definitions(troupe_attention_plan PRIVATE TROUPE_CUDNN_FRONTEND CUDNN_FRONTEND_SKIP_JSON_LIB)
  # Optimizing it would take minutes, and save microseconds in a launch.
  target_compile_options(troupe_attention_plan PRIVATE -O0)
  set(frontend_libraries CUDA::nvrtc)
  set(TROUPE_FUSED_ATTENTION TRUE PARENT_SCOPE)
else()
  message(WARNING "cudnn-frontend or NVRTC is missing, so attention on GPUs is not fused; see docs/gpu.md")
endif()
target_link_libraries(troupe_attention_plan PUBLIC troupe_gpu_headers)
set_target_properties(troupe_attention_plan PROPERTIES POSITION_INDEPENDENT_CODE ON)
troupe_settings(troupe_attention_plan)

add_library(troupe_cuda MODULE src/nvcc/kernels.cu)
target_include_directories(troupe_cuda PRIVATE src/nvcc)
# fmt 9 takes nvcc for a compiler without constexpr, and then fails in C++20.
target_compile_definitions(troupe_cuda PRIVATE FMT_USE_CONSTEXPR=1)
target_compile_options(troupe_cuda PRIVATE -std=c++20 --expt-relaxed-constexpr --threads=0 -Xcompiler=-O1
  "$<$<BOOL:${TROUPE_WERROR}>:--Werror=all-warnings>")
target_link_libraries(troupe_cuda PRIVATE
  troupe_gpu_host troupe_attention_plan
  CUDA::cudart CUDA::cublasLt CUDA::cudnn CUDA::cufft CUDA::nccl ${frontend_libraries})

if(PROJECT_IS_TOP_LEVEL)
  set_target_properties(troupe_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
else()
  target_link_options(troupe_tensor INTERFACE
    "$<BUILD_INTERFACE:LINKER:-rpath,$<TARGET_FILE_DIR:troupe_cuda>>")
endif()
