#pragma once

// The emulated machine, from the environment, so that the processes that a test starts see it too.

#include <cstddef>
#include <cstdint>
#include <cstdlib>

namespace troupe::emulator {

inline size_t setting(const char* name, size_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoull(text, nullptr, 10) : otherwise;
}

inline int device_count() { return static_cast<int>(setting("TROUPE_EMULATED_DEVICES", 4)); }

/// In bytes, for each device and process.
inline size_t device_memory() { return setting("TROUPE_EMULATED_MEMORY", size_t{4} << 30); }

/// In a dry run operations are checked and counted, but not run, and the host reads zeros. Memory
/// is never touched, so a model of any size fits.
inline bool is_dry_run() {
  static const bool dry = setting("TROUPE_EMULATED_DRY_RUN", 0) != 0;
  return dry;
}

/// Which of this process's NCCL launches never starts, from 1; 0 for none. With
/// `reports_broken_transfer`, its communicator also reports an error.
inline size_t broken_transfer() { return setting("TROUPE_EMULATED_BROKEN_TRANSFER", 0); }
inline bool reports_broken_transfer() { return setting("TROUPE_EMULATED_REPORTS_ERROR", 0) != 0; }

/// Whether this process's GPUs can read those of other processes.
inline bool has_ipc() { return setting("TROUPE_EMULATED_IPC", 1) != 0; }

enum class AttentionFault : uint8_t {
  none,
  mask,      ///< Each query sees one key too many.
  workspace  ///< A last bit depends on what the workspace held before.
};

inline AttentionFault attention_fault() {
  return static_cast<AttentionFault>(setting("TROUPE_EMULATED_FAULTY_ATTENTION", 0));
}

}  // namespace troupe::emulator
