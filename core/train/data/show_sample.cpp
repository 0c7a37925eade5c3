#include <fmt/format.h>

#include <algorithm>

#include "core/base/text.hpp"
#include "core/train/data/dataset.hpp"
#include "core/train/data/tokenizer.hpp"

namespace mbridge::train {
namespace {

// `labels[i]` says whether `ids[i + 1]` carries loss.
std::string show_document(std::span<const int32_t> ids, std::span<const int32_t> labels,
                          std::optional<Tokenizer>& tokenizer) {
  // A token's text depends on those before it, so the marks are placed by decoding ever longer starts.
  const auto text_up_to = [&](size_t count) {
    return tokenizer ? tokenizer->decode(ids.first(count), false) : fmt::format("{}", fmt::join(ids.first(count), " "));
  };
  const std::string whole = text_up_to(ids.size());
  std::string marked;
  size_t copied = 0;
  bool inside = false;
  for (size_t i = 1; i <= ids.size(); ++i) {
    if (inside == (i < ids.size() && labels[i - 1] != kNoLabel)) continue;
    size_t end = std::ranges::mismatch(whole, text_up_to(i)).in1 - whole.begin();
    while (end > 0 && (whole[end] & 0xC0) == 0x80) --end;  // to the start of a character
    end = std::max(copied, end + (tokenizer || inside ? 0 : 1));
    marked.append(whole, copied, end - copied) += inside ? "⟧" : "⟦";
    copied = end;
    inside = !inside;
  }
  return printable(marked.append(whole, copied));
}

// A run of placeholders is shown as one, with its length.
std::string with_runs_counted(std::string_view text, const std::string& placeholder) {
  std::string shown;
  for (size_t start = 0; (start = text.find(placeholder)) != std::string_view::npos;) {
    shown += text.substr(0, start);
    int64_t count = 0;
    // Some tokenizers put a space between tokens.
    for (; count == 0 || start == 0 || (start == 1 && text[0] == ' '); start = text.find(placeholder), ++count)
      text.remove_prefix(start + placeholder.size());
    shown += fmt::format("{}×{}", placeholder, count);
  }
  return shown.append(text);
}

}  // namespace

std::string show_sample(const Sample& sample, const Recipe::Dataset& dataset, const DataContext& context) {
  std::optional<Tokenizer> tokenizer;
  if (const Path folder = tokenizer_folder(dataset, context); holds_tokenizer(folder)) tokenizer.emplace(folder);
  std::string text;
  size_t start = 0;
  for (size_t i = 0; i < sample.lengths.size(); start += sample.lengths[i++]) {
    const auto ids = std::span(sample.ids).subspan(start, sample.lengths[i]);
    const auto labels = std::span(sample.labels).subspan(start, ids.size());
    if (context.scoring) {
      // The token that is scored is marked, as if it were the one to predict.
      text += fmt::format("--- text {} of {}: {} tokens, ⟦scored⟧ at one\n{}\n", i + 1, sample.lengths.size(),
                          ids.size(), show_document(ids, labels.subspan(1), tokenizer));
      continue;
    }
    text +=
        fmt::format("--- document {} of {}: {} tokens, {} with ⟦loss⟧\n{}\n", i + 1, sample.lengths.size(), ids.size(),
                    labels.size() - std::ranges::count(labels, kNoLabel), show_document(ids, labels, tokenizer));
  }
  if (context.scoring)
    text += fmt::format("--- {}: {}\n", context.scoring->texts() == 2 ? "margins" : "labels",
                        fmt::join(sample.targets, " "));
  if (!context.images || !tokenizer || sample.image_names.empty()) return text;
  if (const std::string placeholder = tokenizer->decode({&context.images->token, 1}, false); !placeholder.empty())
    text = with_runs_counted(text, placeholder);
  for (size_t i = 0; i < sample.image_names.size(); ++i) {
    text += fmt::format("--- image {} of {}: {} rows of {} patches, from {}\n", i + 1, sample.image_names.size(),
                        sample.grids[3 * i + 1], sample.grids[3 * i + 2], printable(sample.image_names[i]));
  }
  return text;
}

}  // namespace mbridge::train
