#include "rpc_bench.hpp"
#include "troupe/cli/commands.hpp"

int main(int argc, char** argv) {
  troupe::Program program(
      "Trains neural networks in pipeline stages across processes and machines");
  troupe::cli::add_commands(program);
  troupe::bench::add_command(program);
  return program.run(argc, argv);
}
