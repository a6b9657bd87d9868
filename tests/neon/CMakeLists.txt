# `run` builds this for Arm. The target is here so that the linter sees it.
add_library(neon_digests OBJECT EXCLUDE_FROM_ALL digests.cpp)
test_settings(neon_digests)
target_include_directories(neon_digests PRIVATE ../tensor ../../tensor/src)
target_link_libraries(neon_digests PRIVATE troupe::tensor)
