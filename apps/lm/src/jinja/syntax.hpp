#pragma once

// From a template's source to its syntax tree.

#include <string>
#include <string_view>
#include <vector>

#include "jinja/builtins.hpp"

namespace troupe::lm::jinja {

[[noreturn]] void fail_at(int line, std::string_view message);

struct Token {
  /// The delimiters `{{`, `}}`, `{%` and `%}` are symbols.
  enum class Kind : uint8_t { text, name, symbol, string, number, end };

  Kind kind = Kind::end;
  int line = 0;
  std::string text;
  Value number;
};

/// Comments are gone from the tokens, and white-space control has been applied.
std::vector<Token> tokenize(std::string_view source);

/// Where a variable is kept: in the frame `hops` scopes outwards, at `index`.
struct Slot {
  int hops = 0;
  int index = 0;
};

/// A variable of a scope, and what it holds when the scope is entered.
struct Variable {
  enum class Start : uint8_t { parameter, undefined, outer, global };

  std::string_view name;
  Start start = Start::undefined;
  Slot source;  ///< The outer variable, or an index into `Program::globals`.
};

struct Node {
  /// The comments list the children.
  enum class Kind : uint8_t {
    omitted,
    constant,
    string,
    load,
    list,         // elements...
    tuple,        // elements...; also a target to unpack into
    dict,         // key, value, key, value...
    attribute,    // object
    item,         // object, key
    slice,        // object, start, stop, step
    call,         // callee, arguments...
    filter,       // value, arguments...
    test,         // value, arguments...
    keyword,      // value; an argument, whose name may be "*" or "**" to unpack the value
    captured,     // The text of the enclosing `capture`, which its filters take.
    negative,     // operand
    positive,     // operand
    not_,         // operand
    and_,         // left, right
    or_,          // left, right
    binary,       // left, right
    comparison,   // first, operands...
    operand,      // value
    concatenate,  // parts...
    conditional,  // value, condition, alternative

    store,            // A target.
    store_attribute,  // namespace; a target
    parameter,        // A target that always makes a new variable.

    text,
    print,         // value
    sequence,      // statements...
    scope,         // Those of its parent, below. It has `variables`.
    if_,           // condition, sequence, condition, sequence..., and a sequence for `else`
    for_,          // iterable, scope(target, condition), scope(target, `loop`, sequence),
                   // scope(sequence)
    set,           // value, target
    capture,       // scope(sequence, filters); gives the value of a block `set` or `filter`
    filter_block,  // capture
    with,          // tuple of values, scope(tuple of targets, sequence)
    macro,         // scope(tuple of parameters, tuple of defaults, sequence); gives the macro
    generation,    // macro
    break_,
    continue_,
  };

  Kind kind = Kind::omitted;
  Operator op = Operator::add;  ///< Of `binary` and `operand`.
  int line = 0;
  int height = 1;
  std::string text;  ///< A name, a string's value or literal output.
  Value constant;
  std::vector<Node> children;

  // `resolve` fills these in.
  Slot slot;
  const Builtin* builtin = nullptr;
  std::vector<Variable> variables;

  const Node& operator[](size_t index) const { return children[index]; }
};

struct Program {
  Node root;  ///< scope(sequence)
  /// For each name that may come from the caller or be a built-in function, its first use.
  std::vector<const Node*> globals;
};

Node parse(std::vector<Token> tokens);

/// Binds each name in `program.root` to a slot, a filter or a test.
void resolve(Program& program);

}  // namespace troupe::lm::jinja
