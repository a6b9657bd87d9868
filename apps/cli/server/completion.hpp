#pragma once

#include <nlohmann/json.hpp>

#include "generation/reply.hpp"
#include "server/call.hpp"
#include "troupe/lm/generation_service.hpp"

namespace troupe::cli {

/// The answer to one call, in OpenAI's format, as it is drawn. Destroying it frees its places.
class Completion {
 public:
  /// Throws what `GenerationService::submit` does.
  Completion(Call call, lm::GenerationService& service, const lm::Tokenizer& tokenizer,
             std::string model_name);

  /// Waits for more tokens, and throws what has made their drawing fail.
  void advance(std::chrono::milliseconds longest);
  bool is_finished() const;
  bool streams() const { return call_.streams; }
  /// What is ready to send since the last call: server-sent events, or at the end the whole body.
  std::string take_output() { return std::exchange(output_, {}); }

 private:
  using Json = nlohmann::ordered_json;

  bool is_chat() const { return call_.endpoint == Endpoint::chat; }
  void take(const lm::Update& update);
  void finish();
  Json envelope(Json choices) const;
  /// `content` is a whole message or a part of one, of which a plain completion has only the text.
  Json choice(size_t index, Json content, const Json& finish_reason) const;
  Json usage() const;
  void add_event(const Json& chunk) { output_ += "data: " + chunk.dump() + "\n\n"; }
  void add_delta(size_t index, Json content, const Json& finish_reason = nullptr);

  Call call_;
  std::string id_, model_name_;
  int64_t created_;
  std::vector<Reply> replies_;
  std::vector<int64_t> reused_;
  std::unique_ptr<lm::GenerationService::Ticket> ticket_;
  std::string output_;
};

}  // namespace troupe::cli
