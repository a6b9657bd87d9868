find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)

add_library(unet_model STATIC unet_model.cpp)
troupe_settings(unet_model)
target_include_directories(unet_model PUBLIC .)
target_link_libraries(unet_model PUBLIC troupe::pipeline)

add_executable(unet main.cpp fashion_mnist.cpp picture.cpp)
troupe_settings(unet)
target_link_libraries(unet PRIVATE unet_model PNG::PNG ZLIB::ZLIB)
