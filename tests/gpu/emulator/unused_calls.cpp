// Calls that cudnn-frontend refers to, in parts that Troupe does not use. They must exist for the
// plug-in to load.

#include <cstdio>
#include <cstdlib>

#define NOT_EMULATED(name)                                                               \
  extern "C" void name() {                                                               \
    std::fputs("the emulator found that " #name " is called, which it lacks\n", stderr); \
    std::abort();                                                                        \
  }

// NOLINTBEGIN(readability-identifier-naming)
NOT_EMULATED(cudaDeviceSynchronize)
NOT_EMULATED(cudaEventCreate)
NOT_EMULATED(cudaGetDevice)
NOT_EMULATED(cudaKernelSetAttributeForDevice)
NOT_EMULATED(cudaLaunchKernel)
NOT_EMULATED(cudaLibraryGetKernel)
NOT_EMULATED(cudaLibraryLoadData)
NOT_EMULATED(cudaLibraryUnload)
NOT_EMULATED(cudaPointerGetAttributes)
NOT_EMULATED(cudnnCreateFilterDescriptor)
NOT_EMULATED(cudnnDestroyFilterDescriptor)
NOT_EMULATED(cudnnReorderFilterAndBias)
NOT_EMULATED(cudnnSetFilterNdDescriptor)
NOT_EMULATED(nvrtcCompileProgram)
NOT_EMULATED(nvrtcCreateProgram)
NOT_EMULATED(nvrtcDestroyProgram)
NOT_EMULATED(nvrtcGetCUBIN)
NOT_EMULATED(nvrtcGetCUBINSize)
NOT_EMULATED(nvrtcGetProgramLog)
NOT_EMULATED(nvrtcGetProgramLogSize)
// NOLINTEND(readability-identifier-naming)
