#include "core/graph/collectives.hpp"

#include <algorithm>

namespace mbridge::graph {
namespace {

using Kind = Collective::Kind;

// Room for what the other ranks add to this one's part. Larger sums go slice by slice.
constexpr int64_t kAddendBytes = 16 << 20;

Tensor flat(const Tensor& dense) { return Tensor::dense(dense.data, dense.dtype, 1, 1, dense.count()); }
Message message(int peer, const Tensor& dense) { return {peer, dense.data, bytes_of(dense)}; }

}  // namespace

Tensor part_of(const Tensor& whole, const Group& group, int member) {
  const int64_t each = whole.count() / group.size();
  return flat(whole).slice_columns(member * each, each);
}

void Collectives::start(Transport* transport) {
  transport_ = transport;
  // Every rank joins its groups in the same order, so none waits for another that is joining a different one.
  std::sort(groups_.begin(), groups_.end(), [](const Group& a, const Group& b) { return a.ranks < b.ranks; });
  for (const Group& group : groups_) transport_->connect(group);
}

bool Collectives::noted(Kind kind, const Group& group, size_t bytes, std::string_view purpose) {
  if (group.size() == 1) return true;
  if (!executor_.planning()) return false;
  records_.push_back({kind, purpose, group.ranks, bytes});
  const auto same = [&](const Group& other) { return other.ranks == group.ranks; };
  if (std::none_of(groups_.begin(), groups_.end(), same)) groups_.push_back(group);
  return true;
}

Pending Collectives::exchange(const Collective& messages) {
  if (executor_.planning()) return {};
  const std::shared_ptr<Transfer> transfer = transport_->start(executor_.stream(), messages);
  return Pending([this, transfer] { transfer->wait(executor_.stream()); });
}

Pending Collectives::all_gather(const Group& group, const Tensor& whole, std::string_view purpose) {
  const Tensor own = part_of(whole, group, group.index);
  if (noted(Kind::all_gather, group, bytes_of(whole) - bytes_of(own), purpose) || whole.count() == 0) return {};
  if (transport_->has_collectives()) return exchange({Kind::all_gather, purpose, {}, {}, &group, flat(whole)});
  Collective messages{.purpose = purpose};
  for (int i = 0; i < group.size(); ++i) {
    if (i == group.index) continue;
    messages.sends.push_back(message(group.ranks[i], own));
    messages.receives.push_back(message(group.ranks[i], part_of(whole, group, i)));
  }
  return exchange(messages);
}

Pending Collectives::reduce_scatter(const Group& group, const Tensor& whole, std::string_view purpose) {
  const Tensor own = part_of(whole, group, group.index);
  if (group.size() > 1 && !addends_)
    addends_ = executor_.keep("communication", Extent::vector(DType::u8, kAddendBytes));
  if (noted(Kind::reduce_scatter, group, bytes_of(whole) - bytes_of(own), purpose) || whole.count() == 0) return {};
  if (transport_->has_collectives()) return exchange({Kind::reduce_scatter, purpose, {}, {}, &group, flat(whole)});
  const int64_t slice = std::max<int64_t>(kAddendBytes / size_of(whole.dtype) / (group.size() - 1) / 64 * 64, 1);
  for (int64_t first = 0; first < own.width; first += slice) {
    uses_addends_.wait();
    uses_addends_ = reduce_slice(group, whole, first, std::min(slice, own.width - first), purpose);
  }
  return uses_addends_;
}

// The addends are summed in the order of the ranks, whenever they arrive, so a run repeats bit for bit.
Pending Collectives::reduce_slice(const Group& group, const Tensor& whole, int64_t first, int64_t count,
                                  std::string_view purpose) {
  const Tensor addends = Tensor::dense(executor_[*addends_].data, whole.dtype, group.size() - 1, 1, count);
  Collective messages{.purpose = purpose};
  for (int i = 0; i < group.size(); ++i) {
    if (i == group.index) continue;
    messages.sends.push_back(message(group.ranks[i], part_of(whole, group, i).slice_columns(first, count)));
    messages.receives.push_back(message(group.ranks[i], addends.slice_rows(std::ssize(messages.receives), 1)));
  }
  const Tensor sum = part_of(whole, group, group.index).slice_columns(first, count);
  return Pending([this, addends, sum, arrival = exchange(messages)] {
    arrival.wait();
    for (int64_t i = 0; i < addends.rows; ++i) executor_.run(ops::Add{addends.slice_rows(i, 1), sum, sum});
  });
}

Pending Collectives::all_to_all(const Group& group, const std::vector<Tensor>& sent,
                                const std::vector<Tensor>& received, std::string_view purpose) {
  Collective messages{.purpose = purpose, .group = &group};
  size_t bytes = 0;
  for (int i = 0; i < group.size(); ++i) {
    if (i == group.index) continue;
    if (sent[i].count() > 0) messages.sends.push_back(message(group.ranks[i], sent[i]));
    if (received[i].count() > 0) messages.receives.push_back(message(group.ranks[i], received[i]));
    bytes += bytes_of(sent[i]);
  }
  Pending pending = noted(Kind::exchange, group, bytes, purpose) ? Pending() : exchange(messages);
  if (!executor_.planning())
    executor_.stream().copy(received[group.index].data, sent[group.index].data, bytes_of(sent[group.index]));
  return pending;
}

void Collectives::exchange_on_host(const Collective& messages) {
  if (executor_.planning() || (messages.sends.empty() && messages.receives.empty())) return;
  transport_->exchange_on_host(messages);
}

void Collectives::sum_on_host(const Group& group, std::span<double> values, std::string_view purpose) {
  fold_on_host(group, values, purpose, [](double a, double b) { return a + b; });
}

void Collectives::max_on_host(const Group& group, std::span<double> values, std::string_view purpose) {
  fold_on_host(group, values, purpose, [](double a, double b) { return std::max(a, b); });
}

// Up a binary tree and down again, so every rank gets the same bits.
void Collectives::fold_on_host(const Group& group, std::span<double> values, std::string_view purpose,
                               double (*fold)(double, double)) {
  if (executor_.planning()) return;
  const auto whole = [&](int member) { return Message{group.ranks[member], values.data(), values.size_bytes()}; };
  std::vector<double> addend(values.size());
  std::vector<Message> children;
  for (int child = 2 * group.index + 1; child <= 2 * group.index + 2 && child < group.size(); ++child) {
    exchange_on_host({.purpose = purpose, .receives = {{group.ranks[child], addend.data(), values.size_bytes()}}});
    for (size_t i = 0; i < values.size(); ++i) values[i] = fold(values[i], addend[i]);
    children.push_back(whole(child));
  }
  if (group.index > 0) {
    exchange_on_host({.purpose = purpose, .sends = {whole((group.index - 1) / 2)}});
    exchange_on_host({.purpose = purpose, .receives = {whole((group.index - 1) / 2)}});
  }
  exchange_on_host({.purpose = purpose, .sends = children});
}

}  // namespace mbridge::graph
