#include <array>
#include <csignal>
#include <sstream>

#include <gmock/gmock.h>
#include <httplib.h>

#include "cli.hpp"
#include "troupe/lm/text_format.hpp"

namespace troupe::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;

class Serve : public testing::Test {
 protected:
  static constexpr auto chat = "/v1/chat/completions";
  static constexpr auto completions = "/v1/completions";

  Serve() { std::filesystem::copy(reference("qwen2"), model.path()); }

  void start(const std::string& flags, const Words& more = {}) {
    Words arguments = words("serve --listen 127.0.0.1:0 --name tiny " + flags, more);
    arguments.insert(arguments.end(), {"--model", model.path()});
    const Process& process = server.emplace(troupe_program(), arguments);
    ASSERT_TRUE(eventually([&] { return process.err().find("/v1,") != std::string::npos; }))
        << process.err();
    const std::string line = process.err();
    const size_t begin = line.find(" at http") + 4;
    url = line.substr(begin, line.find("/v1,") - begin);
  }

  Words tls_flags() const {
    EXPECT_EQ(run_troupe({"keygen", model / "keys"}).status, 0);
    return {"--tls-cert", model / "keys/certificate.pem", "--tls-key", model / "keys/key.pem"};
  }

  httplib::Client client() const {
    httplib::Client made(url);
    made.set_read_timeout(100);
    made.enable_server_certificate_verification(false);
    return made;
  }

  httplib::Response post(const char* route, const std::string& body,
                         const httplib::Headers& headers = {}) const {
    const httplib::Result result = client().Post(route, headers, body, "application/json");
    return result ? *result : httplib::Response();
  }

  json answer(const char* route, const json& body) const {
    const httplib::Response response = post(route, body.dump());
    EXPECT_EQ(response.status, 200) << response.body;
    return json::parse(response.body);
  }

  int64_t sequences() const { return json::parse(client().Get("/health")->body).at("sequences"); }

  TempDir model;
  std::optional<Process> server;
  std::string url;
  json question =
      json::parse(R"({"messages": [{"role": "user", "content": "Who marked the chart?"}],
                                  "seed": 3, "max_tokens": 20})");
};

TEST_F(Serve, AnswersAsGenerateDoesWholeOrStreamed) {
  start("--stages 2");
  const json expected =
      troupe_json(words("generate --chat --json --seed 3 --max-tokens 20",
                        {"--model", model.path(), "--prompt", "Who marked the chart?"}));
  const json whole = answer(chat, question);
  EXPECT_EQ(whole.at("choices").at(0).at("message").at("content"), expected.at("text"));
  EXPECT_EQ(whole.at("choices").at(0).at("finish_reason"), expected.at("finish_reason"));
  EXPECT_EQ(whole.at("usage").at("completion_tokens"), expected.at("ids").size());

  question.update({{"stream", true}, {"stream_options", {{"include_usage", true}}}});
  std::istringstream events(post(chat, question.dump()).body);
  std::string text;
  json last;
  for (std::string line; std::getline(events, line) && line != "data: [DONE]";) {
    if (line.empty()) continue;
    last = json::parse(line.substr(6));
    for (const json& choice : last.at("choices")) text += choice.at("delta").value("content", "");
  }
  EXPECT_TRUE(events.good());
  EXPECT_EQ(json(text), expected.at("text"));
  EXPECT_EQ(last.at("usage").at("total_tokens"), whole.at("usage").at("total_tokens"));
  EXPECT_EQ(last.at("usage").at("prompt_tokens_details").at("cached_tokens"), 32);
  EXPECT_EQ(json::parse(client().Get("/v1/models")->body).at("data").at(0).at("id"), "tiny");
}

TEST_F(Serve, EndsBeforeAStopStringThatSpansTokens) {
  start("--stages 1");
  // Only the letters x and y can be drawn.
  const lm::Tokenizer tokenizer = lm::TextFormat::read(model.path()).tokenizer;
  json call{{"prompt", {"a", "b"}}, {"seed", 1}, {"temperature", 2}, {"max_tokens", 60}, {"n", 2}};
  for (const char* letter : {"x", "y"}) {
    call["logit_bias"][std::to_string(tokenizer.encode(letter).at(0))] = 100;
  }
  const json whole = answer(completions, call).at("choices");
  ASSERT_EQ(whole.size(), 4);
  EXPECT_NE(whole[0].at("text"), whole[1].at("text"));
  call["stop"] = {"xyx", "yxxq"};
  const json stopped = answer(completions, call).at("choices");
  for (size_t i = 0; i < whole.size(); ++i) {
    const std::string text = whole[i].at("text");
    EXPECT_EQ(stopped[i].at("text"), json(text.substr(0, text.find("xyx"))));
    EXPECT_EQ(stopped[i].at("finish_reason"), "stop");
  }
}

TEST_F(Serve, NodesJoinAndLeaveWithoutChangingAnAnswer) {
  std::array nodes{start_troupe({"node"}), start_troupe({"node"}), start_troupe({"node"})};
  const auto list = [&](int second) {
    write_file(model / "nodes",
               fmt::format("{}\n{}\n", nodes[0].address(), nodes.at(second).address()));
  };
  list(1);
  start("", {"--nodes-file", model / "nodes"});
  const json expected = answer(chat, question).at("choices");
  const auto answer_until = [&](const auto& is_done) {
    return eventually([&] {
      EXPECT_EQ(answer(chat, question).at("choices"), expected);
      return is_done();
    });
  };
  nodes[1].signal(SIGTERM);
  ASSERT_TRUE(answer_until([&] { return !is_running(nodes[1].pid()); })) << server->err();
  list(2);
  EXPECT_TRUE(answer_until([&] {
    return server->err().find("2 nodes can share them now") != std::string::npos;
  })) << server->err();
  EXPECT_EQ(answer(chat, question).at("choices"), expected);
}

TEST_F(Serve, BadCallsGetOpenAisErrors) {
  start("--queue 1 --sequences 2");
  const auto refused = [&](const char* route, const std::string& body, int status,
                           const char* cause) {
    const httplib::Response response = post(route, body);
    EXPECT_EQ(response.status, status) << body.substr(0, 80);
    EXPECT_THAT(json::parse(response.body).at("error").at("message"), HasSubstr(cause));
  };
  refused(chat, "{\"messages\": \xff", 400, "not valid JSON");
  refused(chat, std::string(50'000, '['), 400, "nests more than 32");
  refused(chat, "{}", 400, "messages is missing");
  refused(chat, R"({"messages": [{"role": "user", "content": 4}]})", 400, "messages[0].content");
  refused(completions, R"({"prompt": "a", "temperature": "hot"})", 400, "a number from 0 to 2");
  refused(completions, R"({"prompt": "a", "max_tokens": 1e99})", 400, "max_tokens");
  refused(completions, R"({"prompt": "a", "tools": [{}]})", 400, "does not support tools");
  refused(completions, R"({"prompt": "a", "logit_bias": {"9999": 1}})", 400, "logit_bias");
  json biased{{"prompt", "a"}};
  for (int id = 0; id <= 1024; ++id) biased["logit_bias"][std::to_string(id)] = 1;
  refused(completions, biased.dump(), 400, "up to 1024 token ids");
  refused(completions, R"({"prompt": "a", "n": 4})", 400, "places for 3");
  refused(completions, R"({"prompt": [9999]})", 400, "vocabulary");
  refused(completions, json{{"prompt", std::string(400, '~')}}.dump(), 400, "at most 160");
  refused(completions, std::string((4 << 20) + 1, ' '), 413, "over 4 MiB");
  refused("/v1/embeddings", "", 404, "there is no /v1/embeddings");
  refused("/v1/models", "", 405, "takes GET");

  httplib::Client compressing = client();
  compressing.set_compress(true);
  EXPECT_EQ(compressing.Post(chat, std::string(5 << 20, ' '), "application/json")->status, 413);
  EXPECT_EQ(answer(chat, question).at("object"), "chat.completion");
}

class ServeOver : public Serve, public testing::WithParamInterface<std::string> {};

INSTANTIATE_TEST_SUITE_P(Scheme, ServeOver, testing::Values("http", "https"),
                         [](const auto& test) { return test.param; });

TEST_P(ServeOver, FullQueueAnswers429UntilItsClientsLeave) {
  // Its texts would go on for minutes.
  patch_json(model / "config.json", {{"max_position_embeddings", 1'000'000}});
  start("--sequences 1 --queue 1 --threads 1", GetParam() == "https" ? tls_flags() : Words());
  json endless{{"prompt", "a"}, {"max_tokens", 900'000}, {"n", 2}};
  for (int64_t id = 500; id < 509; ++id) endless["logit_bias"][std::to_string(id)] = -100;
  for (const bool streams : {true, false}) {
    endless["stream"] = streams;
    httplib::Request request;
    request.method = "POST";
    request.path = completions;
    request.body = endless.dump();
    request.response_handler = [&](const httplib::Response&) {
      const httplib::Response refused = post(chat, question.dump());
      EXPECT_EQ(refused.status, 429);
      EXPECT_TRUE(refused.has_header("Retry-After"));
      return false;  // Hangs up.
    };
    EXPECT_EQ(client().send(request).error(), httplib::Error::Canceled);
    EXPECT_TRUE(eventually([&] { return sequences() == 0; }));
  }
  EXPECT_EQ(post(chat, question.dump()).status, 200);
}

TEST_F(Serve, WithoutAKeyItIsClosedToOtherMachinesAndToWebPages) {
  write_file(model / "key", "secret");
  for (const bool has_key : {false, true}) {
    Words arguments{"serve", "--model", model.path(), "--listen", "0.0.0.0:0"};
    if (has_key) arguments.insert(arguments.end(), {"--api-key-file", model / "key"});
    expect_one_line(arguments, 2, "needs --api-key-file, --tls-cert and --tls-key");
  }
  start("--stages 1");
  expect_one_line({"serve", "--model", model.path(), "--listen", url.substr(7)}, 2, "in use");
  EXPECT_EQ(post(chat, "{}", {{"Origin", "https://example.org"}}).status, 403);
  EXPECT_EQ(post(chat, "{}", {{"Host", "localhost.example.org:8000"}}).status, 403);
  EXPECT_EQ(post(chat, question.dump(), {{"Origin", "http://localhost:3000"}}).status, 200);
}

TEST_F(Serve, WithAKeyAndTlsItAnswersOnlyThatKey) {
  write_file(model / "key", "\uFEFFsecret\r\n");
  Words flags = tls_flags();
  flags.insert(flags.end(), {"--api-key-file", model / "key"});
  start("--stages 1", flags);
  EXPECT_THAT(url, testing::StartsWith("https://"));
  EXPECT_EQ(client().Get("/v1/models")->status, 401);
  for (const char* wrong : {"Bearer secreT", "Bearer secrets", "secret"}) {
    EXPECT_EQ(client().Get("/health", {{"Authorization", wrong}})->status, 401) << wrong;
  }
  EXPECT_EQ(post(chat, question.dump(), {{"Authorization", "Bearer secret"}}).status, 200);
}

}  // namespace
}  // namespace troupe::test
