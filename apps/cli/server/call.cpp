#include "server/call.hpp"

#include <charconv>
#include <random>

#include "server/api_error.hpp"
#include "troupe/lm/settings.hpp"

namespace troupe::cli {
namespace {

using lm::Json;

constexpr size_t most_biases = 1024;
constexpr int64_t most_choices = 128;
constexpr size_t most_messages = 2000;
constexpr size_t most_stop_strings = 16;
constexpr size_t most_stop_bytes = 1024;
constexpr int64_t usual_completion_tokens = 16;

[[noreturn]] void refuse_param(const std::string& param, const Json& value,
                               std::string_view wanted) {
  throw ApiError({400, "invalid_value", param},
                 fmt::format("{} is {}, but must be {}", param,
                             value.is_null() ? "missing" : lm::excerpt(value), wanted));
}

Json parse_body(const std::string& text) try {
  return lm::parse_object(text);
} catch (const InputError& error) {
  throw InputError("the body: {}", error.what());
}

/// Empty if the parameter is absent or null.
template <class T>
std::optional<T> number_param(const Json& body, const std::string& param, T low, T high) {
  const Json& value = lm::member(body, param);
  if (value.is_null()) return std::nullopt;
  const bool fits = (std::integral<T> ? value.is_number_integer() : value.is_number()) &&
                    value.get<T>() >= low && value.get<T>() <= high;
  if (fits) return value.get<T>();
  refuse_param(
      param, value,
      fmt::format("{} from {} to {}", std::integral<T> ? "an integer" : "a number", low, high));
}

bool flag_param(const Json& body, const std::string& param) {
  const Json& value = lm::member(body, param);
  if (!value.is_null() && !value.is_boolean()) refuse_param(param, value, "true or false");
  return value == true;
}

/// Ignoring one of these would give a client another answer than it has asked for.
void refuse_unsupported_params(const Json& body) {
  static const std::map<std::string, Json> harmless_values{
      {"audio", nullptr},
      {"best_of", 1},
      {"echo", false},
      {"functions", Json::array()},
      {"logprobs", false},
      {"modalities", Json::array({"text"})},
      {"response_format", Json::object({{"type", "text"}})},
      {"suffix", ""},
      {"tools", Json::array()},
      {"top_logprobs", 0},
      {"web_search_options", nullptr},
  };
  for (const auto& [param, harmless] : harmless_values) {
    const Json& value = lm::member(body, param);
    if (value.is_null() || value == harmless) continue;
    throw ApiError({400, "unsupported_parameter", param},
                   fmt::format("this server does not support {}; leave it out", param));
  }
}

std::string content_param(const Json& content, const std::string& param) {
  if (content.is_string()) return content;
  if (!content.is_array()) refuse_param(param, content, "a string, or a list of text parts");
  std::string text;
  for (const Json& part : content) {
    if (lm::member(part, "type") != "text" || !lm::member(part, "text").is_string()) {
      refuse_param(param, part, "a text part");
    }
    text += part.at("text").get_ref<const std::string&>();
  }
  return text;
}

lm::Ids chat_prompt_param(const Json& body, const TextModel& model) {
  const Json& given = lm::member(body, "messages");
  if (!given.is_array() || given.empty() || given.size() > most_messages) {
    refuse_param("messages", given, fmt::format("a list of 1 to {} messages", most_messages));
  }
  std::vector<lm::Message> messages;
  messages.reserve(given.size());
  for (const Json& message : given) {
    const std::string param = fmt::format("messages[{}]", messages.size());
    const Json& role = lm::member(message, "role");
    if (role != "system" && role != "developer" && role != "user" && role != "assistant") {
      refuse_param(param + ".role", role, "system, developer, user or assistant");
    }
    if (const Json& calls = lm::member(message, "tool_calls"); !calls.empty()) {
      refuse_param(param + ".tool_calls", calls, "left out");
    }
    messages.push_back({role == "developer" ? "system" : role.get<std::string>(),
                        content_param(lm::member(message, "content"), param + ".content")});
  }
  const Json& variables = lm::member(body, "chat_template_kwargs");
  if (variables.is_null()) return model.chat_prompt(messages);
  if (!variables.is_object()) refuse_param("chat_template_kwargs", variables, "an object");
  return model.chat_prompt(messages, variables.dump());
}

std::vector<lm::Ids> text_prompts_param(const Json& body, const TextModel& model) {
  const Json& given = lm::member(body, "prompt");
  const auto is_ids = [](const Json& list) {
    return list.is_array() && std::ranges::all_of(list, &Json::is_number_integer);
  };
  const auto encode_one = [&](const Json& prompt) {
    if (prompt.is_string()) return model.text_prompt(prompt.get_ref<const std::string&>());
    if (!is_ids(prompt))
      refuse_param("prompt", given, "a string or token ids, or a list of either");
    return prompt.get<lm::Ids>();
  };
  if (!given.is_array() || is_ids(given)) return {encode_one(given)};
  if (std::ssize(given) > most_choices) {
    refuse_param("prompt", given, fmt::format("at most {} prompts", most_choices));
  }
  std::vector<lm::Ids> prompts;
  std::ranges::transform(given, std::back_inserter(prompts), encode_one);
  return prompts;
}

std::vector<std::string> stop_param(const Json& body) {
  const Json& given = lm::member(body, "stop");
  if (given.is_null()) return {};
  const Json list = given.is_array() ? given : Json::array({given});
  const auto fits = [](const Json& stop) {
    return stop.is_string() && stop.get_ref<const std::string&>().size() <= most_stop_bytes;
  };
  if (list.size() > most_stop_strings || !std::ranges::all_of(list, fits)) {
    refuse_param(
        "stop", given,
        fmt::format("at most {} strings of up to {} bytes", most_stop_strings, most_stop_bytes));
  }
  std::vector<std::string> stops = list;
  std::erase(stops, "");
  return stops;
}

std::map<int64_t, double> logit_bias_param(const Json& body) {
  const Json& given = lm::member(body, "logit_bias");
  const auto wanted =
      fmt::format("an object that gives numbers for up to {} token ids", most_biases);
  if ((!given.is_null() && !given.is_object()) || given.size() > most_biases)
    refuse_param("logit_bias", given, wanted);
  std::map<int64_t, double> biases;
  for (const auto& [key, bias] : given.items()) {
    int64_t id = 0;
    const auto [rest, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    if (error != std::errc() || rest != key.data() + key.size() || !bias.is_number()) {
      refuse_param("logit_bias", given, wanted);
    }
    biases[id] = bias;
  }
  return biases;
}

SamplingFlags sampling_params(const Json& body, SamplingFlags flags) {
  const auto take = [&]<class T>(std::optional<T>& flag, const char* param, auto low, auto high) {
    if (const std::optional<T> given = number_param<T>(body, param, low, high)) flag = given;
  };
  take(flags.max_tokens, "max_tokens", 0, INT32_MAX);
  take(flags.max_tokens, "max_completion_tokens", 0, INT32_MAX);
  take(flags.temperature, "temperature", 0, 2);
  take(flags.top_p, "top_p", 0, 1);
  take(flags.top_k, "top_k", 0, INT32_MAX);
  take(flags.min_p, "min_p", 0, 1);
  take(flags.repetition_penalty, "repetition_penalty", 1e-6, 1e6);
  take(flags.seed, "seed", INT64_MIN, INT64_MAX);
  if (std::random_device random; !flags.seed) {
    flags.seed = std::uniform_int_distribution<int64_t>()(random);
  }
  return flags;
}

}  // namespace

Call Call::parse(Endpoint endpoint, const std::string& body, const TextModel& model,
                 const SamplingFlags& defaults, int64_t context) {
  const Json params = parse_body(body);
  refuse_unsupported_params(params);
  const bool is_chat = endpoint == Endpoint::chat;
  Call call{.endpoint = endpoint,
            .choices_per_prompt = number_param<int64_t>(params, "n", 1, most_choices).value_or(1),
            .stop_strings = stop_param(params),
            .streams = flag_param(params, "stream"),
            .streams_usage = flag_param(lm::member(params, "stream_options"), "include_usage")};
  const SamplingFlags sampling = sampling_params(params, defaults);
  const std::vector<lm::Ids> prompts = is_chat ? std::vector(1, chat_prompt_param(params, model))
                                               : text_prompts_param(params, model);
  if (std::ssize(prompts) * call.choices_per_prompt > most_choices) {
    throw InputError("a call may ask for {} choices at most, over all its prompts", most_choices);
  }
  for (const lm::Ids& prompt : prompts) {
    if (std::ssize(prompt) > context) {
      throw ApiError({400, "context_length_exceeded", is_chat ? "messages" : "prompt"},
                     fmt::format("the prompt has {} tokens, and the context holds at most {}",
                                 prompt.size(), context));
    }
    lm::Request request =
        model.request(prompt, sampling, is_chat ? context : usual_completion_tokens);
    request.sampling.logit_bias = logit_bias_param(params);
    request.sampling.presence_penalty =
        number_param(params, "presence_penalty", -2., 2.).value_or(0);
    request.sampling.frequency_penalty =
        number_param(params, "frequency_penalty", -2., 2.).value_or(0);
    for (int64_t i = 0; i < call.choices_per_prompt; ++i, ++request.sampling.seed) {
      call.requests.push_back(request);
    }
  }
  return call;
}

}  // namespace troupe::cli
