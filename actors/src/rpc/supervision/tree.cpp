#include "rpc/supervision/tree.hpp"

#include <algorithm>

namespace troupe::rpc {
namespace {

constexpr int most_tree_levels = 64;
constexpr int most_copies = 1'000'000;

std::vector<std::string> names_of(const Child::Spec& spec) {
  if (!spec.copies) return {spec.name};
  std::vector<std::string> names;
  names.reserve(*spec.copies);
  for (int i = 0; i < *spec.copies; ++i) names.push_back(fmt::format("{}-{}", spec.name, i));
  return names;
}

void check_options(const std::string& name, const SupervisorOptions& options) {
  const Duration longest = std::chrono::years(1);
  const auto [least, most] = std::minmax({options.within, options.backoff, options.max_backoff});
  if (options.max_restarts < 0 || least < Duration::zero() || most > longest) {
    throw InputError(
        "supervisor '{}': max_restarts must not be negative, and its times must be from 0 to a "
        "year",
        name);
  }
}

/// Adds each new node to `all`, the root first.
std::shared_ptr<TreeNode> grow(const Child& child, const std::string& name, int level,
                               std::vector<TreeNode*>& all) {
  if (level > most_tree_levels)
    throw InputError("supervise: the tree has more than {} levels", most_tree_levels);
  if (name.empty() || name.starts_with('#'))
    throw InputError("supervise: the name '{}' is empty or starts with '#'", name);
  auto node = std::make_shared<TreeNode>(TreeNode{child, name});
  all.push_back(node.get());
  for (const Child& below : child.spec().children) {
    for (const std::string& each : names_of(below.spec()))
      node->children.push_back(grow(below, each, level + 1, all));
  }
  return node;
}

Child placed(Child::Spec spec, std::vector<int> ranks, bool needs_those) {
  if (spec.type.empty())
    throw InputError("the supervisor '{}' runs where its tree does; place its children", spec.name);
  if (ranks.empty() || std::ranges::min(ranks) < 0 || std::ranges::max(ranks) >= max_workers)
    throw InputError("the child '{}' needs ranks from 0 to {}", spec.name, max_workers - 1);
  spec.ranks = std::move(ranks);
  spec.needs_those_ranks = needs_those;
  return Child(std::move(spec));
}

}  // namespace

Child::Child(Spec spec) : spec_(std::make_shared<const Spec>(std::move(spec))) {}

Child Child::on(std::vector<int> ranks) const { return placed(*spec_, std::move(ranks), false); }
Child Child::only_on(std::vector<int> ranks) const {
  return placed(*spec_, std::move(ranks), true);
}

Child Child::copies(int count) const {
  if (spec_->type.empty())
    throw InputError("copies: '{}' is a supervisor, whose children's names would clash",
                     spec_->name);
  if (count < 0 || count > most_copies)
    throw InputError("copies: {} of '{}' is not from 0 to {}", count, spec_->name, most_copies);
  Spec spec = *spec_;
  spec.copies = count;
  return Child(std::move(spec));
}

ActorHandle Child::handle() const {
  if (spec_->copies) throw InputError("handle: '{}' has copies; use group()", spec_->name);
  return group()[0];
}

ActorGroup Child::group() const {
  ActorGroup group;
  for (std::string& name : names_of(*spec_))
    group.members.push_back({spec_->home, std::move(name), true});
  return group;
}

Child detail::actor_child(const std::string& name, const std::string& type, const List& arguments) {
  Parcel parcel = encode(arguments, wire::TensorMode::live);
  for (Tensor& x : parcel.tensors) x = x.detach().clone().requires_grad_(x.requires_grad());
  return Child({.name = name, .type = type, .arguments = decode<List>(parcel)});
}

Child supervisor(const std::string& name, std::vector<Child> children,
                 const SupervisorOptions& options) {
  check_options(name, options);
  return Child({.name = name, .children = std::move(children), .options = options});
}

std::shared_ptr<const TreeNode> TreeNode::plant(Directory& directory, const Child& root) {
  std::vector<TreeNode*> all;
  auto tree = grow(root, root.spec().name, 1, all);
  std::vector<std::string> names;
  for (const TreeNode* node : std::span(all).subspan(1)) names.push_back(node->name);
  if (std::ranges::count(names, tree->name) > 0)
    throw InputError("supervise: two actors are called '{}'", tree->name);
  for (size_t i = 1; Directory::Registration & registration : directory.reserve(names))
    all[i++]->registration = std::move(registration);
  return tree;
}

void TreeNode::release(Directory& directory, const Ending& ending) const {
  for (const auto& node : children) node->release(directory, {"its supervisor has ended", true});
  if (registration) directory.release(registration, ending);
}

std::optional<WorkerId> choose_host(Runtime& runtime, const TreeNode& node) {
  const WorkerId home = runtime.mail.self();
  if (node.is_supervisor()) return home;
  // An actor stays with its backlog.
  if (const auto host = runtime.directory->host_of(node.registration)) return host;

  const Child::Spec& spec = node.spec();
  const auto is_listed = [&](const Member& member) {
    return std::ranges::count(spec.ranks, member.worker.rank) > 0;
  };
  std::vector<Member> members = runtime.mail.members();
  std::erase_if(members, [&](const Member& member) {
    return member.worker.state != Worker::State::up ||
           (spec.needs_those_ranks && !is_listed(member));
  });
  if (members.empty()) return std::nullopt;
  return std::ranges::min(members, {},
                          [&](const Member& member) {
                            return std::tuple(!is_listed(member),
                                              runtime.directory->load_of(member.id()),
                                              member.id() == home);
                          })
      .id();
}

}  // namespace troupe::rpc
