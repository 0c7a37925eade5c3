#include "core/formats/pickle_writer.hpp"
#include "core/formats/torch_dist_index.hpp"

namespace mbridge::torch_dist {
namespace {

using pickle::Op;
using pickle::Writer;

constexpr std::string_view kMetadata = "torch.distributed.checkpoint.metadata";

void write_size(Writer& out, std::string_view field, const Dims& dims) {
  out.word(field).global("torch", "Size").tuple_of(dims).op(Op::tuple1).op(Op::reduce);
}

void write_tensor(Writer& out, const Index::Tensor& tensor) {
  out.word(tensor.info.name).begin_object(kMetadata, "TensorStorageMetadata");
  // The state is a tuple: dtype, layout, requires_grad, memory format, pin_memory.
  out.word("properties")
      .instance(kMetadata, "TensorProperties")
      .op(Op::mark)
      .global("torch", name_of(tensor.info.dtype));
  out.global("torch.serialization", "_get_layout").word("torch.strided").op(Op::tuple1).op(Op::reduce).boolean(false);
  out.global(kMetadata, "_MEM_FORMAT_ENCODING").integer(0).op(Op::tuple1).op(Op::reduce).boolean(false);
  out.op(Op::tuple).op(Op::build);
  write_size(out, "size", tensor.info.shape);
  out.word("chunks").op(Op::empty_list);
  for (const Index::Chunk& chunk : tensor.chunks) {
    out.begin_object(kMetadata, "ChunkStorageMetadata");
    write_size(out, "offsets", chunk.box.offset);
    write_size(out, "sizes", chunk.box.size);
    out.end_object().op(Op::append);
  }
  out.end_object().op(Op::setitem);
}

void write_place(Writer& out, const std::string& key, const Dims* chunk_offset, const std::string& file,
                 uint64_t offset, uint64_t length) {
  out.begin_object(kMetadata, "MetadataIndex").word("fqn").word(key).word("index").op(Op::none);
  if (chunk_offset != nullptr) write_size(out, "offset", *chunk_offset);
  out.end_object()
      .begin_object("torch.distributed.checkpoint.filesystem", "_StorageInfo")
      .word("relative_path")
      .word(file);
  out.word("offset").integer(static_cast<int64_t>(offset)).word("length").integer(static_cast<int64_t>(length));
  out.end_object().op(Op::setitem);
}

}  // namespace

std::string write_index(const Index& index) {
  Writer out;
  out.begin_object(kMetadata, "Metadata").word("state_dict_metadata").op(Op::empty_dict);
  for (const Index::Tensor& tensor : index.tensors) write_tensor(out, tensor);
  for (const Index::Object& object : index.objects)
    out.word(object.key).instance(kMetadata, "BytesStorageMetadata").op(Op::setitem);
  out.word("planner_data").op(Op::none).word("storage_data").op(Op::empty_dict);
  for (const Index::Tensor& tensor : index.tensors) {
    for (const Index::Chunk& chunk : tensor.chunks) {
      write_place(out, tensor.info.name, &chunk.box.offset, index.files[chunk.file], chunk.offset, chunk.length);
    }
  }
  for (const Index::Object& object : index.objects) {
    write_place(out, object.key, nullptr, index.files[object.file], object.offset, object.length);
  }
  return out.end_object().finish();
}

void merge_index(Index& whole, Index part) {
  const auto first_file = static_cast<uint32_t>(whole.files.size());
  whole.files.insert(whole.files.end(), part.files.begin(), part.files.end());
  std::unordered_map<std::string_view, Index::Tensor*> known;
  for (Index::Tensor& tensor : whole.tensors) known[tensor.info.name] = &tensor;
  for (Index::Tensor& tensor : part.tensors) {
    const auto found = known.find(tensor.info.name);
    Index::Tensor& merged =
        found != known.end() ? *found->second : whole.tensors.emplace_back(Index::Tensor{tensor.info});
    for (const Index::Chunk& chunk : tensor.chunks) merged.chunks.emplace_back(chunk).file += first_file;
  }
  for (const Index::Object& object : part.objects) whole.objects.emplace_back(object).file += first_file;
}

}  // namespace mbridge::torch_dist
