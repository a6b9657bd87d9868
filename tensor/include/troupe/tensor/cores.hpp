#pragma once

namespace troupe {

/// The physical cores that this process can keep busy, within its affinity mask and its control
/// group's quota; at least 1.
int available_cores();

/// The same for the whole machine, whatever the affinity mask.
int machine_cores();

}  // namespace troupe
