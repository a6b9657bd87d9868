// A parameter server. Rank 0 keeps a linear model, and every other worker trains it on data of its
// own. The server waits for a gradient from each trainer, takes one step, and answers them all.
//
//     parameter_server --world-size 4
//     mpirun -n 4 parameter_server

#include <mutex>

#include "troupe/actors/rpc.hpp"
#include "troupe/tensor/ops.hpp"

using namespace troupe;  // NOLINT(google-build-using-namespace)

namespace {

constexpr int64_t features = 8;

class Server {
 public:
  explicit Server(int trainers) : trainers_(trainers) {}

  /// Answers with a future, so the trainers that wait for the rest hold no thread here.
  rpc::Future<Tensor> update(const Tensor& gradient) {
    const std::scoped_lock lock(mutex_);  // Calls run side by side.
    const rpc::Future<Tensor> answer = next_weights_.future();
    gradients_.push_back(gradient);
    if (std::ssize(gradients_) == trainers_) {
      weights_ = weights_ - 0.1 * mean(stack(std::exchange(gradients_, {})), 0);
      std::exchange(next_weights_, {}).set(weights_);
    }
    return answer;
  }

  /// Without one of the trainers no step can end, so the others are told.
  void abandon(const std::exception_ptr& error) {
    const std::scoped_lock lock(mutex_);
    next_weights_.fail(error);
  }

 private:
  int trainers_;
  std::mutex mutex_;
  Tensor weights_ = zeros({features});
  Tensors gradients_;
  rpc::Promise<Tensor> next_weights_;
};

/// Returns the last loss.
double train(const rpc::Ref<Server>& server, int steps) {
  const Tensor truth = arange(features).to(DType::f32);
  Tensor weights = zeros({features});
  Tensor loss;
  for (int step = 0; step < steps; ++step) {
    const Tensor x = randn({32, features});
    loss = mse_loss(matmul(x, weights.requires_grad_()), matmul(x, truth));
    weights = server.call<&Server::update>(autograd::grad(loss, {weights})[0]);
  }
  return loss.item();
}

void direct() {
  const int trainers = static_cast<int>(rpc::workers().size()) - 1;
  if (trainers == 0) throw InputError("a server needs trainers; give a --world-size of 2 or more");

  const rpc::Ref<Server> server = rpc::create<Server>("server", trainers);
  std::vector<rpc::Future<double>> losses;
  for (int rank = 1; rank <= trainers; ++rank) {
    losses.push_back(rpc::call_async<train>(rank, server, 100));
    losses.back().then([server](const rpc::Future<double>& done) {
      if (done.error()) server.local()->abandon(done.error());
    });
  }
  for (int rank = 1; const double loss : rpc::wait_all(losses)) {
    fmt::print("trainer {}: loss {:.6f}\n", rank++, loss);
  }
}

}  // namespace

int main(int argc, char** argv) {
  rpc::register_class<Server, int>("Server");
  rpc::register_function<&Server::update>("Server.update");
  rpc::register_function<train>("train");

  // Every worker runs this, and then serves calls until all are done.
  const auto work = [] {
    if (rpc::self().rank == 0) direct();
  };
  return rpc::run(argc, argv, work, {.workers = 3, .names = {"server"}});
}
