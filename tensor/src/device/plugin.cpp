#include "troupe/tensor/plugin.hpp"

#include <cstdlib>
#include <filesystem>

#include <dlfcn.h>

namespace troupe {
namespace {

constexpr std::string_view plugin_file = "libtroupe_cuda.so";

std::string plugin_path() {
  if (const char* named = std::getenv("TROUPE_CUDA_PLUGIN"); named != nullptr && *named != 0) {
    return named;
  }
  std::error_code error;
  const auto beside =
      std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / plugin_file;
  return std::filesystem::exists(beside, error) ? beside.string() : std::string(plugin_file);
}

Plugin* load_plugin() {
  void* library = ::dlopen(plugin_path().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? ::dlsym(library, "troupe_new_plugin") : nullptr;
  if (entry == nullptr) {
    throw InputError(
        "cuda: the plug-in did not load ({}); build Troupe where CUDA 12.8 or 13, cuDNN 9 and NCCL "
        "are "
        "installed, or use cpu",
        printable(::dlerror()));
  }
  return reinterpret_cast<decltype(&troupe_new_plugin)>(entry)();
}

}  // namespace

Plugin& cuda_plugin() {
  // Never destroyed or unloaded, since tensors with static lifetime are freed after main returns.
  static Plugin* const plugin = load_plugin();
  return *plugin;
}

int device_count(Device::Kind kind) try {
  return kind == Device::Kind::cuda ? cuda_plugin().device_count() : 1;
} catch (const InputError&) {
  return 0;
}

bool has_context(Device device) {
  return device.is_cuda() && device.index < device_count(device.kind) &&
         cuda_plugin().has_context(device.index);
}

}  // namespace troupe
