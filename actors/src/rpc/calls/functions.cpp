#include "rpc/calls/functions.hpp"

#include <algorithm>

#include "rpc/calls/runtime.hpp"
#include "troupe/actors/registry.hpp"

namespace troupe::rpc {
namespace {

constexpr std::string_view built_in_prefix = "troupe.";

struct FunctionTables {
  Registry<Callable> users{"function"};
  Registry<Callable> built_in{"built-in function"};
  std::mutex mutex;
  std::map<const void*, std::string> names;

  void name(const void* key, const std::string& name) {
    const std::scoped_lock lock(mutex);
    if (key != nullptr) names.emplace(key, name);
  }
};

FunctionTables& function_tables() {
  static auto* const tables = new FunctionTables;  // Calls may still run while the process exits.
  return *tables;
}

List bind_arguments(const detail::Function& function, List values, Dict named) {
  if (function.is_variadic_for != nullptr && named.empty() && !values.empty() &&
      function.is_variadic_for(values.front())) {
    return values;
  }
  const Parameters& parameters = function.parameters;
  const size_t given = values.size();
  for (const auto& [name, value] : named) {
    const auto parameter = std::ranges::find(parameters, name, &Parameter::name);
    if (parameter == parameters.end()) throw TypeError("it has no parameter called '{}'", name);
    if (std::cmp_less(parameter - parameters.begin(), given)) {
      throw TypeError("the argument '{}' is given twice", name);
    }
  }
  if (given > function.arity || (given < function.arity && parameters.empty())) {
    throw TypeError("it takes {} arguments, but got {}", function.arity, given);
  }
  for (const Parameter& parameter :
       std::span(parameters).subspan(std::min(given, parameters.size()))) {
    auto entry = named.extract(parameter.name);
    if (!entry && !parameter.fallback) {
      throw TypeError("the argument '{}' is missing", parameter.name);
    }
    values.push_back(entry ? std::move(entry.mapped()) : Value(*parameter.fallback));
  }
  return values;
}

}  // namespace

void detail::add_function(const std::string& name, const void* key, Function function) {
  if (name.starts_with(built_in_prefix)) {
    throw Error("the function '{}' cannot be registered: '{}' is reserved", name, built_in_prefix);
  }
  if (!function.parameters.empty() && function.parameters.size() != function.arity) {
    throw Error("the function '{}' has {} parameters, but is registered with {} names", name,
                function.arity, function.parameters.size());
  }
  function_tables().users.add(name, {std::move(function)});
  function_tables().name(key, name);
}

void add_built_in(const std::string& name, const void* key, detail::Function function, RunsOn place,
                  bool returns_constants) {
  const std::string full_name = std::string(built_in_prefix) + name;
  function_tables().built_in.add_built_in(full_name,
                                          {std::move(function), place, returns_constants});
  function_tables().name(key, full_name);
}

const Callable& find_callable(const std::string& name) {
  const FunctionTables& tables = function_tables();
  const Callable* found = tables.users.find_if_any(name);
  if (found == nullptr) found = tables.built_in.find_if_any(name);
  if (found == nullptr) found = tables.built_in.find_if_any(std::string(built_in_prefix) + name);
  if (found == nullptr) throw InputError("no function is registered as '{}'", name);
  return *found;
}

const std::string& detail::name_of(const void* key, const std::type_info& what) {
  FunctionTables& tables = function_tables();
  {
    const std::scoped_lock lock(tables.mutex);
    if (const auto found = tables.names.find(key); found != tables.names.end())
      return found->second;
  }
  // Throws before `init`, when the built-in functions are missing too; that is the better error.
  runtime();
  throw InputError("this {} is not registered; register it at the start of main",
                   type_name(what.name()));
}

AnyFuture invoke(const Callable& callable, List positional, Dict named, bool rehearsal) {
  const detail::Function& function = callable.function;
  return function.invoke({function.parameters,
                          bind_arguments(function, std::move(positional), std::move(named)),
                          rehearsal});
}

void detail::Arguments::blame(size_t index) const {
  if (parameters_->empty()) throw TypeError("argument {}: {}", index + 1, current_error());
  throw TypeError("the argument '{}': {}", (*parameters_)[index].name, current_error());
}

}  // namespace troupe::rpc
