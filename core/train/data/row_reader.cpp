#include "core/train/data/row_reader.hpp"

#include <algorithm>

#include "core/base/error.hpp"

namespace mbridge::train {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// Up to the comma or bracket that follows a JSON value.
size_t value_length(std::string_view text) {
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    } else if (depth == 0 && (c == ',' || c == ']')) {
      return i;
    } else if (c == '{' || c == '[') {
      ++depth;
    } else if (c == '}' || c == ']') {
      --depth;
    }
  }
  return text.size();
}

}  // namespace

RowReader::RowReader(const Path& path) : name_(path.string()), file_(path), rest_(file_.text()) {
  if (rest_.substr(0, 64).find('\0') != std::string_view::npos)
    fail("{} is not text in UTF-8. Save it as JSONL in UTF-8, without compression.", name_);
  skip_blanks();
  in_array_ = rest_.starts_with('[');
  if (!in_array_) return;
  take(1);
  skip_blanks();
  close_array_if_at_end();
}

std::vector<RawRow> RowReader::next(size_t bytes, size_t most_rows) {
  file_.release();
  std::vector<RawRow> rows;
  for (const uint64_t end = position() + bytes; position() < end && (in_array_ || !rest_.empty());) {
    rows.push_back(in_array_ ? next_element() : next_line());
    if (rows.size() == most_rows) break;
  }
  return rows;
}

std::string_view RowReader::take(size_t count) {
  const std::string_view taken = rest_.substr(0, count);
  rest_.remove_prefix(taken.size());
  for (size_t at = 0; (at = taken.find('\n', at)) != std::string_view::npos; ++at) ++line_;
  return taken;
}

// Files that were joined have a byte-order mark at each seam.
void RowReader::skip_blanks() {
  take(rest_.find_first_not_of(" \t\r\n"));
  while (rest_.starts_with(kByteOrderMark)) take(rest_.find_first_not_of(" \t\r\n", kByteOrderMark.size()));
}

RawRow RowReader::next_line() {
  const int64_t line = line_;
  const RawRow row{take(rest_.find('\n')), line};
  skip_blanks();
  return row;
}

RawRow RowReader::next_element() {
  if (rest_.empty()) fail("{} ends within its array, at line {}. Is it truncated?", name_, line_);
  const int64_t line = line_;
  const RawRow row{take(value_length(rest_)), line};
  if (rest_.starts_with(',')) take(1);
  skip_blanks();
  close_array_if_at_end();
  return row;
}

void RowReader::close_array_if_at_end() {
  if (!rest_.starts_with(']')) return;
  in_array_ = false;
  take(1);
  skip_blanks();
  if (!rest_.empty())
    fail("{}, line {}: more follows the array that the file starts with. Each row should be an object.", name_, line_);
}

}  // namespace mbridge::train
