#include "protocol/mesh.hpp"

#include <gtest/gtest.h>

namespace troupe::test {
namespace {

TEST(Mesh, CountsTheStagesThatShareAHost) {
  const std::vector<Cluster::Worker> workers{{.node = 1, .address = {"a", 1}},
                                             {.node = 2, .address = {"b", 1}},
                                             {.node = 3, .address = {"a", 2}}};
  const auto mesh = pipeline::Mesh::over(workers, 1);
  EXPECT_EQ(mesh.stages_on_host(0), 2);
  EXPECT_EQ(mesh.stages_on_host(1), 1);
  // With two replicas, the third worker is a spare.
  EXPECT_EQ(pipeline::Mesh::over(workers, 2).stages_on_host(0), 1);
}

}  // namespace
}  // namespace troupe::test
