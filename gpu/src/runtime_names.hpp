#pragma once

// CUDA 13 gave these names to the forms that take the data of a graph's edges.

#include <cuda_runtime_api.h>

#if CUDART_VERSION < 13000
#define cudaGraphAddNode cudaGraphAddNode_v2
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif
