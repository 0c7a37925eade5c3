#include "core/bridge/quantised/error_report.hpp"

#include <cmath>

namespace mbridge::quantised {
namespace {

constexpr size_t kWorstShown = 5;

}  // namespace

void ErrorReport::Tally::add(const Tally& other) {
  sums.values += other.sums.values;
  sums.errors += other.sums.errors;
  encoded += other.encoded;
  kept += other.kept;
}

double ErrorReport::Tally::relative_error() const {
  return std::isnormal(sums.values) ? std::sqrt(sums.errors / sums.values) : 0;
}

void ErrorReport::add(size_t target, const SquareSums& sums, int64_t encoded, int64_t kept) {
  const std::lock_guard lock(mutex_);
  tallies_[target].add({sums, encoded, kept});
}

Json ErrorReport::to_json() const {
  const std::lock_guard lock(mutex_);
  Tally total;
  double measured = 0;
  size_t untouched = 0;
  std::vector<std::pair<double, size_t>> errors;
  for (const auto& [target, tally] : tallies_) {
    total.add(tally);
    // A row that two windows of a file share is encoded for each.
    measured += std::min(tally.encoded + tally.kept, element_count(targets_[target].packing.shape));
    if (tally.encoded > 0) errors.emplace_back(tally.relative_error(), target);
    untouched += tally.encoded == 0 ? 1 : 0;
  }
  double elements = 0;
  for (const Target& target : targets_) elements += element_count(target.packing.shape);
  Json report = {{"tensors", targets_.size()}};
  if (measured == 0) return report;

  std::sort(errors.rbegin(), errors.rend());
  errors.resize(std::min(errors.size(), kWorstShown));
  report.update({{"untouched_tensors", untouched},
                 {"relative_error", total.relative_error()},
                 {"share_measured", measured / elements},
                 {"worst", Json::array()}});
  for (const auto& [error, target] : errors)
    report["worst"].push_back({{"name", targets_[target].name()}, {"relative_error", error}});
  return report;
}

std::string describe_errors(const Json& report) {
  const auto percent = [](const Json& share) { return fmt::format("{:.2f}%", 100 * share.get<double>()); };
  std::string text = fmt::format("  {} quantised tensors", report["tensors"].get<size_t>());
  if (!report.contains("worst")) return text + "\n";
  if (report["untouched_tensors"] > 0)
    text += fmt::format(", of which {} keep their codes and scales", report["untouched_tensors"].get<size_t>());
  if (!report["worst"].empty()) text += "; relative RMS error " + percent(report["relative_error"]);
  if (report["share_measured"] < 1)
    text += ", in the " + percent(report["share_measured"]) + " that this process wrote";
  text += "\n";
  for (const Json& worst : report["worst"])
    text += fmt::format("  {:>7} {}\n", percent(worst["relative_error"]), worst["name"].get<std::string>());
  return text;
}

}  // namespace mbridge::quantised
