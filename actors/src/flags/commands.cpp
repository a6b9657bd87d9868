// The commands and flags that every program has.

#include <algorithm>
#include <cstdio>

#include "cluster/node_process.hpp"
#include "cluster/nodes_file.hpp"
#include "cluster/serve.hpp"
#include "flags/spec.hpp"
#include "net/credentials.hpp"
#include "node/status.hpp"
#include "troupe/actors/interrupt.hpp"
#include "troupe/actors/program.hpp"

namespace troupe {
namespace {

constexpr Range thread_counts{1, 1024};
constexpr Range stage_counts{1, 1024};
constexpr Range patiences{0.1, 86400};
constexpr auto credentials_help =
    "The cluster's credentials (default: your own, made at first use)";

std::vector<HostPort> parse_nodes(std::string_view list) {
  std::vector<HostPort> nodes;
  for (size_t comma = 0; comma != std::string_view::npos; list.remove_prefix(comma + 1)) {
    comma = list.find(',');
    nodes.push_back(HostPort::parse(list.substr(0, comma)));
  }
  return nodes;
}

/// A port alone, as "7001" or ":7001", is on loopback.
HostPort parse_listening(const std::string& text) {
  const std::string port = text.substr(text.starts_with(':') ? 1 : 0);
  const bool is_alone = !port.empty() && port.find_first_not_of("0123456789") == std::string::npos;
  return HostPort::parse(is_alone ? HostPort().host + ':' + port : text);
}

/// The rest of the groups that RPC workers among `nodes` belong to.
std::vector<HostPort> other_workers(const std::vector<NodeStatus>& nodes) {
  std::vector<HostPort> known;
  std::vector<HostPort> listed;
  for (const NodeStatus& node : nodes) {
    if (!node.report || !node.report->worker) continue;
    const WorkerReport& worker = *node.report->worker;
    known.insert(known.end(), {node.address, worker.address});
    std::ranges::copy(worker.group, std::back_inserter(listed));
  }
  std::vector<HostPort> others;
  for (const HostPort& address : listed) {
    if (std::ranges::count(known, address) == 0) others.push_back(known.emplace_back(address));
  }
  return others;
}

void show_status(const std::vector<HostPort>& addresses, const NodeOptions& options, bool json) {
  if (addresses.empty()) throw InputError("status: say which nodes, as --nodes H:P,H:P");
  std::vector<NodeStatus> nodes = ask_nodes(addresses, options);
  std::ranges::move(ask_nodes(other_workers(nodes), options), std::back_inserter(nodes));
  fmt::print("{}", json ? actors::status_json(nodes) : actors::status_table(nodes));
  const auto up = std::ranges::count(nodes, NodeStatus::Health::up, &NodeStatus::health);
  if (up == std::ssize(nodes)) return;
  std::fflush(stdout);
  throw NodeError("{} of {} nodes cannot be used", std::ssize(nodes) - up, nodes.size());
}

std::vector<HostPort> nodes_in_file(const std::string& path) {
  std::vector<HostPort> nodes = read_nodes_file(path);
  if (nodes.empty()) throw InputError("{} lists no node", path);
  return nodes;
}

void run_node(const NodeOptions& options, const HostPort& address) {
  Node node(options);
  announce(node.listen(address));
  const detail::DeferInterrupts raised_at_the_end;
  serve(node, [] { return true; });
}

}  // namespace

void Command::node_options(NodeOptions& options) {
  option("--credentials", options.credentials, credentials_help);
  option("--transport", "auto|tcp",
         "Whether tensors on one host may use shared memory, or only TLS",
         [&options](const std::string& text) {
           if (text != "auto" && text != "tcp") throw InputError("'{}' is not auto or tcp", text);
           options.shared_memory = text == "auto";
         });
  seconds("--patience", patiences, "How long a node may be silent before it is lost (default: 10)",
          [&options](std::chrono::milliseconds time) { options.patience = time; });
}

void Command::cache_options(NodeOptions& options) {
  option("--cache-dir", options.cache_folder,
         "Where a node keeps frozen weights (default: ~/.cache/troupe/weights)");
  option("--cache-size", "SIZE", "How much it keeps there; 0 for nothing (default: 20GB)",
         [&options](const std::string& text) { options.cache_bytes = parse_size(text); });
}

void Command::seconds(const std::string& name, Range range, const std::string& help,
                      std::function<void(std::chrono::milliseconds)> take) {
  option(name, "SECONDS", help, [range, take = std::move(take)](const std::string& text) {
    const std::chrono::duration<double> time(parse_real(text, range));
    take(std::chrono::round<std::chrono::milliseconds>(time));
  });
}

void Command::cluster_options(ClusterOptions& options) {
  option(
      "--stages", "N",
      fmt::format("Start N local node processes (default: {})",
                  options.stages > 0 ? std::to_string(options.stages) : "chosen from the machine"),
      [&options](const std::string& text) { options.stages = parse<int>(text, stage_counts); });
  option(
      "--replicas", "N", "Copies of the pipeline, each with that many stages (default: 1)",
      [&options](const std::string& text) { options.replicas = parse<int>(text, stage_counts); });
  list_option("--nodes", "H:P,H:P", "Use these running nodes instead",
              [&options](const std::string& text) { options.nodes = parse_nodes(text); });
  option("--nodes-file", "FILE", "Use the nodes listed there, as the list changes",
         [&options, spec = spec_](const std::string& text) {
           if (spec->was_given("nodes") || spec->was_given("stages")) {
             throw InputError("give either this, or --nodes, or --stages");
           }
           options.nodes = nodes_in_file(text);
           options.nodes_file = text;
         });
  alternatives("--stages", "--nodes");
  alternatives("--stages", "--nodes-file");
  alternatives("--nodes", "--nodes-file");
  option(
      "--threads", "N", "Compute threads per stage (default: a share of its machine's cores)",
      [&options](const std::string& text) { options.threads = parse<int>(text, thread_counts); });
  node_options(options.node);
  launcher_options(options);
}

void Program::add_node_command() {
  const auto options = std::make_shared<NodeOptions>();
  const auto address = std::make_shared<HostPort>();
  Command node = command("node", "Serve jobs, one after another, until stopped");
  node.option("--listen", "[H:]P",
              "Where to listen; without a host, on loopback alone (default: a free port there)",
              [address](const std::string& text) { *address = parse_listening(text); });
  node.option("--threads", "N", "Compute threads per stage (default: a share of the cores)",
              [options](const std::string& text) {
                options->threads = Command::parse<int>(text, thread_counts);
              });
  node.node_options(*options);
  node.cache_options(*options);
  node.example("--listen 0.0.0.0:7000 --credentials keys");
  node.action([options, address] { run_node(*options, *address); });
}

void Program::add_keygen_command() {
  const auto folder = std::make_shared<std::filesystem::path>();
  Command keygen = command("keygen", "Make a cluster's credentials");
  keygen.option("DIR", *folder, "A new folder, to copy to each machine and pass as --credentials");
  keygen.example("keys");
  keygen.action([folder] {
    if (!Credentials::create(*folder)) {
      throw InputError("{} is not an empty folder; credentials are never overwritten",
                       folder->string());
    }
  });
}

void Program::add_status_command() {
  struct Flags {
    std::vector<HostPort> nodes;
    NodeOptions options;
    bool json = false;
  };
  const auto flags = std::make_shared<Flags>();
  Command status = command("status", "Show each node's health, memory, job, actors and traffic");
  status.list_option("--nodes", "H:P,H:P", "The nodes to ask",
                     [flags](const std::string& text) { flags->nodes = parse_nodes(text); });
  status.option("--nodes-file", "FILE", "Ask the nodes listed there too",
                [flags](const std::string& text) {
                  std::ranges::copy(nodes_in_file(text), std::back_inserter(flags->nodes));
                });
  status.flag("--json", flags->json, "Print one line of JSON");
  status.option("--credentials", flags->options.credentials, credentials_help);
  status.seconds("--patience", patiences, "How long to wait for an answer (default: 10)",
                 [flags](std::chrono::milliseconds time) { flags->options.patience = time; });
  status.example("--nodes 10.0.0.1:7001,10.0.0.2:7001 --credentials keys");
  status.action([flags] { show_status(flags->nodes, flags->options, flags->json); });
}

int run(int argc, const char* const* argv, const std::function<void(Cluster&)>& driver) {
  ClusterOptions options;
  Program program("");
  program.top().cluster_options(options);
  program.top().example("--stages 2");
  program.top().action([&] {
    Cluster cluster(options);
    driver(cluster);
  });
  return program.run(argc, argv);
}

}  // namespace troupe
