#include "rpc/group/placement.hpp"

#include <array>
#include <charconv>
#include <cstdlib>

#include "troupe/tensor/random.hpp"

namespace troupe::rpc {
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

std::optional<HostPort> launchers_rendezvous(const Environment& environment) {
  const auto text = [&](const char* name) { return environment(name).value_or(""); };
  if (environment("MASTER_ADDR") && environment("MASTER_PORT")) {
    // torchrun's own store is listening on that port.
    const int taken = text("TORCHELASTIC_USE_AGENT_STORE") == "True" ? 1 : 0;
    const int port = number_in(environment, "MASTER_PORT", UINT16_MAX - taken) + taken;
    return HostPort{text("MASTER_ADDR"), static_cast<uint16_t>(port)};
  }
  if (environment("OMPI_COMM_WORLD_SIZE")) {
    if (text("OMPI_COMM_WORLD_LOCAL_SIZE") != text("OMPI_COMM_WORLD_SIZE")) return std::nullopt;
    return HostPort{.port = port_for(text("PMIX_NAMESPACE") + text("OMPI_MCA_ess_base_jobid"))};
  }
  const std::string nodes = environment("SLURM_STEP_NODELIST").value_or(text("SLURM_JOB_NODELIST"));
  if (nodes.empty()) return std::nullopt;
  return HostPort{first_host(nodes), port_for(text("SLURM_JOB_ID") + "." + text("SLURM_STEP_ID"))};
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

Placement find_placement(const Options& options, const Environment& environment) {
  std::optional<int> rank = options.rank;
  std::optional<int> size = options.world_size;
  std::optional<HostPort> rendezvous = options.rendezvous;

  for (const Launcher& launcher : launchers) {
    if (!environment(launcher.rank) || !environment(launcher.world_size)) continue;
    if (std::string_view(launcher.rank).starts_with("SLURM") && is_outside_srun(environment)) break;
    const int launched = number_in(environment, launcher.world_size);
    if (!rank && size && *size != launched) {
      throw InputError("the world size is {}, but {} is {}", *size, launcher.world_size, launched);
    }
    if (!rank) rank = number_in(environment, launcher.rank);
    if (!size) size = launched;
    break;
  }
  if (const auto given = environment(rendezvous_variable)) rendezvous = HostPort::parse(*given);
  if (rank && !rendezvous) rendezvous = launchers_rendezvous(environment);

  if (rank && !size) throw InputError("--rank needs --world-size");
  const Placement place{rank.value_or(0), size.value_or(options.workers),
                        rendezvous.value_or(HostPort()), !rank};
  if (place.world_size < 1 || place.world_size > max_workers) {
    throw InputError("the world size is {}, but must be from 1 to {}", place.world_size,
                     max_workers);
  }
  if (place.rank < 0 || place.rank >= place.world_size) {
    throw InputError("the rank is {}, but with {} workers it must be from 0 to {}", place.rank,
                     place.world_size, place.world_size - 1);
  }
  if (rank && place.world_size > 1 && place.rendezvous.port == 0) {
    throw InputError(
        "the workers need a place to meet; give them all --rendezvous HOST:PORT, with "
        "the host of rank 0 and a free port");
  }
  return place;
}

}  // namespace troupe::rpc
