# Looks for all that the CUDA plug-in needs, and sets TROUPE_CUDA_FOUND. Beside CMake's CUDA::
# targets, it then defines CUDA::cudnn and CUDA::nccl.

set(TROUPE_CUDNN_FRONTEND "" CACHE PATH "The folder of cudnn_frontend.h")

set(TROUPE_CUDA_FOUND FALSE)
if(NOT TROUPE_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.8 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "There is no toolkit of CUDA 12.8 or later, so this build is for the CPU only")
  return()
endif()

set(libraries cudnn nccl)
set(headers cudnn_graph.h nccl.h)
foreach(library header IN ZIP_LISTS libraries headers)
  find_path(${library}_INCLUDE_DIR ${header} HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(${library}_LIBRARY ${library} HINTS "${CUDAToolkit_LIBRARY_DIR}")
  if(NOT ${library}_INCLUDE_DIR OR NOT ${library}_LIBRARY)
    message(WARNING "CUDA is here but ${header} or lib${library} is not, so this build is for the CPU only")
    return()
  endif()
  add_library(CUDA::${library} UNKNOWN IMPORTED)
  set_target_properties(CUDA::${library} PROPERTIES
    IMPORTED_LOCATION "${${library}_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${${library}_INCLUDE_DIR}")
endforeach()

set(TROUPE_CUDA_FOUND TRUE)
