#pragma once

// What a program can know of the cluster manager that has started it: Slurm, Open MPI or torchrun.

#include <string>

namespace troupe {

/// Names the job, and stays the same when the manager starts the job again. Empty if there is no
/// manager that does so.
std::string launcher_job();

/// Whether the manager has started this job before: Slurm has requeued it, or torchrun has
/// restarted its workers.
bool is_relaunched();

}  // namespace troupe
