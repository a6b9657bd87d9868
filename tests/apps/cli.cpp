#include "cli.hpp"

#include <iterator>
#include <sstream>

#include <gmock/gmock.h>

#include "troupe/lm/models.hpp"
#include "unet_model.hpp"

namespace troupe::test {

Words words(const std::string& line, const Words& more) {
  std::istringstream stream(line);
  Words all(std::istream_iterator<std::string>(stream), {});
  all.insert(all.end(), more.begin(), more.end());
  return all;
}

std::filesystem::path troupe_program() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "troupe";
}

Process start_troupe(const Words& arguments) { return {troupe_program(), arguments}; }

Outcome run_troupe(const Words& arguments) {
  Process process = start_troupe(arguments);
  const int status = process.wait();
  return {status, process.out(), process.err()};
}

nlohmann::json troupe_json(const Words& arguments) {
  const Outcome outcome = run_troupe(arguments);
  if (outcome.status != 0) throw Error("status {}: {}", outcome.status, outcome.err);
  return outcome.out.empty() ? nlohmann::json() : nlohmann::json::parse(outcome.out);
}

void expect_one_line(const Words& arguments, int status, const std::string& cause) {
  const Outcome outcome = run_troupe(arguments);
  EXPECT_EQ(outcome.status, status) << outcome.err;
  EXPECT_THAT(outcome.err,
              testing::AllOf(testing::StartsWith("troupe: "), testing::HasSubstr(cause)));
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
  EXPECT_EQ(outcome.out, "");
}

nlohmann::json read_json(const std::filesystem::path& path) {
  return nlohmann::json::parse(read_file(path));
}

std::vector<nlohmann::json> read_json_lines(const std::filesystem::path& path) {
  std::vector<nlohmann::json> lines;
  std::istringstream stream(read_file(path));
  for (std::string line; std::getline(stream, line);) lines.push_back(nlohmann::json::parse(line));
  return lines;
}

std::filesystem::path reference(const std::string& name) {
  return source_dir() / "tests/reference" / name;
}

void patch_json(const std::filesystem::path& path, const nlohmann::json& changes) {
  nlohmann::json json = read_json(path);
  json.merge_patch(changes);
  write_file(path, json.dump());
}

std::filesystem::path reference_gpt2() { return reference("gpt2"); }

}  // namespace troupe::test

int main(int argc, char** argv) {
  troupe::lm::register_models();
  unet::register_model();
  ::setenv("HF_HUB_OFFLINE", "1", 1);  // A mistyped folder must not become a request.
  return troupe::test::run_tests(argc, argv);
}
