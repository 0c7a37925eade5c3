#include "core/train/live/agreement.hpp"

#include <array>
#include <cstring>
#include <numeric>

namespace mbridge::live {
namespace {

// Of a fixed size, so that it takes one message.
struct Word {
  bool is_problem = false;
  std::array<char, 1023> text{};

  static Word of(bool is_problem, const std::string& text) {
    Word word{is_problem};
    text.copy(word.text.data(), word.text.size() - 1);
    return word;
  }
};

std::string text_of(const std::exception_ptr& problem) {
  try {
    std::rethrow_exception(problem);
  } catch (const std::exception& error) {
    return error.what();
  }
}

Word verdict_on(const std::vector<Word>& words) {
  for (size_t rank = 0; rank < words.size(); ++rank) {
    if (words[rank].is_problem) return Word::of(true, fmt::format("rank {}: {}", rank, words[rank].text.data()));
  }
  for (size_t rank = 1; rank < words.size(); ++rank) {
    if (words[rank].text == words[0].text) continue;
    return Word::of(true,
                    fmt::format("rank 0 is at {}, but rank {} at {}. All ranks must make the same calls, with the "
                                "same model and options.",
                                words[0].text.data(), rank, words[rank].text.data()));
  }
  return {};
}

void broadcast(const Ranks& ranks, void* data, size_t bytes) {
  graph::Collective messages{.purpose = "the word of rank 0 on the weights"};
  if (ranks.world.index > 0) messages.receives.push_back({0, data, bytes});
  for (int other = 1; ranks.world.index == 0 && other < ranks.world.size(); ++other)
    messages.sends.push_back({other, data, bytes});
  ranks.exchange(std::move(messages));
}

// `parts` has a place for each rank's bytes. Rank 0 gets them all.
void collect(const Ranks& ranks, const std::vector<graph::Message>& parts) {
  graph::Collective messages{.purpose = "its word on the weights"};
  const graph::Message& own = parts[ranks.world.index];
  if (ranks.world.index > 0) messages.sends.push_back({0, own.data, own.bytes});
  if (ranks.world.index == 0) messages.receives.assign(parts.begin() + 1, parts.end());
  ranks.exchange(std::move(messages));
}

template <class T>
void collect(const Ranks& ranks, std::vector<T>& values) {
  std::vector<graph::Message> parts;
  parts.reserve(values.size());
  for (int rank = 0; rank < ranks.world.size(); ++rank) parts.push_back({rank, &values[rank], sizeof(T)});
  collect(ranks, std::as_const(parts));
}

}  // namespace

void Ranks::exchange(graph::Collective messages) const {
  for (std::vector<graph::Message>* list : {&messages.sends, &messages.receives}) {
    std::erase_if(*list, [](const graph::Message& message) { return message.bytes == 0; });
    for (graph::Message& message : *list) message.peer = world.ranks[message.peer];
  }
  if (messages.sends.empty() && messages.receives.empty()) return;
  try {
    transport->exchange_on_host(messages);
  } catch (const std::exception& error) {
    throw Disagreement(error.what());
  }
}

std::vector<std::string> Ranks::gather(const std::string& own) const {
  std::vector<size_t> sizes(world.size(), own.size());
  collect(*this, sizes);
  broadcast(*this, sizes.data(), sizes.size() * sizeof(size_t));
  std::string all(std::accumulate(sizes.begin(), sizes.end(), size_t{0}), '\0');
  std::vector<graph::Message> parts;
  for (size_t rank = 0, at = 0; rank < sizes.size(); at += sizes[rank++])
    parts.push_back({static_cast<int>(rank), all.data() + at, sizes[rank]});
  own.copy(static_cast<char*>(parts[world.index].data), own.size());
  collect(*this, std::as_const(parts));
  broadcast(*this, all.data(), all.size());
  std::vector<std::string> each;
  each.reserve(parts.size());
  for (const graph::Message& part : parts) each.emplace_back(static_cast<const char*>(part.data), part.bytes);
  return each;
}

void Ranks::agree(const std::string& subject, const std::exception_ptr& problem) const {
  std::vector<Word> words(world.size(), Word::of(problem != nullptr, problem ? text_of(problem) : subject));
  collect(*this, words);
  Word verdict = verdict_on(words);
  broadcast(*this, &verdict, sizeof verdict);
  if (problem) std::rethrow_exception(problem);
  if (verdict.is_problem) throw Disagreement(verdict.text.data());
}

void Ranks::together(const std::string& subject, const std::function<void()>& work) const {
  std::exception_ptr problem;
  try {
    work();
  } catch (const std::exception&) {
    problem = std::current_exception();
  }
  agree(subject, problem);
}

}  // namespace mbridge::live
