#include "report/history.hpp"

#include <array>
#include <cmath>
#include <ctime>
#include <fstream>
#include <limits>

#include <nlohmann/json.hpp>

namespace troupe::cli {
namespace {

std::string local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %T", ::localtime_r(&now, &parts));
  return text.data();
}

bool ends_within_a_line(const std::filesystem::path& path) {
  std::ifstream file(path);
  char last = 0;
  return file.seekg(-1, std::ios::end).get(last).good() && last != '\n';
}

}  // namespace

void Curve::add(int64_t step, double value) {
  while (!points_.empty() && points_.back().last >= step) points_.pop_back();
  if (!std::isfinite(value)) return;
  if (points_.size() == most_points && points_.back().count >= per_point_) {
    for (size_t i = 0; i < most_points; i += 2) {
      const auto [a, b] = std::pair(points_[i], points_[i + 1]);
      points_[i / 2] = {a.first, b.last, a.sum + b.sum, a.count + b.count};
    }
    points_.resize(most_points / 2);
    per_point_ *= 2;
  }
  if (points_.empty() || points_.back().count >= per_point_) points_.push_back({step});
  Point& point = points_.back();
  point = {point.first, step, point.sum + value, point.count + 1};
}

// A run that was killed may have left half a line. A line that does not parse is skipped, since it
// is not worth stopping a run for.
void History::attach(const std::filesystem::path& file, bool resume,
                     std::function<void(const Error&)> on_failure) {
  on_failure_ = std::move(on_failure);
  const std::vector<Incident> recent = std::exchange(incidents_, {});
  if (std::error_code ignored; !resume || !is_regular_file(file, ignored)) remove(file, ignored);
  std::ifstream earlier(file);
  for (std::array<char, 8192> line{}; earlier.good();) {
    if (!earlier.getline(line.data(), line.size()) && !earlier.eof()) {
      earlier.clear();
      earlier.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
      continue;
    }
    try {
      take(nlohmann::ordered_json::parse(line.data()));
    } catch (const nlohmann::json::exception&) {
      continue;
    }
  }
  if (ends_within_a_line(file)) std::ofstream(file, std::ios::app) << '\n';
  try {
    file_.emplace(file);
  } catch (const Error& error) {
    on_failure_(error);
  }
  for (const auto& [step, time, text] : recent)
    keep({{"step", step}, {"time", time}, {"event", text}});
}

void History::add_step(int64_t step, double loss, double tokens_per_second) {
  keep({{"step", step}, {"loss", loss}, {"tokens_per_s", std::round(tokens_per_second * 10) / 10}});
}

void History::add_validation(int64_t step, double loss) {
  keep({{"step", step}, {"val_loss", loss}});
}

void History::add_incident(const PipeEvent& event) {
  keep({{"step", event.step}, {"time", local_time()}, {"event", printable(event.text)}});
}

void History::take(const nlohmann::ordered_json& record) {
  const int64_t step = record.at("step");
  if (step < 0) return;
  if (record.contains("loss")) {
    throughput_.add(step, record.at("tokens_per_s"));
    loss_.add(step, record.at("loss"));
  } else if (record.contains("val_loss")) {
    validation_.add(step, record.at("val_loss"));
  } else {
    incidents_.push_back({step, record.at("time"), record.at("event")});
    if (incidents_.size() > most_incidents) incidents_.erase(incidents_.begin());
  }
}

void History::keep(const nlohmann::ordered_json& record) {
  take(record);
  try {
    if (file_) file_->add(record);
  } catch (const Error& error) {
    file_.reset();
    on_failure_(error);
  }
}

}  // namespace troupe::cli
