#pragma once

#include <optional>
#include <string>

#include "cluster/child_process.hpp"
#include "troupe/actors/node.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe {

/// This program again, as a node on a free loopback port.
class NodeProcess {
 public:
  /// Set for the child, which writes its address to this descriptor once it listens.
  static constexpr auto ready_variable = "TROUPE_READY_FD";

  explicit NodeProcess(const NodeOptions& options);
  pid_t pid() const { return process_->pid(); }
  /// Waits until the node listens. Call it once.
  HostPort await_address() const;
  std::string fate() const { return process_->fate(); }

 private:
  Descriptor ready_;
  std::optional<ChildProcess> process_;
};

/// In a node process: tells whoever started it where it listens.
void announce(const HostPort& address);

}  // namespace troupe
