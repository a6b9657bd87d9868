#pragma once

#include "rpc/mailboxes/directory.hpp"
#include "troupe/actors/caf/supervisor.hpp"

namespace troupe::rpc {

/// One actor or supervisor of a tree. It outlasts restarts, those of its supervisor too.
struct TreeNode {
  Child child;
  std::string name;
  Directory::Registration registration;  ///< Null for the root.
  std::vector<std::shared_ptr<const TreeNode>> children;

  const Child::Spec& spec() const { return child.spec(); }
  bool is_supervisor() const { return spec().type.empty(); }

  /// Checks the tree, and reserves the names of all but its root. Throws an `InputError`.
  static std::shared_ptr<const TreeNode> plant(Directory& directory, const Child& root);
  /// Releases this node's name, and those of all below it.
  void release(Directory& directory, const Ending& ending) const;
};

/// The worker on which to start a child; empty if none that it may use is up.
std::optional<WorkerId> choose_host(Runtime& runtime, const TreeNode& node);

}  // namespace troupe::rpc
