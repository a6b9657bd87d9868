add_subdirectory(lm)
add_subdirectory(cli)

add_custom_target(programs DEPENDS troupe)
