#include "programs.hpp"

#include <algorithm>
#include <iterator>
#include <sstream>

namespace troupe::test {

std::filesystem::path programs_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

Process launch(const std::string& line) {
  std::istringstream stream(line);
  std::string program;
  stream >> program;
  return {programs_folder() / program,
          std::vector<std::string>(std::istream_iterator<std::string>(stream), {})};
}

int64_t steps_logged(const std::filesystem::path& metrics) {
  return std::filesystem::exists(metrics) ? std::ranges::count(read_file(metrics), '\n') : 0;
}

testing::AssertionResult has_weights_of(const std::filesystem::path& out,
                                        const std::string& flags) {
  const TempDir plain;
  Process run =
      launch(fmt::format("troupe train --stages 1 --out {} {}", plain.path().string(), flags));
  if (run.wait() != 0) return testing::AssertionFailure() << run.err();
  if (read_file(out / "model.safetensors") != read_file(plain / "model.safetensors")) {
    return testing::AssertionFailure() << "the weights differ";
  }
  return testing::AssertionSuccess();
}

}  // namespace troupe::test

int main(int argc, char** argv) { return troupe::test::run_tests(argc, argv); }
