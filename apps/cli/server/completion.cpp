#include "server/completion.hpp"

#include <algorithm>
#include <ctime>
#include <random>

namespace troupe::cli {

Completion::Completion(Call call, lm::GenerationService& service, const lm::Tokenizer& tokenizer,
                       std::string model_name)
    : call_(std::move(call)),
      model_name_(std::move(model_name)),
      created_(std::time(nullptr)),
      replies_(call_.requests.size(), Reply(tokenizer, is_chat(), call_.stop_strings)),
      reused_(call_.requests.size()),
      ticket_(service.submit(call_.requests)) {
  std::random_device random;
  id_ = fmt::format("{}-{:08x}{:08x}{:08x}", is_chat() ? "chatcmpl" : "cmpl", random(), random(),
                    random());
  for (size_t i = 0; streams() && is_chat() && i < replies_.size(); ++i) {
    add_delta(i, {{"role", "assistant"}, {"content", ""}});
  }
}

bool Completion::is_finished() const { return std::ranges::all_of(replies_, &Reply::is_finished); }

void Completion::advance(std::chrono::milliseconds longest) {
  if (is_finished()) return;
  for (const lm::Update& update : ticket_->wait(longest)) take(update);
  if (is_finished()) finish();
}

void Completion::take(const lm::Update& update) {
  const size_t index = update.sequence;
  Reply& reply = replies_.at(index);
  if (reply.is_finished()) return;
  reused_[index] = update.reused;
  const std::string piece = reply.add(update);
  if (streams() && !piece.empty()) add_delta(index, {{"content", piece}});
  if (!reply.is_finished()) return;
  ticket_->cancel(index);  // The generator knows nothing of stop strings.
  if (streams()) add_delta(index, Json::object(), reply.finish_reason());
}

void Completion::finish() {
  Json choices = Json::array();
  for (size_t i = 0; !streams() && i < replies_.size(); ++i) {
    choices.push_back(choice(i, {{"role", "assistant"}, {"content", replies_[i].text()}},
                             replies_[i].finish_reason()));
  }
  Json body = envelope(std::move(choices));
  body["usage"] = usage();
  if (!streams()) {
    output_ = body.dump();
    return;
  }
  if (call_.streams_usage) add_event(body);
  output_ += "data: [DONE]\n\n";
}

Completion::Json Completion::envelope(Json choices) const {
  const char* of_chat = streams() ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", is_chat() ? of_chat : "text_completion"},
          {"created", created_},
          {"model", model_name_},
          {"choices", std::move(choices)}};
}

Completion::Json Completion::choice(size_t index, Json content, const Json& finish_reason) const {
  Json result{{"index", index}};
  if (is_chat()) {
    result[streams() ? "delta" : "message"] = std::move(content);
  } else {
    result["text"] = content.value("content", "");
  }
  result["logprobs"] = nullptr;
  result["finish_reason"] = finish_reason;
  return result;
}

void Completion::add_delta(size_t index, Json content, const Json& finish_reason) {
  add_event(envelope(Json::array({choice(index, std::move(content), finish_reason)})));
}

// A prompt counts once, however many choices it has.
Completion::Json Completion::usage() const {
  int64_t prompt = 0;
  int64_t reused = 0;
  int64_t drawn = 0;
  for (size_t i = 0; i < replies_.size(); i += call_.choices_per_prompt) {
    prompt += std::ssize(call_.requests[i].prompt);
    reused += reused_[i];
  }
  for (const Reply& reply : replies_) drawn += std::ssize(reply.ids());
  return {{"prompt_tokens", prompt},
          {"completion_tokens", drawn},
          {"total_tokens", prompt + drawn},
          {"prompt_tokens_details", {{"cached_tokens", reused}}}};
}

}  // namespace troupe::cli
