#include "cli.hpp"

#include <iterator>
#include <sstream>

#include "troupe/lm/gpt2.hpp"
#include "unet_model.hpp"

namespace troupe::test {

Words words(const std::string& line, const Words& more) {
  std::istringstream stream(line);
  Words all(std::istream_iterator<std::string>(stream), {});
  all.insert(all.end(), more.begin(), more.end());
  return all;
}

Process start_troupe(const Words& arguments) {
  return {std::filesystem::read_symlink("/proc/self/exe").parent_path() / "troupe", arguments};
}

Outcome run_troupe(const Words& arguments) {
  Process process = start_troupe(arguments);
  const int status = process.wait();
  return {status, process.out(), process.err()};
}

std::vector<nlohmann::json> read_json_lines(const std::filesystem::path& path) {
  std::vector<nlohmann::json> lines;
  std::istringstream stream(read_file(path));
  for (std::string line; std::getline(stream, line);) lines.push_back(nlohmann::json::parse(line));
  return lines;
}

std::filesystem::path reference_gpt2() { return source_dir() / "tests/reference/gpt2"; }

}  // namespace troupe::test

int main(int argc, char** argv) {
  troupe::lm::register_models();
  unet::register_model();
  return troupe::test::run_tests(argc, argv);
}
