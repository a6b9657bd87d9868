#pragma once

// Troupe's own: not part of the compatibility promise.
//
// CUDA's libraries are large and slow to load, so their back end is a plug-in that no program
// links. It is `libtroupe_cuda.so` beside the program or on the library path, or the file that the
// environment variable TROUPE_CUDA_PLUGIN names. It calls this library's code in the program.

#include <memory>

#include "troupe/tensor/storage.hpp"

namespace troupe {

class Backend;

class Plugin {
 public:
  Plugin() = default;
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;
  virtual ~Plugin() = default;

  virtual int device_count() const = 0;
  /// The first call for a device creates its context.
  virtual Backend& backend(int index) = 0;
  /// Whether this process has a context on the device, which takes some of its memory.
  virtual bool has_context(int index) const = 0;
  /// Wraps another library's memory on a device. `owner` is released once the storage is gone and
  /// all kernels that use it have run.
  virtual std::shared_ptr<Storage> borrow(int index, std::byte* data, int64_t bytes,
                                          std::shared_ptr<void> owner) = 0;
};

/// Loads the plug-in at the first call. Throws an `InputError` without the plug-in, a driver or a
/// GPU.
Plugin& cuda_plugin();

}  // namespace troupe

/// The entry point that a plug-in defines. Throws an `InputError` if there is no device to offer.
extern "C" [[gnu::visibility("default")]] troupe::Plugin* troupe_new_plugin();
