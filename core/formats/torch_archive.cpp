#include "core/formats/torch_archive.hpp"

#include "core/formats/pickle_writer.hpp"

namespace mbridge {
namespace {

using pickle::Op;
using pickle::Value;

// A parameter, or a tensor with attributes of its own, wraps the call that rebuilds the plain tensor.
struct Rebuild {
  std::string_view function;
  const Value* arguments = nullptr;
};

Rebuild unwrap(const Value& value) {
  if (!value.is(pickle::Kind::object)) return {};
  Rebuild call{value.global_name(), &value.arguments()};
  if (call.function == "torch._tensor._rebuild_from_type_v2")
    call = {call.arguments->at(0).global_name(), &call.arguments->at(2)};
  if (call.function.starts_with("torch._utils._rebuild_parameter")) {
    call = {call.arguments->at(0).global_name(), &call.arguments->at(0).arguments()};
  }
  return call;
}

DType dtype_of(const Rebuild& call, const Value& storage_class) {
  const bool untyped = call.function.ends_with("v3");
  const std::string_view name = (untyped ? call.arguments->at(6) : storage_class).global_name();
  const auto dtype =
      find_dtype(untyped ? &DTypeInfo::torch_name : &DTypeInfo::torch_storage, name.substr(name.rfind('.') + 1));
  if (!dtype) fail("its type {} is not supported", name);
  return *dtype;
}

zip::Writer archive_of(std::string_view pickled) {
  zip::Writer archive;
  archive.add("data.pkl", pickled);
  archive.add("byteorder", "little");
  archive.add("version", "3\n");
  return archive;
}

}  // namespace

Dims to_dims(const Value& sequence) {
  Dims dims;
  for (const Value& item : sequence.items()) dims.push_back(item.integer());
  return dims;
}

TorchArchive::TorchArchive(const Bytes& bytes)
    : bytes_(bytes), zip_(bytes), document_(MemoryBytes(zip_.read("data.pkl", kMaxTextFile), bytes.name())) {
  if (zip_.contains("byteorder") && zip_.read("byteorder", 16) != "little") {
    fail("{} was saved on a big-endian machine, which is not supported", bytes.name());
  }
}

bool TorchArchive::is_tensor(const Value& value) {
  const std::string_view function = unwrap(value).function;
  return function == "torch._utils._rebuild_tensor_v2" || function == "torch._utils._rebuild_tensor_v3";
}

TorchArchive::Tensor TorchArchive::tensor(const Value& value) const {
  Tensor tensor{};
  std::string key;
  int64_t first = 0;
  int64_t end = 0;
  try {
    if (!is_tensor(value)) fail("it is not a dense tensor");
    const Rebuild call = unwrap(value);
    const Value& storage = call.arguments->at(0).at(0);
    key = storage.at(2).text();
    tensor = {
        dtype_of(call, storage.at(1)), to_dims(call.arguments->at(2)), {.strides = to_dims(call.arguments->at(3))}};
    first = call.arguments->at(1).integer();
    if (tensor.array.strides.rank() != tensor.shape.rank()) fail("its strides do not fit its shape");
    const bool empty = element_count(tensor.shape) == 0;
    end = element_count({first}) + (empty ? 0 : 1);
    for (int axis = 0; axis < tensor.shape.rank() && !empty; ++axis) {
      // A stride of zero would let a few bytes stand for a tensor of any size.
      if (tensor.shape[axis] > 1 && tensor.array.strides[axis] == 0) fail("it repeats its elements");
      end += element_count({tensor.shape[axis] - 1, tensor.array.strides[axis]});
    }
  } catch (const Error& error) {
    fail("{} holds a tensor that cannot be read: {}", bytes_.name(), error.what());
  }
  const zip::Entry entry = zip_.find("data/" + key);
  const uint64_t element = size_of(tensor.dtype);
  if (end * element > entry.size) fail("{} is damaged: a tensor reaches past the end of its storage", bytes_.name());
  tensor.array.offset = entry.offset + first * element;
  tensor.array.checked_offset = entry.offset;
  tensor.array.checked_size = entry.crc != 0 ? entry.size : 0;
  tensor.array.crc = entry.crc;
  return tensor;
}

zip::Writer tensor_archive(DType dtype, const Dims& shape, bool in_list) {
  if (info(dtype).torch_storage.empty()) fail("{} cannot be written to a Megatron checkpoint", name_of(dtype));
  const int64_t elements = element_count(shape);
  pickle::Writer out;
  if (in_list) out.op(Op::empty_list);
  out.global("torch._utils", "_rebuild_tensor_v2").op(Op::mark);
  out.op(Op::mark).text("storage").global("torch", info(dtype).torch_storage).text("0").text("cpu").integer(elements);
  out.op(Op::tuple).op(Op::binpersid).integer(0).tuple_of(shape).tuple_of(dense_strides(shape)).boolean(false);
  out.global("collections", "OrderedDict").op(Op::empty_tuple).op(Op::reduce).op(Op::tuple).op(Op::reduce);
  if (in_list) out.op(Op::append);
  zip::Writer archive = archive_of(out.finish());
  archive.add_streamed("data/0", elements * size_of(dtype));
  return archive;
}

std::string plain_archive(std::string_view pickled) {
  const zip::Writer archive = archive_of(pickled);
  return archive.head() + archive.tail();
}

}  // namespace mbridge
