// Walks the syntax tree. All state is in one `Interpreter`, which lasts for one rendering.

#include <algorithm>
#include <deque>

#include <nlohmann/json.hpp>

#include "jinja/syntax.hpp"
#include "jinja/template.hpp"
#include "text/unicode.hpp"

namespace troupe::lm::jinja {
namespace {

void allow_steps(size_t steps) {
  budget.allowed_steps = std::min(budget.allowed_steps + steps, max_steps);
}

Value import_string(std::string_view text) {
  if (valid_length(text) < text.size()) throw InputError("a variable is not valid UTF-8");
  allow_steps(text.size() * steps_per_input_byte);
  return Value::borrowed(text);
}

Value import_json(const nlohmann::ordered_json& json, int depth = 0) {
  allow_steps(steps_per_input_value);
  if (json.is_string()) return import_string(json.get_ref<const std::string&>());
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) {
    throw InputError("integers beyond 64 bits are not supported");
  }
  if (json.is_number()) return Value::integer(json.get<int64_t>());
  if (!json.is_structured()) return Value::none();
  if (depth == max_value_depth) throw InputError("values are nested more than {} deep", depth);
  Values elements;
  elements.reserve(json.size() * (json.is_object() ? 2 : 1));
  for (auto member = json.begin(); member != json.end(); ++member) {
    if (json.is_object()) elements.push_back(import_string(member.key()));
    elements.push_back(import_json(*member, depth + 1));
  }
  return Value::container(json.is_object() ? Type::dict : Type::list, std::move(elements));
}

class Interpreter {
 public:
  explicit Interpreter(const std::optional<std::tm>& now) : now_(now) {}

  Rendering run(const Program& program, const nlohmann::ordered_json& variables) && {
    try {
      for (const Node* name : program.globals) {
        line_ = name->line;
        const auto found = variables.find(name->text);
        globals_.push_back(found == variables.end() ? global(name->text) : import_json(*found));
      }
      const Entered scope(*this, program.root, 0);
      execute(program.root[0]);
      return finish();
    } catch (const InputError& error) {
      fail_at(line_, error.what());
    }
  }

 private:
  using enum Node::Kind;
  enum class Flow : uint8_t { normal, broken, continued };

  /// A `for` statement in progress. As in Jinja2, an element meets the condition only when it is
  /// needed, since the condition may read a namespace that the body changes.
  struct Loop {
    const Node& condition;
    size_t frame;  ///< The frame around the statement.
    Value source;
    size_t tested = 0;
    bool is_testing = false;
    Values accepted;
    int64_t index = 0;
    Value last_changed;
  };

  /// The variables of a scope that has been entered.
  struct Frame {
    size_t first_slot;
    size_t outer;     ///< The frame of the enclosing scope in the source, which for a macro is not
                      ///< the caller's.
    uint32_t serial;  ///< Tells a handle whether its frame is still the one at this index.
    Loop* loop = nullptr;
  };

  /// Keeps a frame on the stack while it lives.
  struct Entered {
    Entered(Interpreter& owner, const Node& scope, size_t outer) : interpreter(owner) {
      interpreter.push_frame(scope, outer);
    }
    ~Entered() {
      interpreter.slots_.resize(interpreter.frames_.back().first_slot);
      interpreter.frames_.pop_back();
    }
    Interpreter& interpreter;
  };

  struct Generation {
    size_t begin;
    Value text;
    int line;
  };

  // Variables

  Value global(std::string_view name) const {
    constexpr std::array<std::string_view, 7> functions{
        "raise_exception", "namespace", "range", "dict", "cycler", "joiner", "lipsum"};
    if (std::ranges::count(functions, name) > 0 || (name == "strftime_now" && now_)) {
      return Value::container(Type::function, {Value::borrowed(name)});
    }
    return Value::undefined(Value::borrowed(name));
  }

  size_t top() const { return frames_.size() - 1; }

  void push_frame(const Node& node, size_t outer) {
    spend(1 + node.variables.size());
    frames_.push_back({slots_.size(), outer, ++serial_});
    for (const Variable& variable : node.variables) {
      if (variable.start == Variable::Start::outer) {
        slots_.push_back(at(variable.source));
      } else if (variable.start == Variable::Start::global) {
        slots_.push_back(globals_[variable.source.index]);
      } else {
        slots_.push_back(Value::undefined(Value::borrowed(variable.name)));
      }
    }
  }

  Value& at(Slot slot) {
    size_t frame = top();
    for (int hop = 0; hop < slot.hops; ++hop) frame = frames_[frame].outer;
    return slots_[frames_[frame].first_slot + slot.index];
  }

  /// A macro or a loop, which is valid for as long as the current frame.
  Value handle(Type type, const Node& node) const {
    return Value::handle(type, frames_.back().serial, &node);
  }

  size_t frame_of(const Value& handle) const {
    const auto found = std::ranges::lower_bound(frames_, handle.id(), {}, &Frame::serial);
    if (found == frames_.end() || found->serial != handle.id()) {
      handle.refuse("used after its scope has ended");
    }
    return found - frames_.begin();
  }

  Loop& loop_of(const Value& handle) const {
    Loop& loop = *frames_[frame_of(handle)].loop;
    if (loop.is_testing) handle.refuse("used in its own loop's condition");
    return loop;
  }

  void assign(const Node& target, const Value& value) {
    spend(1);
    if (target.kind == tuple) {
      const Value parts = value.iterated();
      if (parts.elements().size() != target.children.size()) {
        throw InputError("{} values cannot be unpacked into {} names", parts.elements().size(),
                         target.children.size());
      }
      for (size_t i = 0; i < target.children.size(); ++i) assign(target[i], parts.elements()[i]);
    } else if (target.kind == store_attribute) {
      const Value& object = at(target[0].slot);
      if (!object.is(Type::namespace_)) object.refuse("given attributes; use a namespace");
      set_attribute(namespaces_[object.id()], Value::borrowed(target.text), value);
    } else {
      at(target.slot) = value;
    }
  }

  static void set_attribute(Values& attributes, const Value& name, const Value& value) {
    if (name.text().starts_with('_')) {
      throw InputError("an attribute of a namespace cannot start with '_'");
    }
    set_entry(attributes, name, value);
  }

  // Statements

  /// Returns the line to restore. An error skips `leave`, so `line_` is left where it happened.
  int enter(const Node& node) {
    const int outer_line = std::exchange(line_, node.line);
    spend(1);
    if (++depth_ > max_evaluation_depth) {
      throw InputError("macro calls and blocks are nested more than {} deep", max_evaluation_depth);
    }
    return outer_line;
  }

  void leave(int outer_line) {
    --depth_;
    line_ = outer_line;
  }

  void execute(const Node& statements) {
    for (const Node& node : statements.children) {
      const int outer_line = enter(node);
      execute_one(node);
      leave(outer_line);
      if (flow_ != Flow::normal) return;
    }
  }

  void execute_one(const Node& node) {
    switch (node.kind) {
      case text:
        append(output_, node.text);
        break;
      case print:
        append(output_, to_string(evaluate(node[0])).text());
        break;
      case if_:
        execute_if(node);
        break;
      case for_:
        execute_for(node);
        break;
      case with:
        execute_with(node);
        break;
      case generation:
        execute_generation(node);
        break;
      case set:
      case filter_block: {
        const Value value = evaluate(node[0]);
        if (flow_ != Flow::normal) break;  // A `break` left the block, whose text is dropped.
        if (node.kind == set) {
          assign(node[1], value);
        } else {
          append(output_, value.text());
        }
        break;
      }
      default:
        flow_ = node.kind == break_ ? Flow::broken : Flow::continued;
    }
  }

  void execute_if(const Node& node) {
    size_t i = 0;
    while (i + 1 < node.children.size() && !evaluate(node[i]).truthy()) i += 2;
    // Child `i` is the condition that held, or else the last child, or else past the end.
    if (i < node.children.size()) execute(node[std::min(i + 1, node.children.size() - 1)]);
  }

  void execute_with(const Node& node) {
    const Value values = evaluate(node[0]);
    const Entered entered(*this, node[1], top());
    assign(node[1][0], values);
    execute(node[1][1]);
  }

  void execute_for(const Node& node) {
    Loop loop{node[1], top(), evaluate(node[0]).iterated()};
    const Node& body = node[2];
    // Jinja2 runs `else` unless some pass reached the end of the body.
    bool completed = false;
    for (const Value* element = nullptr; (element = element_at(loop, loop.index)) != nullptr;
         ++loop.index) {
      const Entered entered(*this, body, loop.frame);
      frames_.back().loop = &loop;
      assign(body[0], *element);
      at(body[1].slot) = handle(Type::loop, node);
      execute(body[2]);
      completed = completed || flow_ == Flow::normal;
      if (std::exchange(flow_, Flow::normal) == Flow::broken) break;
    }
    if (completed) return;
    const Entered entered(*this, node[3], loop.frame);
    execute(node[3][0]);
  }

  /// The elements of `loop`, of which at least `count` are known if there are as many.
  std::span<const Value> known_elements(Loop& loop, size_t count) {
    const auto source = loop.source.elements();
    if (loop.condition[1].kind == omitted) return source;
    while (loop.accepted.size() < count && loop.tested < source.size()) {
      const Value& element = source[loop.tested++];
      const Entered entered(*this, loop.condition, loop.frame);
      assign(loop.condition[0], element);
      loop.is_testing = true;
      if (evaluate(loop.condition[1]).truthy())
        loop.accepted.push_back(repacked(loop.condition[0]));
      loop.is_testing = false;
    }
    return loop.accepted;
  }

  /// What was assigned to `target`. A loop with a condition hands on tuples, whatever it unpacked.
  Value repacked(const Node& target) {
    if (target.kind != tuple) return at(target.slot);
    Values parts;
    for (const Node& part : target.children) parts.push_back(repacked(part));
    return Value::container(Type::tuple, std::move(parts));
  }

  const Value* element_at(Loop& loop, int64_t index) {
    const auto known = known_elements(loop, index + 1);
    return index >= 0 && index < std::ssize(known) ? &known[index] : nullptr;
  }

  Value loop_attribute(const Value& object, const Value& key) {
    Loop& loop = loop_of(object);
    const std::string_view name = key.text();
    const auto length = [&] { return std::ssize(known_elements(loop, SIZE_MAX)); };
    if (name == "index0") return Value::integer(loop.index);
    if (name == "index") return Value::integer(loop.index + 1);
    if (name == "first") return Value::boolean(loop.index == 0);
    if (name == "last") return Value::boolean(element_at(loop, loop.index + 1) == nullptr);
    if (name == "length") return Value::integer(length());
    if (name == "revindex") return Value::integer(length() - loop.index);
    if (name == "revindex0") return Value::integer(length() - loop.index - 1);
    if (name == "depth" || name == "depth0") return Value::integer(name == "depth" ? 1 : 0);
    if (name == "cycle" || name == "changed") {
      return Value::container(Type::function, {key, object});
    }
    if (name == "previtem" || name == "nextitem") {
      const Value* element = element_at(loop, loop.index + (name == "nextitem" ? 1 : -1));
      if (element != nullptr) return *element;
    }
    return Value::undefined(key);
  }

  /// Runs `statements` and takes their text back off the output.
  Value captured_text(const Node& statements) {
    const size_t start = output_.size();
    const size_t outer_limit = std::exchange(committed_, std::min(committed_, start));
    execute(statements);
    committed_ = outer_limit;
    Value result = Value::string(output_.substr(start));
    output_.resize(start);
    return result;
  }

  void execute_generation(const Node& node) {
    const Value block = call_macro(evaluate(node[0]), {});
    generations_.push_back({std::min(committed_, output_.size()), block, node.line});
    append(output_, block.text());
  }

  /// `transformers` takes a generation to start where the finished output ends. Within a macro or
  /// a block `set` that may not be where its text lands, and the mask would be wrong.
  Rendering finish() {
    Rendering rendering{std::move(output_), {}};
    for (const auto& [begin, block, line] : generations_) {
      if (rendering.text.compare(begin, block.text().size(), block.text()) != 0) {
        line_ = line;
        throw InputError("'generation' is not supported after other text in a macro or a block");
      }
      rendering.generations.push_back({begin, begin + block.text().size()});
    }
    return rendering;
  }

  // Expressions

  Value evaluate(const Node& node) {
    const int outer_line = enter(node);
    Value value = node.children.empty() ? evaluate_leaf(node) : evaluate_branch(node);
    leave(outer_line);
    return value;
  }

  Value evaluate_leaf(const Node& node) {
    switch (node.kind) {
      case load:
        return at(node.slot);
      case string:
        return Value::borrowed(node.text);
      case constant:
        return node.constant;
      case omitted:
        return Value::none();
      case captured:
        return std::move(captured_);
      default:
        return evaluate_container(node);
    }
  }

  Value evaluate_branch(const Node& node) {
    switch (node.kind) {
      case list:
      case tuple:
      case dict:
        return evaluate_container(node);
      case conditional:
        if (evaluate(node[1]).truthy()) return evaluate(node[0]);
        return node[2].kind == omitted ? Value::undefined() : evaluate(node[2]);
      case macro:
        return handle(Type::macro, node);
      case capture:
        return evaluate_capture(node[0]);
      case concatenate:
        return evaluate_concatenation(node);
      default:
        return operate(node, evaluate(node[0]));
    }
  }

  /// The expressions that start by evaluating their first child, which is `first`.
  Value operate(const Node& node, Value first) {
    switch (node.kind) {
      case attribute:
        if (first.is(Type::loop)) return loop_attribute(first, Value::borrowed(node.text));
        return get_attribute(first, Value::borrowed(node.text));
      case item:
        if (first.is(Type::loop)) return loop_attribute(first, evaluate(node[1]));
        return get_item(first, evaluate(node[1]));
      case slice:
        return evaluate_slice(node, first);
      case call:
        return invoke(first, evaluate_arguments(node));
      case filter:
      case test:
        if (node.builtin == nullptr) throw InputError("there is no filter or test '{}'", node.text);
        return (*node.builtin)(first, evaluate_arguments(node));
      case negative:
        return negate(first);
      case positive:
        return negate(negate(first));
      case not_:
        return Value::boolean(!first.truthy());
      case and_:
      case or_:
        return first.truthy() == (node.kind == or_) ? first : evaluate(node[1]);
      case comparison:
        return evaluate_comparison(node, std::move(first));
      default:
        return apply(node.op, first, evaluate(node[1]));
    }
  }

  Values evaluate_all(std::span<const Node> nodes) {
    Values values;
    values.reserve(nodes.size());
    for (const Node& node : nodes) values.push_back(evaluate(node));
    return values;
  }

  Value evaluate_container(const Node& node) {
    Values values = evaluate_all(node.children);
    if (node.kind != dict) {
      return Value::container(node.kind == list ? Type::list : Type::tuple, std::move(values));
    }
    Values entries;
    for (size_t i = 0; i < values.size(); i += 2) set_entry(entries, values[i], values[i + 1]);
    return Value::container(Type::dict, std::move(entries));
  }

  Value evaluate_slice(const Node& node, const Value& object) {
    const Values bounds = evaluate_all(std::span(node.children).subspan(1));
    return get_slice(object, bounds[0], bounds[1], bounds[2]);
  }

  Value evaluate_concatenation(const Node& node) {
    std::string result;
    for (const Value& part : evaluate_all(node.children)) append(result, to_string(part).text());
    return Value::string(std::move(result));
  }

  Value evaluate_comparison(const Node& node, Value left) {
    for (const Node& next : std::span(node.children).subspan(1)) {
      Value right = evaluate(next[0]);
      if (!apply(next.op, left, right).truthy()) return Value::boolean(false);
      left = std::move(right);
    }
    return Value::boolean(true);
  }

  Value evaluate_capture(const Node& block) {
    const Entered entered(*this, block, top());
    captured_ = captured_text(block[0]);
    return flow_ == Flow::normal ? evaluate(block[1]) : Value();
  }

  // Calls

  Arguments evaluate_arguments(const Node& node) {
    Arguments arguments;
    const auto add_keyword = [&](const Value& name, const Value& value) {
      if (find_entry(arguments.keywords, name) != nullptr) {
        throw InputError("the argument '{}' is given twice", abridged(name.text()));
      }
      set_entry(arguments.keywords, name.substring(name.text()), value);
    };
    for (const Node& argument : std::span(node.children).subspan(1)) {
      const Value value = evaluate(argument.kind == keyword ? argument[0] : argument);
      if (argument.kind != keyword) {
        arguments.positional.push_back(value);
      } else if (argument.text == "*") {
        const Value all = value.iterated();
        for (const Value& element : all.elements()) arguments.positional.push_back(element);
      } else if (argument.text == "**") {
        if (!value.is(Type::dict)) value.refuse("unpacked with '**'");
        const auto entries = value.elements();
        for (size_t i = 0; i < entries.size(); i += 2) add_keyword(entries[i], entries[i + 1]);
      } else {
        add_keyword(Value::borrowed(argument.text), value);
      }
    }
    return arguments;
  }

  Value invoke(const Value& callee, Arguments arguments) {
    if (callee.is(Type::macro)) return call_macro(callee, arguments);
    if (!callee.is(Type::function)) callee.refuse("called");
    const std::string_view name = callee.elements()[0].text();
    if (callee.elements().size() == 1) return call_function(name, arguments);
    const Value& self = callee.elements()[1];
    if (self.is(Type::loop)) return call_loop(loop_of(self), name, arguments);
    return (*find_method(self.type(), name))(self, std::move(arguments));
  }

  Value call_function(std::string_view name, const Arguments& arguments) {
    if (name == "range") return make_range(arguments);
    if (name == "dict") return Value::container(Type::dict, make_entries(arguments));
    if (name == "strftime_now") return format_time(*now_, arguments);
    if (name == "raise_exception") {
      const Value* message = find_entry(arguments.keywords, Value::borrowed("message"));
      throw InputError(std::string(to_string(message != nullptr ? *message : arguments[0]).text()));
    }
    if (name != "namespace") throw InputError("the function '{}' is not supported", name);
    const Values entries = make_entries(arguments);
    Values& attributes = namespaces_.emplace_back();
    attributes.reserve(entries.size());
    for (size_t i = 0; i < entries.size(); i += 2) {
      set_attribute(attributes, entries[i], entries[i + 1]);
    }
    return Value::handle(Type::namespace_, std::ssize(namespaces_) - 1, &attributes);
  }

  static Value call_loop(Loop& loop, std::string_view name, const Arguments& arguments) {
    const Values& values = arguments.positional;
    if (!arguments.keywords.empty() || (name == "cycle" && values.empty())) {
      throw InputError("loop.{} takes positional arguments", name);
    }
    if (name == "cycle") return values[loop.index % values.size()];
    const Value before = std::exchange(loop.last_changed, Value::container(Type::tuple, values));
    return Value::boolean(!equal(before, loop.last_changed));
  }

  Value call_macro(const Value& callee, const Arguments& arguments) {
    const Node& definition = (*static_cast<const Node*>(callee.address()))[0];
    const Entered entered(*this, definition, frame_of(callee));
    const std::vector<Node>& parameters = definition[0].children;
    const std::vector<Node>& defaults = definition[1].children;
    pass_arguments(definition, arguments);
    for (size_t i = parameters.size() - defaults.size(), k = 0; k < defaults.size(); ++i, ++k) {
      const bool given =
          i < arguments.positional.size() ||
          find_entry(arguments.keywords, Value::borrowed(parameters[i].text)) != nullptr;
      if (!given) assign(parameters[i], evaluate(defaults[k]));
    }
    return captured_text(definition[2]);
  }

  /// Fills the parameters of the macro whose frame is on top.
  void pass_arguments(const Node& definition, const Arguments& arguments) {
    const auto count = std::ssize(definition[0].children);
    Values positional = arguments.positional;
    Values keywords = arguments.keywords;
    for (int i = 0; i < std::ssize(definition.variables); ++i) {
      const Variable& variable = definition.variables[i];
      if (variable.start != Variable::Start::parameter) break;
      if (i < count && i < std::ssize(positional)) {
        at({0, i}) = positional[i];
      } else if (i >= count && variable.name == "kwargs") {
        at({0, i}) = Value::container(Type::dict, std::exchange(keywords, {}));
      } else if (i >= count && variable.name == "varargs") {
        const auto extra = positional.begin() + std::min(count, std::ssize(positional));
        at({0, i}) = Value::container(Type::tuple, {extra, positional.end()});
        positional.clear();
      } else if (const Value* found = find_entry(keywords, Value::borrowed(variable.name))) {
        if (i < count || !found->is(Type::none)) at({0, i}) = *found;
        const auto value = keywords.begin() + (found - keywords.data());
        keywords.erase(value - 1, value + 1);
      }
    }
    if (!keywords.empty()) {
      throw InputError("the macro '{}' cannot take the argument '{}'", definition.text,
                       abridged(keywords[0].text()));
    }
    if (std::ssize(positional) > count) {
      throw InputError("the macro '{}' takes at most {} arguments", definition.text, count);
    }
  }

  std::optional<std::tm> now_;
  Values globals_;
  Values slots_;
  std::vector<Frame> frames_;
  std::deque<Values, Metered<Values>> namespaces_;
  std::vector<Generation, Metered<Generation>> generations_;
  std::string output_;
  size_t committed_ = SIZE_MAX;  ///< Where the outermost capture starts in `output_`.
  Value captured_;               ///< The text of a `capture`, on its way to its filters.
  Flow flow_ = Flow::normal;
  uint32_t serial_ = 0;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

Template::Template(std::string_view source) {
  auto program = std::make_shared<Program>();
  program->root = parse(tokenize(source));
  resolve(*program);
  program_ = std::move(program);
}

Rendering Template::render(const nlohmann::ordered_json& variables,
                           const std::optional<std::tm>& now) const {
  budget = {.allowed_steps = base_steps};
  return Interpreter(now).run(*program_, variables);
}

}  // namespace troupe::lm::jinja
