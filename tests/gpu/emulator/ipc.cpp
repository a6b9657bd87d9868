// The runtime's handles for other processes. An exported allocation moves into a memory file, which
// the other process maps.

#include "ipc.hpp"

#include <cstring>
#include <map>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory.hpp"
#include "settings.hpp"

namespace troupe::emulator {
namespace {

struct IpcHandle {
  pid_t process;
  int file;
  size_t bytes;
};

auto* const exported_files = new std::map<void*, int>;

void map_over(void* data, size_t bytes, int flags, int file) {
  if (::mmap(data, bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED, file, 0) == MAP_FAILED) {
    fail("the host cannot map exported memory");
  }
}

}  // namespace

void end_export(void* data, size_t bytes) {
  const auto file = exported_files->extract(data);
  if (!file) return;
  poison(data, bytes);
  map_over(data, bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  ::close(file.mapped());
}

}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  const emulator::Lock lock = emulator::lock_machine();
  const size_t bytes = emulator::allocation_bytes(data);
  if (bytes == 0 || bytes % emulator::ipc_page != 0) return cudaErrorInvalidValue;
  if (!emulator::exported_files->contains(data)) {
    const int file = ::memfd_create("emulated GPU memory", MFD_CLOEXEC);
    if (::write(file, data, bytes) != static_cast<ssize_t>(bytes)) return cudaErrorMemoryAllocation;
    emulator::map_over(data, bytes, MAP_SHARED, file);
    emulator::exported_files->emplace(data, file);
  }
  const emulator::IpcHandle own{::getpid(), emulator::exported_files->at(data), bytes};
  *handle = {};
  std::memcpy(handle->reserved, &own, sizeof own);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  emulator::IpcHandle other{};
  std::memcpy(&other, handle.reserved, sizeof other);
  if (other.process == ::getpid() || !emulator::has_ipc()) return cudaErrorInvalidValue;
  const int file =
      ::open(fmt::format("/proc/{}/fd/{}", other.process, other.file).c_str(), O_RDONLY);
  *data = ::mmap(nullptr, other.bytes, PROT_READ, MAP_SHARED, file, 0);
  ::close(file);
  if (*data == MAP_FAILED) return cudaErrorInvalidValue;
  const emulator::Lock lock = emulator::lock_machine();
  emulator::add_allocation(*data, other.bytes);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* data) {
  const emulator::Lock lock = emulator::lock_machine();
  const size_t bytes = emulator::allocation_bytes(data);
  if (bytes == 0) return cudaErrorInvalidValue;
  emulator::remove_allocation(data);
  if (emulator::health() == cudaSuccess) ::munmap(data, bytes);
  return emulator::health();
}
