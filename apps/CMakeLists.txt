add_subdirectory(lm)
add_subdirectory(cli)
add_subdirectory(examples/unet)

add_custom_target(programs DEPENDS troupe unet)
