#pragma once

// What a worker can be asked to run.

#include <string>

#include "troupe/actors/rpc/function.hpp"

namespace troupe::rpc {

enum class RunsOn : uint8_t {
  executor,
  agent,  ///< At once and in the order of arrival, so it must be short and never block.
};

struct Callable {
  detail::Function function;
  RunsOn place = RunsOn::executor;
  bool returns_constants = false;  ///< Its result's tensors never change, and so need no copy.
};

/// A user's function hides a built-in function of the same name, except in typed calls.
void add_built_in(const std::string& name, const void* key, detail::Function function,
                  RunsOn place = RunsOn::executor, bool returns_constants = false);

/// Adds a built-in function that runs on the agent.
template <class F>
void add_agent_function(const std::string& name, F function) {
  add_built_in(name, nullptr, detail::make_function(std::move(function)), RunsOn::agent);
}

/// Throws an `InputError` if no function has that name.
const Callable& find_callable(const std::string& name);

/// Matches the arguments to the parameters, or throws a `TypeError`, and calls the function.
AnyFuture invoke(const Callable& callable, List positional, Dict named, bool rehearsal = false);

// Each part of RPC adds its built-in functions with one of these.
void add_operations();
void add_reference_functions();
void add_backward_functions();
void add_optimizer_functions();
void add_broadcast_functions();
void add_actor_functions();
void add_directory_functions();
void add_group_functions();

}  // namespace troupe::rpc
