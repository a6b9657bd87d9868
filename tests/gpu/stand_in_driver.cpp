// Built as libcuda.so.1, for the tests of the real cuDNN. cuDNN compiles a fused kernel for a
// device profile without a GPU, but then wants a driver to load it. This one accepts every kernel,
// and runs none.

namespace {

constexpr int success = 0;
constexpr int no_device = 100;

int give_handle(const void** handle) {
  *handle = &success;
  return success;
}

}  // namespace

// The arguments after the first are left out, which C's calling convention allows.
#define GIVES_A_HANDLE(name) \
  int name(const void** handle) { return give_handle(handle); }
#define SUCCEEDS(name) \
  int name() { return success; }
#define NEEDS_A_DEVICE(name) \
  int name() { return no_device; }

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

GIVES_A_HANDLE(cuLibraryGetKernel)
GIVES_A_HANDLE(cuLibraryLoadData)
GIVES_A_HANDLE(cuModuleGetFunction)
GIVES_A_HANDLE(cuModuleLoadData)
GIVES_A_HANDLE(cuModuleLoadDataEx)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuLibraryUnload)
SUCCEEDS(cuModuleUnload)
NEEDS_A_DEVICE(cuCtxGetCurrent)
NEEDS_A_DEVICE(cuCtxGetDevice)
NEEDS_A_DEVICE(cuCtxGetLimit)
NEEDS_A_DEVICE(cuCtxPopCurrent)
NEEDS_A_DEVICE(cuCtxPushCurrent)
NEEDS_A_DEVICE(cuDeviceGet)
NEEDS_A_DEVICE(cuDeviceGetAttribute)
NEEDS_A_DEVICE(cuDeviceGetCount)
NEEDS_A_DEVICE(cuDevicePrimaryCtxRelease)
NEEDS_A_DEVICE(cuDevicePrimaryCtxReset)
NEEDS_A_DEVICE(cuDevicePrimaryCtxRetain)
NEEDS_A_DEVICE(cuDriverGetVersion)
NEEDS_A_DEVICE(cuFuncGetAttribute)
NEEDS_A_DEVICE(cuGetErrorName)
NEEDS_A_DEVICE(cuGetErrorString)
NEEDS_A_DEVICE(cuInit)
NEEDS_A_DEVICE(cuKernelGetAttribute)
NEEDS_A_DEVICE(cuLaunchCooperativeKernel)
NEEDS_A_DEVICE(cuLaunchKernel)
NEEDS_A_DEVICE(cuLaunchKernelEx)
NEEDS_A_DEVICE(cuLibraryLoadFromFile)
NEEDS_A_DEVICE(cuLinkAddData)
NEEDS_A_DEVICE(cuLinkAddData_v2)
NEEDS_A_DEVICE(cuLinkAddFile_v2)
NEEDS_A_DEVICE(cuLinkComplete)
NEEDS_A_DEVICE(cuLinkCreate)
NEEDS_A_DEVICE(cuLinkCreate_v2)
NEEDS_A_DEVICE(cuLinkDestroy)
NEEDS_A_DEVICE(cuMemcpyDtoH_v2)
NEEDS_A_DEVICE(cuModuleGetGlobal_v2)
NEEDS_A_DEVICE(cuModuleLoadFatBinary)
NEEDS_A_DEVICE(cuOccupancyMaxActiveBlocksPerMultiprocessor)
NEEDS_A_DEVICE(cuOccupancyMaxPotentialClusterSize)
NEEDS_A_DEVICE(cuStreamGetCtx)
NEEDS_A_DEVICE(cuStreamSynchronize)
NEEDS_A_DEVICE(cuTensorMapEncodeTiled)
}
// NOLINTEND(readability-identifier-naming)
