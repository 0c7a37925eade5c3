#pragma once

#include <optional>

#include "core/train/data/files.hpp"

namespace mbridge::train {

struct RawRow {
  std::string_view json;  // not yet checked
  int64_t line;           // on which it starts
};

// Finds the rows of a JSONL file, or the elements of a file that is one JSON array.
class RowReader {
 public:
  explicit RowReader(const Path& path);

  // About `bytes` of rows, and none at the end.
  std::vector<RawRow> next(size_t bytes, size_t most_rows = SIZE_MAX);

  uint64_t position() const { return size() - rest_.size(); }
  uint64_t offset_of(const RawRow& row) const { return row.json.data() - file_.text().data(); }
  uint64_t size() const { return file_.text().size(); }

 private:
  std::string_view take(size_t count);
  void skip_blanks();
  RawRow next_line();
  RawRow next_element();
  void close_array_if_at_end();

  std::string name_;
  MappedFile file_;
  std::string_view rest_;
  int64_t line_ = 1;
  bool in_array_ = false;
};

}  // namespace mbridge::train
