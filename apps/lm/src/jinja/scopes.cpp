// Jinja2 decides before it renders which variable each name means. A scope is the template, one
// pass of a loop, a macro, or a `with`, `filter` or block `set`, but not an `if`. Assigning to a
// name makes a variable of the current scope, which starts as a copy of the outer one:
//
//   {% set n = 0 %}{% for x in 'ab' %}{% set n = n + 1 %}{{ n }}{% endfor %}{{ n }}   gives 110

#include <map>

#include "jinja/syntax.hpp"

namespace troupe::lm::jinja {
namespace {

/// The first node at or below `node` that reads or assigns `name`, or null.
const Node* first_mention(const Node& node, std::string_view name) {
  using enum Node::Kind;
  if (node.kind == load || node.kind == store || node.kind == parameter) {
    return node.text == name ? &node : nullptr;
  }
  if (node.kind == set && node[1].kind == store && node[1].text == name) return &node[1];
  for (const Node& child : node.children) {
    if (const Node* found = first_mention(child, name)) return found;
  }
  return nullptr;
}

class Resolver {
 public:
  explicit Resolver(Program& program) : program_(program) {}

  /// Where a node stands.
  struct Context {
    bool conditional = false;  ///< Within an `if` of the current scope.
    bool in_for = false;       ///< Anywhere within a `for` statement.
    bool can_break = false;
  };

  /// All of a scope's variables are declared first, because an inner scope sees even those that
  /// are assigned after it.
  void resolve_scope(Node& node, Context context, Node::Kind owner = Node::Kind::omitted) {
    scopes_.push_back({&node.variables, {}});
    if (owner == Node::Kind::macro) declare_parameters(node);
    for (const Node& child : node.children) {
      declare(child, false);
      if (owner == Node::Kind::capture) break;  // Its filters add no variables.
    }
    context.conditional = false;
    for (Node& child : node.children) bind(child, context);
    scopes_.pop_back();
  }

 private:
  using Indices = std::map<std::string_view, int>;
  using Start = Variable::Start;

  struct Scope {
    std::vector<Variable>* variables;
    Indices indices;
  };

  /// The slot's `hops` is negative if no scope has the name.
  Slot find(std::string_view name) const {
    for (int hops = 0; hops < std::ssize(scopes_); ++hops) {
      const Indices& indices = scopes_[scopes_.size() - 1 - hops].indices;
      if (const auto found = indices.find(name); found != indices.end()) {
        return {hops, found->second};
      }
    }
    return {-1, 0};
  }

  void add(std::string_view name, Start start, Slot source = {}) {
    Scope& scope = scopes_.back();
    if (scope.indices.emplace(name, scope.variables->size()).second) {
      scope.variables->push_back({name, start, source});
    }
  }

  void add_global(const Node& node) {
    if (node.text == "self") fail_at(node.line, "the variable 'self' is not supported");
    const auto [entry, is_new] = globals_.emplace(node.text, program_.globals.size());
    if (is_new) program_.globals.push_back(&node);
    add(node.text, Start::global, {0, entry->second});
  }

  /// A macro's first variables are its parameters, and then the implicit ones that its body reads.
  void declare_parameters(const Node& macro) {
    for (const Node& parameter : macro[0].children) {
      if (find(parameter.text).hops == 0 || parameter.text == "caller") {
        fail_at(parameter.line, fmt::format("a parameter cannot be named '{}'", parameter.text));
      }
      add(parameter.text, Start::parameter);
    }
    for (const std::string_view name : {"caller", "kwargs", "varargs"}) {
      const Node* mention = first_mention(macro[2], name);
      if (mention != nullptr && mention->kind == Node::Kind::load) add(name, Start::parameter);
    }
  }

  void declare(const Node& node, bool in_branch) {
    using enum Node::Kind;
    if (node.kind == parameter) add(node.text, Start::parameter);
    if (node.kind == load && find(node.text).hops < 0) add_global(node);
    if (node.kind == store) {
      if (const Slot outer = find(node.text); outer.hops >= 0) {
        add(node.text, Start::outer, outer);
      } else if (in_branch) {
        add_global(node);
      } else {
        add(node.text, Start::undefined);
      }
    }
    // Jinja2 counts the arguments of a `filter` block as read outside the block too.
    if (node.kind == filter_block && node[0].kind == capture) declare(node[0][0][1], in_branch);
    if (node.kind == scope) return;
    for (const Node& child : node.children) declare(child, in_branch || node.kind == if_);
  }

  void bind(Node& node, Context context) {
    using enum Node::Kind;
    switch (node.kind) {
      case store:
        if (context.in_for && node.text == "loop") fail_at(node.line, "'loop' cannot be assigned");
        [[fallthrough]];
      case load:
      case parameter:
        node.slot = find(node.text);
        if (node.slot.hops < 0) {  // Jinja2 fails here too.
          fail_at(node.line,
                  fmt::format("the filter of a block 'set' cannot be the first to use '{}'",
                              node.text));
        }
        break;
      case filter:
      case test:
        node.builtin = node.kind == filter ? find_filter(node.text) : find_test(node.text);
        // Under a condition, an unknown name is an error only if it is reached.
        if (node.builtin == nullptr && !context.conditional) {
          fail_at(node.line, fmt::format("there is no filter or test '{}'", node.text));
        }
        break;
      case if_:
      case conditional:
        context.conditional = true;
        break;
      case break_:
      case continue_:
        if (!context.can_break) fail_at(node.line, "'break' or 'continue' is outside a loop");
        break;
      case for_:
        bind_loop(node, context);
        return;
      case macro:
        resolve_scope(node.children[0], {.in_for = context.in_for}, macro);
        return;
      case capture:
        resolve_scope(node.children[0], context, capture);
        return;
      case scope:
        resolve_scope(node, context);
        return;
      default:
        break;
    }
    for (Node& child : node.children) bind(child, context);
  }

  void bind_loop(Node& node, Context context) {
    if (first_mention(node[2][0], "loop") != nullptr) {
      fail_at(node.line, "'loop' cannot be assigned");
    }
    context.in_for = true;
    bind(node.children[0], context);
    bind(node.children[1], context);
    bind(node.children[2], {.in_for = true, .can_break = true});
    bind(node.children[3], context);
  }

  Program& program_;
  std::vector<Scope> scopes_;
  Indices globals_;
};

}  // namespace

void resolve(Program& program) { Resolver(program).resolve_scope(program.root, {}); }

}  // namespace troupe::lm::jinja
