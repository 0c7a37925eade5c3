#include "core/train/schedule.hpp"

#include <cmath>
#include <numbers>

#include "core/base/log.hpp"

namespace mbridge::train {
namespace {

// Falls from 1 to 0 as `progress` rises from 0 to 1.
double remaining(const std::string& shape, double progress) {
  if (shape == "cosine") return (1 + std::cos(std::numbers::pi * progress)) / 2;
  if (shape == "exponential") return std::exp2(1 - progress) - 1;
  if (shape == "minus_sqrt") return 1 - std::sqrt(progress);
  return 1 - progress;
}

}  // namespace

Schedule::Schedule(const Recipe& recipe, int64_t total_iterations)
    : peak_(recipe.learning_rate()), floor_(recipe.optimizer.min_lr), initial_(recipe.scheduler.lr_warmup_init) {
  const Recipe::Scheduler& keys = recipe.scheduler;
  decay_end_ = keys.lr_decay_iters.value_or(total_iterations);
  warmup_end_ = keys.lr_warmup_fraction ? *keys.lr_warmup_fraction * decay_end_ : keys.lr_warmup_iters.value_or(0);
  if (warmup_end_ < 1) warmup_end_ = 0;  // it would only waste the first step, which may be the only one
  if (warmup_end_ >= decay_end_) {
    log::warning("the warm-up of {} iterations does not end within {}, so it is cut to {}", warmup_end_, decay_end_,
                 decay_end_ - 1);
    warmup_end_ = decay_end_ - 1;
  }
  const bool is_wsd = keys.lr_decay_style == "WSD";
  shape_ = is_wsd ? keys.lr_wsd_decay_style : keys.lr_decay_style;
  decay_start_ = is_wsd ? decay_end_ - keys.lr_wsd_decay_iters.value_or(decay_end_) : warmup_end_;
}

double Schedule::at(int64_t iteration) const {
  const double done = iteration - 1;
  if (warmup_end_ > 0 && done <= warmup_end_) return initial_ + (peak_ - initial_) * done / warmup_end_;
  if (shape_ == "constant" || done <= decay_start_) return peak_;
  if (done > decay_end_) return floor_;
  return floor_ + (peak_ - floor_) * remaining(shape_, (done - decay_start_) / (decay_end_ - decay_start_));
}

}  // namespace mbridge::train
