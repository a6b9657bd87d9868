#include "cluster/launcher.hpp"

#include <array>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include "troupe/tensor/random.hpp"

namespace troupe {
namespace {

struct Launcher {
  const char* rank;
  const char* world_size;
};

/// The innermost launcher comes first: torchrun may run under mpirun, and either under Slurm.
constexpr std::array launchers{
    Launcher{rank_variable, world_size_variable},
    Launcher{"RANK", "WORLD_SIZE"},
    Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    Launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    Launcher{"SLURM_PROCID", "SLURM_NTASKS"},
};

int number_in(const Environment& environment, const char* variable, int highest = INT32_MAX) {
  const std::string text = environment(variable).value_or("");
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0 || value > highest) {
    throw InputError("the variable {} is '{}', which is not a whole number from 0 to {}", variable,
                     text, highest);
  }
  return value;
}

/// "gpu[03-05,09]-ib,login" gives "gpu03-ib".
std::string first_host(std::string_view list) {
  std::string host;
  bool in_brackets = false;
  bool skipping = false;
  for (const char c : list) {
    if (c == '[' || c == ']') {
      in_brackets = c == '[';
      skipping = false;
    } else if (in_brackets && (c == ',' || c == '-')) {
      skipping = true;
    } else if (c == ',') {
      break;
    } else if (!skipping) {
      host += c;
    }
  }
  return host;
}

/// A port that all processes of a launcher's job agree on, below the kernel's ephemeral range.
uint16_t port_for(const std::string& job) { return 20000 + random_key(0, job) % 12000; }

/// mpirun's own addresses, from "1234.0;tcp://10.0.0.9,172.17.0.1:40123". By default rank 0 runs on
/// that machine, if any rank does.
std::vector<HostPort> mpirun_addresses(const std::string& uri, uint16_t port) {
  constexpr std::string_view scheme = "tcp://";
  const size_t start = uri.find(scheme);
  if (start == std::string::npos) return {};
  const std::string rest = uri.substr(start + scheme.size());
  std::istringstream hosts(rest.substr(0, rest.find(':')));
  std::vector<HostPort> addresses;
  for (std::string host; std::getline(hosts, host, ',');) {
    if (!host.starts_with("127.")) addresses.push_back({host, port});
  }
  return addresses;
}

/// Slurm also sets the job's variables for the batch script itself and for the shell of `salloc`.
/// Each is a single process that no `srun` has started, in no step or in one with a reserved id.
bool is_outside_srun(const Environment& environment) {
  constexpr uint64_t first_reserved_step = 0xffff'fff0;
  if (const auto step = environment("SLURM_STEP_ID")) {
    return std::strtoull(step->c_str(), nullptr, 0) >= first_reserved_step;
  }
  return environment("SLURM_JOB_NODELIST") && environment("ENVIRONMENT") == "BATCH";
}

}  // namespace

std::optional<std::string> process_environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

std::optional<Launch> find_launch(const Environment& environment) {
  for (const auto& [rank, size] : launchers) {
    if (!environment(rank) || !environment(size)) continue;
    if (std::string_view(rank).starts_with("SLURM") && is_outside_srun(environment)) break;
    return Launch{number_in(environment, rank), number_in(environment, size), size};
  }
  return std::nullopt;
}

std::vector<HostPort> find_rendezvous(const Environment& environment) {
  const auto text = [&](const char* name) { return environment(name).value_or(""); };
  if (environment("MASTER_ADDR") && environment("MASTER_PORT")) {
    // torchrun's own store is listening on that port.
    const int taken = text("TORCHELASTIC_USE_AGENT_STORE") == "True" ? 1 : 0;
    const int port = number_in(environment, "MASTER_PORT", UINT16_MAX - taken) + taken;
    return {{text("MASTER_ADDR"), static_cast<uint16_t>(port)}};
  }
  if (environment("OMPI_COMM_WORLD_SIZE")) {
    const uint16_t port = port_for(text("PMIX_NAMESPACE") + text("OMPI_MCA_ess_base_jobid"));
    if (text("OMPI_COMM_WORLD_LOCAL_SIZE") == text("OMPI_COMM_WORLD_SIZE")) return {{.port = port}};
    return mpirun_addresses(text("OMPI_MCA_orte_hnp_uri"), port);
  }
  const std::string nodes = environment("SLURM_STEP_NODELIST").value_or(text("SLURM_JOB_NODELIST"));
  if (nodes.empty()) return {};
  return {{first_host(nodes), port_for(text("SLURM_JOB_ID") + "." + text("SLURM_STEP_ID"))}};
}

std::string launcher_job() {
  if (const auto id = process_environment("SLURM_JOB_ID")) return "Slurm " + *id;
  // torchrun's own id is often "none", but its folder of logs has a random name:
  // FOLDER/attempt_1/0/error.json.
  const std::string log = process_environment("TORCHELASTIC_ERROR_FILE").value_or("");
  const size_t attempt = log.rfind("/attempt_");
  return attempt == std::string::npos ? "" : "torchrun " + log.substr(0, attempt);
}

bool is_relaunched() {
  return process_environment("SLURM_RESTART_COUNT").value_or("0") != "0" ||
         process_environment("TORCHELASTIC_RESTART_COUNT").value_or("0") != "0";
}

}  // namespace troupe
