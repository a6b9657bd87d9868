#include "rpc/protocol/failure.hpp"

#include <array>
#include <stdexcept>

#include <cxxabi.h>

#include "troupe/actors/rpc/value.hpp"

namespace troupe::rpc {
namespace {

template <class Base>
class Remote final : public Base, public RemoteError {
 public:
  explicit Remote(const Origin& origin)
      : Base(fmt::format("{}: {} threw {}: {}", origin.worker, origin.function, origin.type,
                         origin.text)),
        RemoteError(origin) {}

  const char* what() const noexcept override { return Base::what(); }
};

struct ErrorKind {
  bool (*includes)(const std::exception&);
  std::exception_ptr (*make)(const RemoteError::Origin&);
};

template <class... Es>
constexpr std::array<ErrorKind, sizeof...(Es)> kinds_of{ErrorKind{
    [](const std::exception& error) { return dynamic_cast<const Es*>(&error) != nullptr; },
    [](const RemoteError::Origin& origin) {
      return std::make_exception_ptr(Remote<Es>(origin));
    }}...};

/// Each class comes after its base. The first, `Error`, stands for any class that is not listed.
constexpr auto error_kinds =
    kinds_of<Error, InputError, ShapeError, TypeError, OutOfMemory, NodeError, TimeoutError,
             CancelledError, ActorError, std::range_error, std::overflow_error,
             std::underflow_error, std::logic_error, std::invalid_argument, std::domain_error,
             std::length_error, std::out_of_range>;

}  // namespace

Failure Failure::of(const std::exception_ptr& error, const std::string& worker,
                    const std::string& function) {
  constexpr size_t longest_text = 1 << 16;
  Failure failure;
  try {
    std::rethrow_exception(error);
  } catch (const RemoteError& remote) {
    failure.origin = remote.origin();
  } catch (...) {
    failure.origin = {worker, function,
                      detail::type_name(abi::__cxa_current_exception_type()->name()),
                      current_error().substr(0, longest_text)};
  }
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    for (size_t kind = 0; kind < error_kinds.size(); ++kind) {
      if (error_kinds[kind].includes(known)) failure.kind = static_cast<uint8_t>(kind);
    }
  } catch (...) {
    failure.kind = 0;
  }
  return failure;
}

std::exception_ptr Failure::to_exception() const {
  return error_kinds[kind < error_kinds.size() ? kind : 0].make(origin);
}

}  // namespace troupe::rpc
