#pragma once

#include "troupe/pipeline/pipe.hpp"

namespace troupe::pipeline {

/// Throws if the cluster's nodes cannot host stages, or cannot use `devices`.
void check_cluster(Cluster& cluster, const Devices& devices);

}  // namespace troupe::pipeline
