add_subdirectory(lm)
add_subdirectory(bench)
add_subdirectory(cli)
add_subdirectory(examples/unet)

foreach(example parameter_server actor_app cartpole grpo)
  add_executable(${example} examples/${example}.cpp)
  troupe_settings(${example})
  target_link_libraries(${example} PRIVATE troupe::actors)
endforeach()
target_link_libraries(grpo PRIVATE troupe::lm)

add_custom_target(programs DEPENDS troupe unet parameter_server actor_app cartpole grpo)
