#include "core/backends/cuda/libraries/cudnn.hpp"

#include <cudnn_frontend.h>

#include <map>

#include "core/backends/cuda/libraries/tables.hpp"
#include "core/backends/cuda/runtime.hpp"
#include "core/base/log.hpp"

namespace mbridge::cuda {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

using Tensors = std::span<const AttentionTensor>;

// The order of an op's tensors. The forward pass stops after log_sums.
enum Role { q, k, v, y, log_sums, dy, dq, dk, dv };

// The ids by which a graph knows its buffers.
int64_t data_id(size_t role) { return 1 + static_cast<int64_t>(role); }
int64_t starts_id(size_t role) { return 101 + static_cast<int64_t>(role); }
constexpr int64_t query_lengths_id = 201, key_lengths_id = 202;

void check(cudnnStatus_t status, const char* doing) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN failed while {}: {}", doing, cudnnGetErrorString(status));
}

// A batch whose documents all have the greatest length needs no tables, and cuDNN has faster kernels for it.
enum class Batch { uniform, ragged };

// Describes one pass: for a uniform batch, or for any batch of up to `most_tokens` tokens.
class Builder {
 public:
  Builder(const ops::Attention& op, Tensors tensors, Batch batch, int64_t most_tokens)
      : op_(op),
        tensors_(tensors),
        ragged_(batch == Batch::ragged),
        most_tokens_(most_tokens),
        graph_(std::make_shared<fe::graph::Graph>()) {}

  std::shared_ptr<fe::graph::Graph> build() {
    graph_->set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (tensors_.size() <= dy) {
      auto attributes = masked<fe::graph::SDPA_attributes>().set_generate_stats(true);
      const auto [out, statistics] = graph_->sdpa(input(q), input(k), input(v), attributes);
      describe(out, y)->set_output(true);
      describe(statistics, log_sums)->set_output(true);
    } else {
      auto attributes = masked<fe::graph::SDPA_backward_attributes>();
      if (ragged_) attributes.set_max_total_seq_len_q(most_tokens_).set_max_total_seq_len_kv(most_tokens_);
      const auto gradients =
          graph_->sdpa_backward(input(q), input(k), input(v), input(y), input(dy), input(log_sums), attributes);
      for (const Role role : {dq, dk, dv}) describe(gradients[role - dq], role)->set_output(true);
    }
    return graph_;
  }

 private:
  Node table(int64_t id, int64_t entries, fe::DataType_t type) {
    return graph_->tensor(fe::graph::Tensor_attributes()
                              .set_uid(id)
                              .set_dim({entries, 1, 1, 1})
                              .set_stride({1, 1, 1, 1})
                              .set_data_type(type));
  }

  // cuDNN sees [documents, heads, longest, width], with each document starting where its table says.
  Node describe(Node node, Role role) {
    const AttentionTensor& tensor = tensors_[role];
    const ops::Documents& rows = tensor.by_key && op_.key_counts ? op_.key_documents : op_.documents;
    const int64_t documents = rows.count(), longest = round_up(rows.longest, ragged_ ? 128 : 1);
    node->set_uid(data_id(role))
        .set_dim({documents, tensor.heads, longest, tensor.width})
        .set_stride({longest * tensor.row_stride, tensor.head_stride, tensor.row_stride, 1})
        .set_data_type(role == log_sums ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16);
    if (ragged_) node->set_ragged_offset(table(starts_id(role), documents + 1, fe::DataType_t::INT64));
    return node;
  }

  Node input(Role role) { return describe(graph_->tensor(fe::graph::Tensor_attributes()), role); }

  template <class Attributes>
  Attributes masked() {
    Attributes attributes;
    attributes.set_attn_scale(op_.scale);
    op_.key_counts ? attributes.set_causal_mask_bottom_right(op_.causal) : attributes.set_causal_mask(op_.causal);
    if (ragged_) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(table(query_lengths_id, op_.documents.count(), fe::DataType_t::INT32))
          .set_seq_len_kv(table(key_lengths_id, op_.documents.count(), fe::DataType_t::INT32));
    }
    if (has_window(op_)) attributes.set_diagonal_band_left_bound(static_cast<int>(op_.window));
    return attributes;
  }

  const ops::Attention& op_;
  Tensors tensors_;
  bool ragged_;
  int64_t most_tokens_;
  std::shared_ptr<fe::graph::Graph> graph_;
};

}  // namespace

class Cudnn::Graphs {
 public:
  Graphs() { check(cudnnCreate(&handle_), "starting"); }
  Graphs(const Graphs&) = delete;
  ~Graphs() {
    graphs_.clear();
    cudnnDestroy(handle_);
  }

  bool run(Context& context, const ops::Attention& op, Tensors tensors) {
    for (size_t role = 0; role < tensors.size(); ++role) {
      if (role != log_sums && (tensors[role].dtype != DType::bf16 || !is_aligned(tensors[role]))) return false;
    }
    const bool uniform =
        op.q.rows == op.documents.count() * op.documents.longest && op.documents.longest > 1 && !op.key_counts;
    if (!uniform) return run(context, op, tensors, Batch::ragged);
    if (context.preparing()) run(context, op, tensors, Batch::ragged);  // for later calls with fewer tokens
    return run(context, op, tensors, Batch::uniform) || run(context, op, tensors, Batch::ragged);
  }

 private:
  bool run(Context& context, const ops::Attention& op, Tensors tensors, Batch batch) {
    const fe::graph::Graph* graph = find(op, tensors, batch);
    if (graph == nullptr) return false;
    context.note("cuDNN");
    const Context::Scope scope(context);
    const auto tables = batch == Batch::ragged ? make_document_tables(context, op, tensors) : DocumentTables{};
    void* workspace = context.scratch<std::byte>(graph->get_workspace_size());
    if (context.preparing()) return true;

    std::unordered_map<int64_t, void*> buffers;
    for (size_t role = 0; role < tensors.size(); ++role) buffers[data_id(role)] = tensors[role].data;
    if (batch == Batch::ragged) {
      buffers[query_lengths_id] = tables.query_counts;
      buffers[key_lengths_id] = tables.key_counts;
      for (size_t role = 0; role < tensors.size(); ++role) buffers[starts_id(role)] = tables.starts[role];
    }
    check(cudnnSetStream(handle_, stream_of(context)), "choosing a stream");
    auto status = graph->execute(handle_, buffers, workspace);
    if (status.is_bad()) fail("cuDNN failed while running attention: {}", status.get_message());
    return true;
  }

  // Building compiles a kernel, so a graph made for more tokens is used again for fewer.
  const fe::graph::Graph* find(const ops::Attention& op, Tensors tensors, Batch batch) {
    std::vector<int64_t> key{static_cast<int>(batch),  op.documents.count(),       op.documents.longest,
                             op.key_documents.longest, op.causal ? op.window : -1, bits_of(op.scale)};
    for (const Tensor& t : tensors) key.insert(key.end(), {t.heads, t.width, t.row_stride, t.head_stride});
    auto& by_tokens = graphs_[key];
    const int64_t most_tokens = round_up(std::max(op.q.rows, op.k.rows), 128);
    if (const auto known = by_tokens.lower_bound(most_tokens); known != by_tokens.end()) return known->second.get();

    auto graph = Builder(op, tensors, batch, most_tokens).build();
    if (auto status = graph->build(handle_, {fe::HeurMode_t::A}); status.is_bad()) {
      log::warning("cuDNN cannot run this attention on {} documents, so a slower kernel will: {}",
                   batch == Batch::ragged ? "unequal" : "equal", status.get_message());
      graph = nullptr;
    }
    return (by_tokens[most_tokens] = graph).get();
  }

  cudnnHandle_t handle_ = nullptr;
  std::map<std::vector<int64_t>, std::map<int64_t, std::shared_ptr<fe::graph::Graph>>> graphs_;
};

Cudnn::Cudnn() : graphs_(std::make_unique<Graphs>()) {}
Cudnn::~Cudnn() = default;

std::string Cudnn::version() {
  const size_t number = cudnnGetVersion();
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

bool Cudnn::attend(Context& context, const ops::Attention& op) {
  const AttentionTensor tensors[] = {{op.q}, {op.k, true}, {op.v, true}, {op.y}, {op.log_sums}};
  return graphs_->run(context, op, tensors);
}

bool Cudnn::attend(Context& context, const ops::AttentionBackward& op) {
  const ops::Attention& f = op.forward;
  const AttentionTensor tensors[] = {{f.q},   {f.k, true}, {f.v, true},   {f.y},        {f.log_sums},
                                     {op.dy}, {op.dq},     {op.dk, true}, {op.dv, true}};
  return graphs_->run(context, f, tensors);
}

}  // namespace mbridge::cuda
