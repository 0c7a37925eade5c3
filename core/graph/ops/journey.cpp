#include "core/graph/ops/journey.hpp"

#include <cmath>
#include <numeric>

#include "core/base/error.hpp"

namespace mbridge::graph {
namespace {

int64_t total(const std::vector<int64_t>& counts) { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }

std::vector<int32_t> admitted_choices(Executor& executor, const Routing& routing) {
  std::vector<int32_t> choices(routing.experts.count());
  executor.read(routing.experts, [&](const std::byte* values) {
    std::copy_n(reinterpret_cast<const int32_t*>(values), choices.size(), choices.begin());
  });
  if (routing.admitted) {
    executor.read(routing.admitted, [&](const std::byte* values) {
      for (size_t i = 0; i < choices.size(); ++i)
        choices[i] = reinterpret_cast<const int32_t*>(values)[i] < 0 ? -1 : choices[i];
    });
  }
  executor.synchronize();
  return choices;
}

// Tells each member how many tokens will come, and then their choices. Returns those that arrive, in order.
std::vector<int32_t> swap_choices(Pass& pass, std::vector<std::vector<int32_t>>& outgoing, int64_t top_k,
                                  Journey& journey) {
  const Group& group = pass.runtime.placement.experts;
  Collective counts{.purpose = "the number of tokens for its experts"},
      choices{.purpose = "the tokens for its experts"};
  for (int i = 0; i < group.size(); ++i) {
    if (i == group.index) continue;
    counts.sends.push_back({group.ranks[i], &journey.sent[i], sizeof(int64_t)});
    counts.receives.push_back({group.ranks[i], &journey.received[i], sizeof(int64_t)});
  }
  journey.received[group.index] = journey.sent[group.index];
  pass.runtime.collectives.exchange_on_host(counts);

  std::vector<int32_t> incoming(total(journey.received) * top_k);
  int32_t* next = incoming.data();
  for (int i = 0; i < group.size(); next += journey.received[i++] * top_k) {
    if (i == group.index) {
      std::copy(outgoing[i].begin(), outgoing[i].end(), next);
      continue;
    }
    choices.sends.push_back({group.ranks[i], outgoing[i].data(), outgoing[i].size() * sizeof(int32_t)});
    choices.receives.push_back({group.ranks[i], next, journey.received[i] * top_k * sizeof(int32_t)});
  }
  pass.runtime.collectives.exchange_on_host(choices);
  return incoming;
}

std::vector<int64_t> shared_out(int64_t count, int members) {
  std::vector<int64_t> shares(members, ceil_div(count, members));
  return shares;
}

std::vector<Tensor> cut_rows(const Tensor& rows, const std::vector<int64_t>& counts) {
  std::vector<Tensor> parts;
  int64_t first = 0;
  for (const int64_t count : counts) parts.push_back(rows.slice_rows(std::exchange(first, first + count), count));
  return parts;
}

}  // namespace

Journey::Journey(Pass& pass, const Routing& routing) {
  const Placement& placement = pass.runtime.placement;
  const int members = placement.experts.size(), parts = placement.expert_tensor.size();
  const int64_t top_k = routing.experts.width, local = routing.expert_count / placement.expert_blocks();
  const int64_t destinations = std::min<int64_t>(top_k, placement.expert_blocks()) * parts;

  // Room for every token choosing this rank would be many times what is ever used.
  const int64_t most_tokens = pass.runtime.bounds.padded(pass.runtime.bounds.tokens) / placement.tokens.size();
  const int64_t fair_rows = most_tokens * top_k * parts;
  const int64_t room = std::min<int64_t>(most_tokens * members * std::min(top_k, local),
                                         std::llround(static_cast<double>(fair_rows) * pass.runtime.arrival_factor));

  const std::vector<int32_t> choices = admitted_choices(pass.executor, routing);
  std::vector<int32_t> places(routing.experts.rows * destinations, -1), incoming;
  if (pass.executor.planning()) {
    sent = shared_out(most_tokens * destinations, members);
    received = shared_out(std::min(room, most_tokens * members), members);
    incoming.resize(total(received) * top_k);
    expert_rows = room;
  } else {
    std::vector<std::vector<int32_t>> outgoing(members), tokens(members);
    for (int32_t t = 0; t < routing.experts.rows; ++t) {
      for (int64_t j = 0; j < top_k; ++j) {
        const int32_t expert = choices[t * top_k + j];
        for (int64_t i = expert / local * parts; expert >= 0 && i < (expert / local + 1) * parts; ++i) {
          if (tokens[i].empty() || tokens[i].back() != t) tokens[i].push_back(t);
          outgoing[i].resize(tokens[i].size() * top_k, -1);
          outgoing[i][(tokens[i].size() - 1) * top_k + j] = expert;
        }
      }
    }
    std::vector<int64_t> used(routing.experts.rows);
    int32_t row = 0;
    for (const std::vector<int32_t>& each : tokens) {
      for (const int32_t t : each) places[t * destinations + used[t]++] = row++;
      sent.push_back(std::ssize(each));
    }
    received.resize(members);
    incoming = swap_choices(pass, outgoing, top_k, *this);
    expert_rows = std::count_if(incoming.begin(), incoming.end(), [](int32_t expert) { return expert >= 0; });
  }
  if (expert_rows > room) {
    fail(
        "the experts of rank {} were chosen {:.1f} times as often as their fair share, and have room for {}. Raise "
        "model.moe_arrival_factor, or set model.moe_expert_capacity_factor, and resume.",
        placement.world.own(), static_cast<double>(expert_rows) / static_cast<double>(fair_rows),
        pass.runtime.arrival_factor);
  }
  slots = pass.executor.upload(places, destinations);
  experts = pass.executor.upload(incoming, top_k);
}

Value travel(Pass& pass, const Value& rows, const std::shared_ptr<const Journey>& journey, bool home) {
  const auto start = [&pass, journey](const Tensor& from, const Tensor& to, bool back) {
    return pass.runtime.collectives.all_to_all(
        pass.runtime.placement.experts, cut_rows(from, back ? journey->received : journey->sent),
        cut_rows(to, back ? journey->sent : journey->received), "the rows of experts");
  };
  const Value arriving = pass.result({rows.dtype, total(home ? journey->sent : journey->received), 1, rows.width}, {},
                                     rows.gradient != nullptr);
  const Pending arrival = start(rows, arriving, home);

  struct Returning {
    Array from, to;
    Pending arrival;
  };
  const auto returning = std::make_shared<Returning>();
  if (rows.gradient) {
    pass.on_backward([&pass, returning, port = rows.port()] {
      const Returning gradient = std::exchange(*returning, {});
      gradient.arrival.wait();
      port.add(pass.executor, gradient.to);
    });
  }
  Value later;
  later.await = [&pass, start, home, arriving, arrival, returning, sent = Array(rows)] {
    arrival.wait();
    pass.on_backward(arriving, [&pass, start, home, returning, extent = Extent::of(sent)](const Array& dy) {
      *returning = {dy, pass.executor.allocate(extent), {}};
      returning->arrival = start(returning->from, returning->to, !home);
    });
    return arriving;
  };
  return later;
}

}  // namespace mbridge::graph
