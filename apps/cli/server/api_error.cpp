#include "server/api_error.hpp"

#include <nlohmann/json.hpp>

#include "troupe/lm/generation_service.hpp"

namespace troupe::cli {

ApiError ApiError::current() try { throw; } catch (const ApiError& error) {
  return error;
} catch (const lm::QueueFull& error) {
  return {{429, "queue_full"}, error.what()};
} catch (const InputError& error) {
  return {{400}, error.what()};
} catch (...) {
  return {{500}, current_error()};
}

std::string ApiError::json() const {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const char* type = status() == 429 ? "rate_limit_error" : "invalid_request_error";
  const Json error{{"message", what()},
                   {"type", status() >= 500 ? "server_error" : type},
                   {"param", or_null(details_->param)},
                   {"code", or_null(details_->code)}};
  return Json{{"error", error}}.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace troupe::cli
