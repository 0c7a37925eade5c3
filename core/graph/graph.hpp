#pragma once

#include <optional>

#include "core/registry/architecture.hpp"

namespace mbridge::graph {

// What an op does with a parameter. That decides how it starts, whether it decays, and its dtype.
enum class Role : uint8_t {
  table,
  matrix,
  bias,
  gain,
  sinks,
  steering,
  taps,
  a_log,
  dt_bias,
  skip,
  offset,   // a gain less a constant, or anything else that starts at zero in float32
  carried,  // no op computes with it
  left,
  right,
  magnitude
};

// Whole sections of a matrix gain scale * left x right. With a magnitude, that is DoRA.
struct LowRank {
  size_t first_section, section_count;
  int64_t rank = 0;
  double scale = 1;
  bool shared = false;  // by all experts
  size_t left = 0, right = 0;
  std::optional<size_t> magnitude;
};

// A parameter of the whole model, as [experts, rows, columns] with the first and last perhaps left out.
struct Parameter {
  enum class Cut : uint8_t { none, rows, columns };

  std::string name;
  Dims shape;
  Role role = Role::matrix;
  bool has_experts = false;
  bool of_experts = false;  // so is an adapter that they share
  Cut cut = Cut::none;      // by tensor parallelism

  // Rows that are cut on their own. Megatron interleaves them in `groups`; here each lies whole.
  std::vector<int64_t> sections;
  int64_t groups = 1;

  std::vector<size_t> segments;  // that use it, in order
  bool trainable = false;
  std::vector<LowRank> adapters;

  int64_t experts() const { return has_experts ? shape[0] : 1; }
  int row_axis() const { return has_experts ? 1 : 0; }
  int64_t rows() const { return shape[row_axis()]; }
  int64_t columns() const { return element_count(shape) / experts() / rows(); }
  bool is_adapter() const { return role >= Role::left; }
  bool decays() const;
  DType dtype(DType compute) const;
};

// Consecutive rows of a parameter, as it is stored and as the runtime orders them.
struct RowRun {
  size_t section;
  int64_t stored_row, row, rows;
};
std::vector<RowRun> row_runs(const Parameter& parameter);

struct OpKind;

// What a value has a row for. Patches lie in images as tokens do in documents, and ranks share them in the same way.
enum class Rows : uint8_t { tokens, patches };

// The aligner turns what the tower makes of an image into tokens.
enum class Part : uint8_t { language, tower, aligner };

struct Node : DescribedOp {
  const OpKind* kind = nullptr;
  size_t index = 0;
  size_t segment = 0;
  size_t last_use = 0;                            // the last node that reads its result
  std::shared_ptr<const OpDefinition> plugin_op;  // if it is a plugin's own
  Rows rows = Rows::tokens;                       // of its result

  double real(const std::string& option) const;
  int64_t count(const std::string& option, int64_t least = 1) const;
  bool flag(const std::string& option) const { return options.contains(option) && real(option) != 0; }
};

// Nodes that run together: the embedding, a layer, a head, or a block of a tower or an aligner.
struct Segment {
  std::string name;
  size_t begin = 0, end = 0;
  bool is_layer = false;
  int64_t depth = 0;  // 0 for the model itself, and from 1 on for its multi-token prediction blocks
  std::vector<size_t> parameters;
  Part part = Part::language;
};

// A plugin's forward pass, checked as far as it can be without sizes.
struct Graph {
  Graph(const Architecture& architecture, const Description& description);

  // The factors become parameters of their own, after those of the description.
  void add_adapter(size_t parameter, LowRank adapter, bool is_dora);

  size_t main_segments() const;  // those of depth 0
  int64_t predictions() const { return segments.back().depth + 1; }
  Part part_of(const Parameter& parameter) const { return segments[parameter.segments[0]].part; }

  std::string origin;  // for messages
  std::vector<Node> nodes;
  std::vector<Segment> segments;
  std::vector<Parameter> parameters;
  std::optional<Description::Images> images;
};

}  // namespace mbridge::graph
