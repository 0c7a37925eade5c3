#include "core/graph/ops/journey.hpp"

#include <cmath>
#include <numeric>

namespace mbridge::graph {
namespace {

int64_t total(const std::vector<int64_t>& counts) { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }

std::vector<int32_t> admitted_choices(Executor& executor, const Routing& routing) {
  std::vector<int32_t> choices(executor.planning() ? 0 : routing.experts.count());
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
  journey.received.resize(group.size());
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

struct Fanout {
  int64_t top_k;
  int64_t experts;       // on each rank
  int64_t parts;         // the ranks that share each expert
  int64_t destinations;  // the most for a token
};

// Gives each member the choices of the tokens that go to it. Returns each token's rows among all that are sent.
std::vector<int32_t> address_tokens(const std::vector<int32_t>& choices, const Fanout& f,
                                    std::vector<std::vector<int32_t>>& outgoing) {
  const int64_t count = std::ssize(choices) / f.top_k;
  std::vector<std::vector<int64_t>> tokens(outgoing.size());
  for (int64_t i = 0; i < std::ssize(choices); ++i) {
    const int64_t first = choices[i] / f.experts * f.parts;
    for (int64_t member = first; choices[i] >= 0 && member < first + f.parts; ++member) {
      if (tokens[member].empty() || tokens[member].back() != i / f.top_k) tokens[member].push_back(i / f.top_k);
      outgoing[member].resize(tokens[member].size() * f.top_k, -1);
      *(outgoing[member].end() - f.top_k + i % f.top_k) = choices[i];
    }
  }
  std::vector<int32_t> places(count * f.destinations, -1), used(count);
  int32_t row = 0;
  for (const std::vector<int64_t>& each : tokens) {
    for (const int64_t token : each) places[token * f.destinations + used[token]++] = row++;
  }
  return places;
}

std::vector<Tensor> cut_rows(const Tensor& rows, const std::vector<int64_t>& counts) {
  std::vector<Tensor> parts;
  parts.reserve(counts.size());
  int64_t first = 0;
  for (const int64_t count : counts) parts.push_back(rows.slice_rows(std::exchange(first, first + count), count));
  return parts;
}

}  // namespace

Journey::Journey(Pass& pass, const Routing& routing, int64_t wave) {
  const Placement& placement = pass.runtime.placement;
  const int members = placement.experts.size(), parts = placement.expert_tensor.size();
  const int64_t top_k = routing.experts.width, local = routing.expert_count / placement.expert_blocks();
  const int64_t destinations = std::min<int64_t>(top_k, placement.expert_blocks()) * parts;

  // Room for every token choosing this rank would be many times what is ever used.
  const int64_t all_tokens = pass.runtime.bounds.padded(pass.runtime.bounds.tokens) / placement.tokens.size();
  const int64_t most_tokens = ceil_div(all_tokens, pass.runtime.waves);
  const int64_t fair_rows = most_tokens * top_k * parts;
  const int64_t most_rows = most_tokens * members * std::min(top_k, local);
  const int64_t room =
      std::min<int64_t>(most_rows, std::llround(static_cast<double>(fair_rows) * pass.runtime.arrival_factor));

  std::vector<int32_t> choices = admitted_choices(pass.executor, routing);
  for (int64_t i = 0; i < std::ssize(choices); ++i)
    choices[i] = i / top_k % pass.runtime.waves == wave ? choices[i] : -1;
  std::vector<int32_t> places, incoming;
  if (pass.executor.planning()) {
    sent.assign(members, ceil_div(most_tokens * destinations, members));
    received.assign(members, ceil_div(std::min(room, most_tokens * members), members));
    expert_rows = room;
  } else {
    std::vector<std::vector<int32_t>> outgoing(members);
    places = address_tokens(choices, {top_k, local, parts, destinations}, outgoing);
    for (const std::vector<int32_t>& each : outgoing) sent.push_back(std::ssize(each) / top_k);
    incoming = swap_choices(pass, outgoing, top_k, *this);
    expert_rows = std::count_if(incoming.begin(), incoming.end(), [](int32_t expert) { return expert >= 0; });
  }
  // If a rank has no room, none sends anything. The step then runs to its end, and is void.
  std::array<double, 1> demand{expert_rows > room ? static_cast<double>(expert_rows) / static_cast<double>(fair_rows)
                                                  : 0};
  if (room < most_rows) pass.runtime.collectives.max_on_host(placement.experts, demand, "whether experts have room");
  if (demand[0] > 0) {
    pass.task.tally->overflow = std::max(pass.task.tally->overflow, demand[0]);
    sent = received = std::vector<int64_t>(members);
    std::fill(places.begin(), places.end(), -1);
    incoming.clear();
    expert_rows = 0;
  }
  slots = pass.executor.upload(places, routing.experts.rows, destinations);
  experts = pass.executor.upload(incoming, total(received), top_k);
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
    return Value(arriving);
  };
  return later;
}

}  // namespace mbridge::graph
