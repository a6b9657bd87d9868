#pragma once

#include <future>
#include <string>
#include <thread>

#include <sys/types.h>

#include "troupe/actors/node.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe {

/// This program again, as a node on a free loopback port. The kernel kills it when this process
/// dies, however that happens, and so does the destructor.
class NodeProcess {
 public:
  /// Set for the child, which writes its address to this descriptor once it listens.
  static constexpr auto ready_variable = "TROUPE_READY_FD";

  explicit NodeProcess(const NodeOptions& options);
  NodeProcess(const NodeProcess&) = delete;
  NodeProcess& operator=(const NodeProcess&) = delete;
  ~NodeProcess();

  pid_t pid() const { return pid_; }
  /// Waits until the node listens. Call it once.
  HostPort await_address() const;
  /// How the process ended, waiting a moment for that; empty if it runs on.
  std::string fate() const;

 private:
  Descriptor ready_;
  pid_t pid_ = -1;
  std::shared_future<std::string> fate_;
  std::thread parent_;
};

/// In a node process: tells whoever started it where it listens.
void announce(const HostPort& address);

}  // namespace troupe
