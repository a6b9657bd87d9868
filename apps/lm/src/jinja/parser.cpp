// Recursive descent, with Jinja2's grammar and precedence.

#include <algorithm>
#include <array>

#include "jinja/syntax.hpp"

namespace troupe::lm::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

/// From the loosest to the tightest. All associate to the left, even `**`.
enum Precedence : uint8_t { disjunction, conjunction, relation, sum, tilde, product, power, unary };

struct Infix {
  std::string_view symbol;
  Precedence precedence;
  Kind kind;
  Operator op = Operator::add;
};

constexpr auto infixes = std::to_array<Infix>({
    {"or", disjunction, Kind::or_},
    {"and", conjunction, Kind::and_},
    {"==", relation, Kind::comparison, Operator::equal},
    {"!=", relation, Kind::comparison, Operator::not_equal},
    {"<", relation, Kind::comparison, Operator::less},
    {"<=", relation, Kind::comparison, Operator::less_equal},
    {">", relation, Kind::comparison, Operator::greater},
    {">=", relation, Kind::comparison, Operator::greater_equal},
    {"in", relation, Kind::comparison, Operator::in},
    {"not", relation, Kind::comparison, Operator::not_in},
    {"+", sum, Kind::binary, Operator::add},
    {"-", sum, Kind::binary, Operator::subtract},
    {"~", tilde, Kind::concatenate},
    {"*", product, Kind::binary, Operator::multiply},
    {"/", product, Kind::binary, Operator::divide},
    {"//", product, Kind::binary, Operator::floor_divide},
    {"%", product, Kind::binary, Operator::modulo},
    {"**", power, Kind::binary, Operator::power},
});

void check_syntax_depth(int depth, int line) {
  if (depth <= max_syntax_depth) return;
  fail_at(line, fmt::format("the template is nested more than {} deep", max_syntax_depth));
}

/// Checks the height too, since a chain like `a + b + c` deepens the tree without any recursion.
void adopt(Node& parent, Node&& child) {
  parent.height = std::max(parent.height, child.height + 1);
  check_syntax_depth(parent.height, child.line);
  parent.children.push_back(std::move(child));
}

class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

 protected:
  /// Counts one level of recursion while it lives.
  struct Nesting {
    explicit Nesting(ExpressionParser& parser) : depth(parser.depth_) {
      check_syntax_depth(++depth, parser.peek().line);
    }
    ~Nesting() { --depth; }
    int& depth;
  };

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  const Token& next() { return tokens_[std::min(position_++, tokens_.size() - 1)]; }

  bool at(std::string_view word, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) &&
           token.text == word;
  }
  bool at_any(Words words, size_t ahead = 0) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return at(word, ahead); });
  }
  bool accept(std::string_view word) {
    if (!at(word)) return false;
    next();
    return true;
  }
  void expect(std::string_view word) {
    if (!accept(word)) unexpected(fmt::format("'{}'", word));
  }
  std::string name() {
    if (peek().kind != Token::Kind::name) unexpected("a name");
    return next().text;
  }
  [[noreturn]] void unexpected(std::string_view wanted) const {
    if (peek().kind == Token::Kind::end) fail(fmt::format("expected {} before the end", wanted));
    fail(fmt::format("expected {}, not '{}'", wanted, abridged(peek().text)));
  }
  [[noreturn]] void fail(std::string_view message) const { fail_at(peek().line, message); }

  /// Whether another item follows in a list that ends with `closing`. Passes the punctuation.
  bool more(std::string_view closing, bool first) {
    if (!first && !at(closing)) expect(",");
    return !accept(closing);
  }

  Node make(Kind kind, std::string text = {}) const {
    return {.kind = kind, .line = peek().line, .text = std::move(text)};
  }
  /// Replaces `node` with a new node that has it as its first child.
  void wrap(Node& node, Kind kind, std::string text = {}) const {
    Node parent = make(kind, std::move(text));
    adopt(parent, std::move(node));
    node = std::move(parent);
  }

  /// An expression, or a tuple without brackets.
  Node expressions(bool conditional = true) {
    Node node = conditional ? expression() : infix(disjunction);
    if (at(",")) wrap(node, Kind::tuple);
    while (accept(",") && !at_any({"}}", "%}", ")"})) {
      adopt(node, conditional ? expression() : infix(disjunction));
    }
    return node;
  }

  Node expression() {
    const Nesting nesting(*this);
    Node node = infix(disjunction);
    while (accept("if")) {
      wrap(node, Kind::conditional);
      adopt(node, infix(disjunction));
      adopt(node, accept("else") ? expression() : make(Kind::omitted));
    }
    return node;
  }

  void filter(Node& node) {
    wrap(node, Kind::filter, name());
    if (accept("(")) arguments(node);
  }

 private:
  const Infix* next_infix() const {
    if (at("not") && !at("in", 1)) return nullptr;
    const auto* found =
        std::ranges::find_if(infixes, [&](auto& infix) { return at(infix.symbol); });
    return found == infixes.end() ? nullptr : found;
  }

  Node infix(int loosest) {
    const bool negated = loosest <= relation && accept("not");
    Node node = negated ? negation() : operand(true);
    const Infix* previous = nullptr;
    for (const Infix* found = nullptr;
         (found = next_infix()) != nullptr && found->precedence >= loosest; previous = found) {
      const bool chains = found->kind == Kind::comparison || found->kind == Kind::concatenate;
      if (!chains || previous == nullptr || previous->kind != found->kind) wrap(node, found->kind);
      node.op = found->op;
      next();
      if (found->op == Operator::not_in) next();
      const Nesting nesting(*this);
      Node right = infix(found->precedence + 1);
      if (found->kind == Kind::comparison) {
        wrap(right, Kind::operand);
        right.op = found->op;
      }
      adopt(node, std::move(right));
    }
    return node;
  }

  Node negation() {
    const Nesting nesting(*this);
    Node node = make(Kind::not_);
    adopt(node, infix(relation));
    return node;
  }

  /// A sign binds tighter than a filter: `-x | abs` is `(-x) | abs`.
  Node operand(bool with_filters) {
    Node node = at_any({"-", "+"}) ? signed_operand() : postfix(primary());
    while (with_filters && at_any({"|", "is", "("})) {
      if (accept("|")) {
        filter(node);
      } else if (accept("is")) {
        test(node);
      } else {
        call(node);
      }
    }
    return node;
  }

  Node signed_operand() {
    const Nesting nesting(*this);
    Node node = make(next().text == "-" ? Kind::negative : Kind::positive);
    adopt(node, operand(false));
    return node;
  }

  Node primary() {
    Node node = make(Kind::constant);
    if (peek().kind == Token::Kind::string) {
      node.kind = Kind::string;
      while (peek().kind == Token::Kind::string) node.text += next().text;
    } else if (peek().kind == Token::Kind::number) {
      node.constant = next().number;
    } else if (accept("true") || accept("True")) {
      node.constant = Value::boolean(true);
    } else if (accept("false") || accept("False")) {
      node.constant = Value::boolean(false);
    } else if (accept("none") || accept("None")) {
      node.constant = Value::none();
    } else if (peek().kind == Token::Kind::name) {
      node.kind = Kind::load;
      node.text = name();
    } else if (accept("(")) {
      node = at(")") ? make(Kind::tuple) : expressions();
      expect(")");
    } else if (accept("[")) {
      node.kind = Kind::list;
      while (more("]", node.children.empty())) adopt(node, expression());
    } else if (accept("{")) {
      node.kind = Kind::dict;
      while (more("}", node.children.empty())) {
        adopt(node, expression());
        expect(":");
        adopt(node, expression());
      }
    } else {
      unexpected("an expression");
    }
    return node;
  }

  Node postfix(Node node) {
    while (at_any({"(", "[", "."})) {
      if (at("(")) {
        call(node);
      } else if (accept("[")) {
        subscript(node);
      } else if (next(); peek().number.is(Type::integer)) {
        wrap(node, Kind::item);
        adopt(node, primary());
      } else {
        wrap(node, Kind::attribute, name());
      }
    }
    return node;
  }

  void subscript(Node& node) {
    wrap(node, Kind::item);
    adopt(node, at(":") ? make(Kind::omitted) : expression());
    if (at(":")) {
      node.kind = Kind::slice;
      for (int part = 0; part < 2; ++part) {
        adopt(node, accept(":") && !at_any({":", "]"}) ? expression() : make(Kind::omitted));
      }
    }
    expect("]");
  }

  void test(Node& node) {
    const bool negated = accept("not");
    wrap(node, Kind::test, name());
    if (at("is")) fail("tests cannot be chained");
    const bool has_argument =
        peek().kind == Token::Kind::symbol ? at_any({"[", "{"}) : !at_any({"else", "or", "and"});
    if (accept("(")) {
      arguments(node);
    } else if (has_argument) {
      adopt(node, postfix(primary()));
    }
    if (negated) wrap(node, Kind::not_);
  }

  void call(Node& node) {
    wrap(node, Kind::call);
    expect("(");
    arguments(node);
  }

  void arguments(Node& node) {
    for (bool named = false; more(")", node.children.size() == 1);) {
      if (at_any({"*", "**"}) || (peek().kind == Token::Kind::name && at("=", 1))) {
        if (at("*") && named) fail("'*' must come before any keyword argument");
        Node keyword = make(Kind::keyword, next().text);
        if (!keyword.text.starts_with('*')) expect("=");
        adopt(keyword, expression());
        adopt(node, std::move(keyword));
        named = true;
      } else {
        if (named) fail("a positional argument follows a keyword argument");
        adopt(node, expression());
      }
    }
  }

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

class StatementParser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Node run() { return scope(statements({})); }

 private:
  Node scope(auto... children) const {
    Node node = make(Kind::scope);
    (adopt(node, std::move(children)), ...);
    return node;
  }

  /// Reads up to a tag that starts with one of `closers`, and stops at that word.
  Node statements(Words closers) {
    const Nesting nesting(*this);
    Node sequence = make(Kind::sequence);
    while (peek().kind != Token::Kind::end) {
      Node node = make(Kind::text);
      if (peek().kind == Token::Kind::text) {
        node.text = next().text;
      } else if (accept("{{")) {
        node.kind = Kind::print;
        adopt(node, expressions());
        expect("}}");
      } else {
        expect("{%");
        if (at_any(closers)) return sequence;
        statement(node);
        expect("%}");
      }
      adopt(sequence, std::move(node));
    }
    if (!std::empty(closers)) unexpected(fmt::format("'{}'", *closers.begin()));
    return sequence;
  }

  Node body(Words closers) {
    accept(":");
    expect("%}");
    return statements(closers);
  }

  Node body_until(std::string_view closer) {
    Node node = body({closer});
    next();
    return node;
  }

  void statement(Node& node) {
    if (accept("if")) {
      if_statement(node);
    } else if (accept("for")) {
      for_statement(node);
    } else if (accept("set")) {
      set_statement(node);
    } else if (accept("with")) {
      with_statement(node);
    } else if (accept("macro")) {
      macro_statement(node);
    } else if (accept("call")) {
      call_statement(node);
    } else if (accept("filter")) {
      node.kind = Kind::filter_block;
      adopt(node, capture(true, "endfilter"));
    } else if (accept("generation")) {
      node.kind = Kind::generation;
      Node callable = signature("generation", false);
      adopt(node, macro(std::move(callable), "endgeneration"));
    } else if (at_any({"break", "continue"})) {
      node.kind = next().text == "break" ? Kind::break_ : Kind::continue_;
    } else {
      fail(fmt::format("the tag '{}' is out of place or not supported", abridged(peek().text)));
    }
  }

  void if_statement(Node& node) {
    node.kind = Kind::if_;
    do {
      adopt(node, expressions(false));
      adopt(node, body({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) adopt(node, body({"endif"}));
    next();
  }

  void for_statement(Node& node) {
    node.kind = Kind::for_;
    const Node target = targets(Kind::parameter);
    expect("in");
    adopt(node, expressions(false));
    adopt(node, scope(target, accept("if") ? expression() : make(Kind::omitted)));
    if (at("recursive")) fail("recursive loops are not supported");
    adopt(node, scope(target, make(Kind::parameter, "loop"), body({"endfor", "else"})));
    adopt(node, scope(accept("else") ? body({"endfor"}) : make(Kind::sequence)));
    next();
  }

  void set_statement(Node& node) {
    node.kind = Kind::set;
    Node target = targets(Kind::store);
    adopt(node, accept("=") ? expressions() : capture(false, "endset"));
    adopt(node, std::move(target));
  }

  void with_statement(Node& node) {
    node.kind = Kind::with;
    Node names = make(Kind::tuple);
    Node values = make(Kind::tuple);
    while (!at("%}")) {
      if (!names.children.empty()) expect(",");
      adopt(names, targets(Kind::parameter));
      expect("=");
      adopt(values, expression());
    }
    adopt(node, std::move(values));
    adopt(node, scope(std::move(names), body_until("endwith")));
  }

  /// A definition assigns the macro to its name.
  void macro_statement(Node& node) {
    node.kind = Kind::set;
    Node target = variable(Kind::store);
    adopt(node, macro(signature(target.text, true), "endmacro"));
    adopt(node, std::move(target));
  }

  /// A `call` block prints a call that has the block as its argument `caller`.
  void call_statement(Node& node) {
    node.kind = Kind::filter_block;
    Node callable = signature("caller", at("("));
    Node call = expression();
    if (call.kind != Kind::call) fail("expected a call after 'call'");
    Node caller = macro(std::move(callable), "endcall");
    wrap(caller, Kind::keyword, "caller");
    adopt(call, std::move(caller));
    adopt(node, std::move(call));
  }

  /// A macro's scope without its body yet.
  Node signature(std::string macro_name, bool has_parameters) {
    Node parameters = make(Kind::tuple);
    Node defaults = make(Kind::tuple);
    if (has_parameters) expect("(");
    while (has_parameters && !accept(")")) {
      if (!parameters.children.empty()) expect(",");
      adopt(parameters, variable(Kind::parameter));
      if (!defaults.children.empty() && !at("=")) unexpected("a default value");
      if (accept("=")) adopt(defaults, expression());
    }
    Node node = scope(std::move(parameters), std::move(defaults));
    node.text = std::move(macro_name);
    return node;
  }

  Node macro(Node node, std::string_view closer) {
    adopt(node, body_until(closer));
    wrap(node, Kind::macro, node.text);
    return node;
  }

  Node capture(bool starts_with_filter, std::string_view closer) {
    Node filters = make(Kind::captured);
    if (starts_with_filter) filter(filters);
    while (accept("|")) filter(filters);
    Node node = make(Kind::capture);
    adopt(node, scope(body_until(closer), std::move(filters)));
    return node;
  }

  Node variable(Kind kind) {
    if (at_any({"true", "True", "false", "False", "none", "None"})) unexpected("a variable");
    return make(kind, name());
  }

  Node targets(Kind kind) {
    Node node = target(kind);
    if (at(",")) wrap(node, Kind::tuple);
    while (accept(",") && !at(")")) adopt(node, target(kind));
    return node;
  }

  Node target(Kind kind) {
    const Nesting nesting(*this);
    const bool bracketed = accept("(");
    Node node = bracketed ? targets(kind) : variable(kind);
    if (bracketed) {
      expect(")");
    } else if (kind == Kind::store && accept(".")) {
      node.kind = Kind::load;
      wrap(node, Kind::store_attribute, name());
    }
    return node;
  }
};

}  // namespace

Node parse(std::vector<Token> tokens) { return StatementParser(std::move(tokens)).run(); }

}  // namespace troupe::lm::jinja
