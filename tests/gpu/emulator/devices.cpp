// The runtime's and the driver's calls about devices and errors.

#include <atomic>
#include <string_view>

#include <cuda.h>

#include "machine.hpp"
#include "settings.hpp"

namespace troupe::emulator {
namespace {

thread_local int chosen_device = 0;
std::atomic<uint64_t> contexts = 0;  // A bit for each device.

CUresult get_device(CUdevice* device, int index) {
  *device = index;
  return index < device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult get_context_state(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = static_cast<int>(contexts >> device & 1);
  return CUDA_SUCCESS;
}

}  // namespace

int current_device() {
  contexts |= uint64_t{1} << chosen_device;
  return chosen_device;
}

}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (emulator::device_count() == 0) return cudaErrorNoDevice;
  *count = emulator::device_count();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= emulator::device_count()) return cudaErrorInvalidDevice;
  emulator::chosen_device = device;
  emulator::current_device();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int /*device*/) {
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = 9;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
      *value = 0;
      return cudaSuccess;
    // So few that kernels of the tests' sizes go round their loops.
    case cudaDevAttrMultiProcessorCount:
      *value = 1;
      return cudaSuccess;
    default:
      return cudaErrorInvalidValue;
  }
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->totalGlobalMem = emulator::device_memory();
  properties->uuid.bytes[0] = static_cast<char>(device + 1);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  const std::string_view wanted = name;
  *address = nullptr;
  if (wanted == "cuDeviceGet") *address = reinterpret_cast<void*>(emulator::get_device);
  if (wanted == "cuDevicePrimaryCtxGetState")
    *address = reinterpret_cast<void*>(emulator::get_context_state);
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return peer == emulator::current_device() ? cudaErrorInvalidDevice : cudaSuccess;
}

cudaError_t cudaGetLastError() { return emulator::health(); }

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaErrorLaunchFailure:
      return emulator::failure();
    case cudaErrorNoDevice:
      return "there is no device";
    case cudaErrorStreamCaptureUnsupported:
      return "a capture forbids the call";
    case cudaErrorStreamCaptureInvalidated:
      return "a forbidden call ended the capture";
    default:
      return "the call's arguments are wrong";
  }
}
