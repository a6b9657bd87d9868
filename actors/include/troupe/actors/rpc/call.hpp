#pragma once

// Calling a function on a worker, this one included:
//
//     Tensor y = rpc::call<scale>("worker1", x, 3.0);                  // checked when compiled
//     Value y = rpc::call("worker1", "scale", {x}, {{"by", 3.0}});     // checked by the callee
//
// Every public tensor operation is registered already, under its own name. Arguments are passed by
// value. A call blocks while too many unanswered calls to that callee are in flight.
//
// Any thread may call, between `init` and `join`. A call throws, or its future fails with:
//
//     InputError      there is no such worker or function
//     TypeError       the arguments do not fit the function
//     NodeError       the callee is lost
//     TimeoutError    the time is up; the function runs on
//     RemoteError     what the function threw; see errors.hpp

#include <optional>
#include <string>
#include <variant>

#include "troupe/actors/rpc/function.hpp"
#include "troupe/actors/rpc/group.hpp"

namespace troupe::rpc {

/// A worker by name or rank, and perhaps how long to wait for it: `"worker1"`, `1` or `{1, 5s}`.
struct Callee {
  Callee(int rank, std::optional<Duration> timeout = {}) : worker(rank), timeout(timeout) {}
  Callee(std::string name, std::optional<Duration> timeout = {})
      : worker(std::move(name)), timeout(timeout) {}
  Callee(const char* name, std::optional<Duration> timeout = {})
      : Callee(std::string(name), timeout) {}
  Callee(const Worker& worker, std::optional<Duration> timeout = {})
      : Callee(worker.rank, timeout) {}

  std::variant<int, std::string> worker;
  std::optional<Duration> timeout;
};

/// Blocks, so in an actor that shares its thread it throws an `Error`.
Value call(const Callee& callee, const std::string& function, List arguments = {}, Dict named = {});

/// The arguments' tensors are copied before this returns, so the caller may go on changing them.
Future<Value> call_async(const Callee& callee, const std::string& function, List arguments = {},
                         Dict named = {});

namespace detail {

template <class Arg, class Param>
inline constexpr bool refers_to = false;
template <class T, class Param>
inline constexpr bool refers_to<Ref<T>, Param> = std::is_convertible_v<T&, const Param&>;

template <class Arg, class Param>
concept Fits = refers_to<Arg, Param> || (Sendable<Param> && std::convertible_to<const Arg&, Param>);

template <class Param, class Arg>
Value argument(const Arg& given) {
  if constexpr (refers_to<Arg, Param>) {
    return given;
  } else {
    return static_cast<Param>(given);
  }
}

template <class R, class... Params, class... Args>
  requires(sizeof...(Params) == sizeof...(Args)) && (Fits<Args, std::remove_cvref_t<Params>> && ...)
List arguments_for(Signature<R, Params...> /*signature*/, const Args&... given) {
  return {argument<std::remove_cvref_t<Params>>(given)...};
}

template <auto F>
const std::string& name_of() {
  return name_of(&function_key<F>, typeid(F));
}

}  // namespace detail

/// Whether `F` can be called with these arguments: each converts to its parameter, or is a `Ref` to
/// an object that does. No argument may be left out.
template <auto F, class... Args>
concept Takes = requires(const Args&... given) {
  detail::arguments_for(detail::SignatureOf<decltype(F)>(), given...);
};

/// What `F` returns, or what the future that it returns gives.
template <auto F>
using ResultOf = typename detail::SignatureOf<decltype(F)>::Result;

/// Whether `F` takes these arguments, and its result can be sent back.
template <auto F, class... Args>
concept Answers = Takes<F, Args...> && (std::is_void_v<ResultOf<F>> || Sendable<ResultOf<F>>);

template <auto F, class... Args>
  requires Answers<F, Args...>
ResultOf<F> call(const Callee& callee, const Args&... given) {
  [[maybe_unused]] const Value result = call(
      callee, detail::name_of<F>(), arguments_for(detail::SignatureOf<decltype(F)>(), given...));
  if constexpr (!std::is_void_v<ResultOf<F>>) return result.as<ResultOf<F>>();
}

template <auto F, class... Args>
  requires Answers<F, Args...>
Future<ResultOf<F>> call_async(const Callee& callee, const Args&... given) {
  return Future<ResultOf<F>>(call_async(
      callee, detail::name_of<F>(), arguments_for(detail::SignatureOf<decltype(F)>(), given...)));
}

}  // namespace troupe::rpc
