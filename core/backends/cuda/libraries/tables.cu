#include "core/backends/cuda/kernels/lanes.hpp"
#include "core/backends/cuda/libraries/tables.hpp"

namespace mbridge::cuda {
namespace {

struct ExpertTableKernel {
  static constexpr int max_threads = 256;
  Product product;
  ExpertTables tables;

  MBRIDGE_DEVICE void operator()() const {
    const auto e = static_cast<int>(global_thread());
    if (e >= product.experts()) return;
    const int32_t* offsets = product.expert_offsets.at<int32_t>();
    const Product own = product.of_expert(e, offsets[e], offsets[e + 1]);
    // An expert with no tokens gets no tiles. For a weight's gradient that is right too, as nothing is added.
    const int64_t rows = own.a.rows == 0 ? 0 : own.out.rows;
    tables.shapes[e] = {static_cast<int>(rows), static_cast<int>(own.out.width), static_cast<int>(own.depth())};
    tables.a[e] = own.a.data;
    tables.b[e] = own.b.data;
    tables.out[e] = own.out.data;
    tables.a_strides[e] = own.a.row_stride;
    tables.b_strides[e] = own.b.row_stride;
    tables.out_strides[e] = own.out.row_stride;
  }
};

struct DocumentTableKernel {
  static constexpr int max_threads = 256;
  ops::Documents documents;
  DocumentTables tables;
  struct {
    const int32_t* offsets;
    int64_t row_stride;
  } sources[DocumentTables::most_tensors];

  MBRIDGE_DEVICE void operator()() const {
    const int64_t d = global_thread();
    if (d > documents.count()) return;
    const int32_t* offsets = documents.offsets.at<int32_t>();
    if (d < documents.count()) tables.query_counts[d] = offsets[d + 1] - offsets[d];
    MBRIDGE_UNROLL
    for (int i = 0; i < DocumentTables::most_tensors; ++i) {
      if (tables.starts[i] != nullptr) tables.starts[i][d] = sources[i].offsets[d] * sources[i].row_stride;
    }
  }
};

}  // namespace

bool has_kernels_for_device() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, entry<ExpertTableKernel>) == cudaSuccess;
}

ExpertTables make_expert_tables(Context& context, const Product& product) {
  const int experts = product.experts();
  const auto pointers = [&] { return context.scratch<void*>(experts); };
  const auto strides = [&] { return context.scratch<int64_t>(experts); };
  const ExpertTables tables{context.scratch<ExpertTables::Shape>(experts),
                            pointers(),
                            pointers(),
                            pointers(),
                            strides(),
                            strides(),
                            strides()};
  launch(context, threads_for(experts), ExpertTableKernel{product, tables});
  return tables;
}

DocumentTables make_document_tables(Context& context, const ops::Attention& op,
                                    std::span<const AttentionTensor> tensors) {
  const int64_t documents = op.documents.count();
  int32_t* query_counts = context.scratch<int32_t>(documents);
  DocumentTableKernel kernel{op.documents, {query_counts, op.key_counts ? op.key_counts.at<int32_t>() : query_counts}};
  for (size_t i = 0; i < tensors.size(); ++i) {
    const ops::Documents& rows = tensors[i].by_key && op.key_counts ? op.key_documents : op.documents;
    kernel.tables.starts[i] = context.scratch<int64_t>(documents + 1);
    kernel.sources[i] = {rows.offsets.at<int32_t>(), tensors[i].row_stride};
  }
  launch(context, threads_for(documents + 1), kernel);
  return kernel.tables;
}

}  // namespace mbridge::cuda
