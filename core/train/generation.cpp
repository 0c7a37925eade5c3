#include "core/train/generation.hpp"

#include "core/train/data/permutation.hpp"

namespace mbridge::train {
namespace {

constexpr int64_t kPromptChunk = 1024;

}  // namespace

// The requests of one run, in the places of the cache.
class Generator::Session {
 public:
  Session(Generator& generator, std::span<const Request> requests, const Take& take)
      : generator_(generator), requests_(requests), take_(take), places_(generator.at_once_) {}

  // One pass through the model, with a token of each completion and a chunk of the prompts. False if all are done.
  bool advance() {
    admit();
    graph::Batch batch;
    std::vector<size_t> fed;
    int64_t room = generator_.prompt_chunk_;
    for (size_t i = 0; i < places_.size(); ++i) {
      Place& place = places_[i];
      const int64_t count = place.made > 0 ? std::ssize(place.waiting) : std::min(std::ssize(place.waiting), room);
      room -= place.made > 0 ? 0 : count;
      batch.ids.insert(batch.ids.end(), place.waiting.begin(), place.waiting.begin() + count);
      batch.lengths.push_back(static_cast<int32_t>(count));
      batch.earlier.push_back(count > 0 ? place.seen : 0);
      place.waiting = place.waiting.subspan(count);
      place.seen += static_cast<int32_t>(count);
      if (count > 0) fed.push_back(i);
    }
    if (fed.empty()) return false;

    std::vector<std::pair<size_t, int32_t>> drawn;
    graph::Task task = generator_.task();
    task.take_logits = [&, next = fed.begin()](const float* scores, int64_t rows) mutable {
      const auto ids = static_cast<size_t>(generator_.predictor_.vocabulary);
      for (int64_t row = 0; row < rows; ++row, ++next) {
        if (!places_[*next].waiting.empty()) continue;
        drawn.emplace_back(*next, draw(places_[*next], {scores + row * ids, ids}));
        for (const size_t i : places_[*next].followers)
          drawn.emplace_back(i, draw(places_[i], {scores + row * ids, ids}));
      }
    };
    generator_.predictor_.run(batch, task);
    for (const auto& [i, token] : drawn) accept(i, token);
    return true;
  }

 private:
  struct Place {
    std::optional<size_t> request;
    std::span<const int32_t> waiting;  // the rest of the prompt, or `last`
    std::vector<size_t> followers;     // the places that wait for this one to read their prompt
    int32_t seen = 0, last = 0;
    int64_t made = 0;
  };

  // Those that share a prompt come in together, unless they are more than there are places.
  void admit() {
    std::vector<size_t> free;
    for (size_t i = places_.size(); i-- > 0;) {
      if (!places_[i].request) free.push_back(i);
    }
    while (next_ < requests_.size()) {
      const std::span<const int32_t> prompt = requests_[next_].prompt;
      if (prompt.empty()) throw UsageError("the prompt has no tokens");
      if (std::ssize(prompt) > generator_.longest_prompt_) throw std::logic_error("a prompt is longer than planned");
      size_t count = 1;
      while (count < places_.size() && next_ + count < requests_.size() &&
             requests_[next_ + count].prompt.data() == prompt.data() &&
             requests_[next_ + count].prompt.size() == prompt.size())
        ++count;
      if (count > free.size()) return;
      const size_t leader = free.back();
      generator_.predictor_.forget(static_cast<int64_t>(leader));
      for (; count > 0; --count, free.pop_back()) {
        places_[free.back()] = {next_++};
        if (free.back() != leader) places_[leader].followers.push_back(free.back());
      }
      places_[leader].waiting = prompt;
    }
  }

  // The noise depends on the request alone, and not on what runs beside it.
  int32_t draw(const Place& place, std::span<const float> scores) const {
    const uint64_t bits = mix(requests_[*place.request].seed, place.made);
    return choose_token(scores, generator_.sampling_, static_cast<double>(bits >> 11) * 0x1p-53);
  }

  void accept(size_t i, int32_t token) {
    Place& place = places_[i];
    for (const size_t follower : std::exchange(place.followers, {})) {
      generator_.predictor_.copy_cache(static_cast<int64_t>(i), static_cast<int64_t>(follower), place.seen);
      places_[follower].seen = place.seen;
    }
    place.last = token;
    place.waiting = {&place.last, 1};
    if (!take_(*place.request, token) || ++place.made == generator_.sampling_.most_tokens) place = {};
  }

  Generator& generator_;
  std::span<const Request> requests_;
  const Take& take_;
  std::vector<Place> places_;
  size_t next_ = 0;
};

Generator::Generator(const Model& model, DType dtype, Backend& backend, const Sampling& sampling, int64_t at_once,
                     int64_t longest_prompt, const Holding& holding)
    : sampling_(sampling),
      at_once_(at_once),
      longest_prompt_(std::max<int64_t>(longest_prompt, 1)),
      prompt_chunk_(std::min(longest_prompt_ * at_once, kPromptChunk)),
      predictor_(model, dtype, backend,
                 {.tokens = prompt_chunk_ + at_once - 1,
                  .documents = at_once,
                  .longest = std::min(longest_prompt_, prompt_chunk_),
                  .cached = longest_prompt_ + sampling.most_tokens},
                 task(), holding) {}

graph::Task Generator::task() const {
  return {.take_logits = [](const float* /*scores*/, int64_t /*rows*/) {},
          .only_last_tokens = true,
          .temperature = sampling_.temperature};
}

void Generator::run(std::span<const Request> requests, const Take& take) {
  for (Session session(*this, requests, take); session.advance();) {
  }
}

void generate(const Model& model, DType dtype, Backend& backend, const std::vector<int32_t>& prompt,
              const Sampling& sampling, const std::function<bool(int32_t)>& take) {
  const Generator::Request request{prompt, sampling.seed};
  Generator(model, dtype, backend, sampling, 1, std::ssize(prompt), {Holding::Kind::loaded})
      .run({&request, 1}, [&](size_t /*request*/, int32_t token) { return take(token); });
}

}  // namespace mbridge::train
