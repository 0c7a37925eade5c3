#pragma once

#include <optional>

#include "core/graph/executor.hpp"
#include "core/graph/transport.hpp"

namespace mbridge::graph {

// A collective that is under way. The memory that it uses must stay until wait() has been called.
class Pending {
 public:
  Pending() = default;
  explicit Pending(std::function<void()> finish)
      : finish_(std::make_shared<std::function<void()>>(std::move(finish))) {}

  void wait() const {
    if (finish_ && *finish_) std::exchange(*finish_, nullptr)();
  }

 private:
  std::shared_ptr<std::function<void()>> finish_;
};

// What ranks do together, on any transport. While planning, it only keeps a record.
class Collectives {
 public:
  struct Record {
    Collective::Kind kind;
    std::string_view purpose;
    std::vector<int> ranks;
    size_t bytes;  // that this rank sends
  };

  explicit Collectives(Executor& executor) : executor_(executor) {}
  void start(Transport* transport);
  std::vector<Record> take_records() { return std::exchange(records_, {}); }

  // `whole` is dense, with an equal part for each member. Both work in place: one fills in the others' parts, and one
  // makes this rank's part the sum over all ranks.
  Pending all_gather(const Group& group, const Tensor& whole, std::string_view purpose);
  Pending reduce_scatter(const Group& group, const Tensor& whole, std::string_view purpose);

  // Each member gets a dense tensor of its own, and gives one. Those without elements are not sent.
  Pending all_to_all(const Group& group, const std::vector<Tensor>& sent, const std::vector<Tensor>& received,
                     std::string_view purpose);
  Pending exchange(const Collective& messages);

  // These wait, and do nothing while planning.
  void exchange_on_host(const Collective& messages);
  void sum_on_host(const Group& group, std::span<double> values, std::string_view purpose);
  void max_on_host(const Group& group, std::span<double> values, std::string_view purpose);

 private:
  void fold_on_host(const Group& group, std::span<double> values, std::string_view purpose,
                    double (*fold)(double, double));
  Pending reduce_slice(const Group& group, const Tensor& whole, int64_t first, int64_t count, std::string_view purpose);
  bool noted(Collective::Kind kind, const Group& group, size_t bytes, std::string_view purpose);

  Executor& executor_;
  Transport* transport_ = nullptr;
  std::vector<Record> records_;
  std::vector<Group> groups_;
  std::optional<Executor::Kept> addends_;
  Pending uses_addends_;
};

// A member's part of a dense tensor, as a vector.
Tensor part_of(const Tensor& whole, const Group& group, int member);

}  // namespace mbridge::graph
