#pragma once

namespace troupe::pipeline {

/// The name of the actor, one on every node, that starts stages there.
inline constexpr auto host_name = "pipeline.host";

/// Registers that actor and the pipeline's messages. Call it once.
void register_host();

}  // namespace troupe::pipeline
