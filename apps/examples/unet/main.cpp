// Trains a U-Net to denoise Fashion-MNIST, split over three processes. It shows the four things
// that a program brings to Troupe: a model (unet_model.cpp), a dataset, a cluster and a pipe.

#include <cmath>
#include <cstdio>
#include <filesystem>

#include <fmt/ranges.h>

#include "fashion_mnist.hpp"
#include "picture.hpp"
#include "troupe/actors/program.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/file.hpp"
#include "troupe/tensor/ops.hpp"
#include "unet_model.hpp"

namespace unet {
namespace {

using troupe::Tensor;

struct Flags {
  std::filesystem::path data = "/usr/share/datasets/fashion-mnist";
  std::filesystem::path picture = "unet.png";
  std::filesystem::path checkpoints;
  int64_t steps = 600;
  int64_t batch = 32;
  double lr = 0.01;
  double noise = 0.25;
  Settings model;
  troupe::ClusterOptions cluster;
  troupe::Devices devices;
  troupe::Precision precision = troupe::Precision::fp32;
  bool graphs = false;
};

/// A noisy image as the input, and the clean one as the target.
class NoisyImages final : public troupe::Dataset {
 public:
  NoisyImages(const std::filesystem::path& file, double noise)
      : images_(read_images(file)), name_(file.filename()), noise_(noise) {}

  int64_t size() const override { return images_.size(0); }

  troupe::Example get(int64_t index) const override {
    // An index must always give the same sample, so it is the key to its noise.
    const troupe::UseRandomKey key(troupe::random_key(index, name_));
    const Tensor clean = images_[index] / 255.0;
    return {troupe::clamp(clean + noise_ * troupe::randn(clean.shape()), 0, 1), clean};
  }

  /// The mean squared error of doing nothing.
  double error() const {
    double total = 0;
    for (int64_t index = 0; index < size(); ++index) {
      const auto [noisy, clean] = get(index);
      total += mse_loss(noisy.tensor(), clean.tensor()).item();
    }
    return total / static_cast<double>(size());
  }

 private:
  Tensor images_;
  std::string name_;
  double noise_;
};

/// The peak signal-to-noise ratio in decibels, for pixels from 0 to 1.
double psnr(double mean_squared_error) { return -10 * std::log10(mean_squared_error); }

bool show_progress(const troupe::StepResult& result) {
  if (result.step % 50 == 0) {
    fmt::print("step {:4}  loss {:.5f}  {:.2f} dB\n", result.step, result.loss, psnr(result.loss));
    std::fflush(stdout);
  }
  return true;
}

void denoise(Flags flags) {
  constexpr int microbatches = 4;
  constexpr int64_t shown = 12;

  // Only this process, the driver, reads data.
  const NoisyImages train(flags.data / "train-images-idx3-ubyte.gz", flags.noise);
  const NoisyImages test(flags.data / "t10k-images-idx3-ubyte.gz", flags.noise);
  const troupe::Loader loader(train, {.batch = flags.batch});
  troupe::expect_writable(flags.picture);  // Now, rather than after the training.

  // The cluster starts this same program once for each stage, unless it is given running nodes.
  if (flags.cluster.stages == 0 && flags.cluster.nodes.empty()) {
    flags.cluster.stages = flags.devices.is_cuda() ? flags.devices.local_stages() : 3;
  }
  troupe::Cluster cluster(flags.cluster);

  // The pipe cuts the model where the stages come out even. By default it goes by the parameters,
  // but those say little about a convolution's work, so the layers are timed on a microbatch.
  const troupe::ModelSpec model("unet", flags.model);
  const troupe::Batch microbatch = scatter(loader.batch(0).input, microbatches).front();
  troupe::Pipe pipe(cluster, model,
                    {.microbatches = microbatches,
                     .loss = "mse",
                     .optimizer = troupe::optim::AdamW{},
                     .costs = measured_costs(model.make(), microbatch),
                     .graphs = flags.graphs,
                     .devices = flags.devices,
                     .precision = flags.precision,
                     .checkpoints = {.folder = flags.checkpoints,
                                     .earlier = troupe::CheckpointOptions::Earlier::resume}});
  fmt::print("stages: {}; schedule: {}; layers per partition: {}\n", cluster.workers().size(),
             pipe.plan().schedule_name, fmt::join(pipe.plan().balance, " "));

  pipe.fit(loader, {.steps = flags.steps,
                    .lr = troupe::warmup_cosine(flags.lr, 0, flags.steps / 20, flags.steps),
                    .on_step = show_progress});

  // Evaluation and prediction use the running statistics that BatchNorm gathered.
  const double before = psnr(test.error());
  const double after = psnr(pipe.evaluate(test, std::min<int64_t>(100, test.size())).loss);
  fmt::print("PSNR of {} test images: noisy {:.2f} dB, denoised {:.2f} dB, gain {:.2f} dB\n",
             test.size(), before, after, after - before);

  const auto [noisy, clean] =
      test.collect(troupe::arange(std::min(shown, test.size())).to_vector<int64_t>());
  write_picture(flags.picture, {noisy.tensor(), pipe.predict(noisy).tensor(), clean.tensor()});
  fmt::print("wrote {}: noisy, denoised and clean, from the top\n", flags.picture.string());
}

}  // namespace
}  // namespace unet

int main(int argc, char** argv) {
  unet::register_model();  // First, since the nodes run this `main` too.

  unet::Flags flags;
  troupe::Program program("Trains a U-Net to denoise Fashion-MNIST, by default on 3 stages");
  troupe::Command top = program.top();
  top.option("--data", flags.data, "The folder of Fashion-MNIST's gzipped files");
  top.option("--picture", flags.picture, "The PNG to write");
  top.option("--checkpoints", flags.checkpoints,
             "A folder to keep checkpoints in, and resume from");
  top.option("--steps", flags.steps, {1, 1e9}, "Training steps");
  top.option("--batch", flags.batch, {1}, "Images per step");
  top.option("--lr", flags.lr, {}, "The peak learning rate");
  top.option("--noise", flags.noise, {0.001, 10}, "The noise's deviation; pixels are from 0 to 1");
  top.option("--channels", flags.model.channels, {1, 256}, "Channels at full size");
  top.option("--device", "DEVICES",
             "cpu (the default), cuda for one stage per GPU, or a list such as cuda:0,cuda:1",
             [&](const std::string& text) { flags.devices = troupe::Devices::parse(text); });
  top.option("--precision", "TYPE", "fp32 (the default), or bf16 with fp32 weights",
             [&](const std::string& text) { flags.precision = troupe::parse_precision(text); });
  top.flag("--graphs", flags.graphs, "Replay the training passes from captured graphs");
  top.cluster_options(flags.cluster);
  top.example("--steps 300 --picture denoised.png");
  top.action([&] { unet::denoise(flags); });
  return program.run(argc, argv);
}
