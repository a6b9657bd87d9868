#include "unet_model.hpp"

#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"

namespace unet {
namespace {

namespace nn = troupe::nn;
using troupe::Tensor;

/// Passes the image on, and keeps it for the head.
struct Keep : nn::Layer {
  Tensor forward(const Tensor& image) override {
    troupe::stash("image", image);
    return image;
  }
};

/// The convolution has no bias, since the normalization would only take it out again.
struct Block : nn::Layer {
  Block(int64_t in, int64_t out)
      : conv(add_module<nn::Conv2d>("conv", in, out, 3, troupe::ConvOptions{.padding = 1}, false)),
        norm(add_module<nn::BatchNorm>("norm", out)) {}

  Tensor forward(const Tensor& x) override { return relu(norm(conv(x))); }

  nn::Conv2d& conv;
  nn::BatchNorm& norm;
};

/// Halves the size, and keeps the detail that this loses for the way up.
struct Down : nn::Layer {
  Tensor forward(const Tensor& x) override {
    troupe::stash("detail", x);
    return max_pool2d(x, 2);
  }
};

/// Doubles the size. Half the channels come from below, and half are the level's detail.
struct Up : nn::Layer {
  explicit Up(int64_t channels)
      : conv(add_module<nn::ConvTranspose2d>("conv", channels, channels / 2, 2,
                                             troupe::ConvOptions{.stride = 2})) {}

  Tensor forward(const Tensor& x) override {
    return troupe::cat({conv(x), troupe::pop("detail")}, 1);
  }

  nn::ConvTranspose2d& conv;
};

/// Estimates the noise, which is easier to learn than the image, and subtracts it.
struct Head : nn::Layer {
  explicit Head(int64_t channels) : conv(add_module<nn::Conv2d>("conv", channels, 1, 1)) {}

  Tensor forward(const Tensor& x) override { return troupe::pop("image") - conv(x); }

  nn::Conv2d& conv;
};

}  // namespace

// Nothing is built here. Each node builds only the layers that it is given.
troupe::Model make_model(const Settings& settings) {
  troupe::Model model;
  int64_t channels = 1;
  const auto add_block = [&](const std::string& name, int64_t out) {
    model.add<Block>(name, channels, out);
    channels = out;
  };
  // A layer declares its skips. The namespace lets every level's code say just "detail".
  const auto detail = [](int level) { return fmt::format("level{}/detail", level); };

  model.add<Keep>("image").skips.stashes = {"image"};
  for (int level = 0; level < settings.levels; ++level) {
    add_block(fmt::format("encode{}.0", level), settings.channels << level);
    add_block(fmt::format("encode{}.1", level), channels);
    model.add<Down>(fmt::format("down{}", level)).skips.stashes = {detail(level)};
  }
  add_block("middle.0", settings.channels << settings.levels);
  add_block("middle.1", channels);
  for (int level = settings.levels - 1; level >= 0; --level) {
    model.add<Up>(fmt::format("up{}", level), channels).skips.pops = {detail(level)};
    add_block(fmt::format("decode{}", level), channels / 2);
  }
  model.add<Head>("head", channels).skips.pops = {"image"};
  return model;
}

void register_model() { troupe::register_model("unet", make_model); }

}  // namespace unet
