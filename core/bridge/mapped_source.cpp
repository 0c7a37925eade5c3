#include "core/bridge/mapped_source.hpp"

#include "core/bridge/piece_parts.hpp"

namespace mbridge {
namespace {

// A source reads boxes, so elements that lie `steps` apart are picked out of the box that holds them.
void read_stepped(const Source& source, size_t tensor, const Box& picked, const Dims& steps, const Strided& out) {
  const DType dtype = source.tensor(tensor).dtype;
  const int64_t spread = std::min(element_count(steps), Scratch::kBytes / size_of(dtype));
  const Scratch scratch;
  for_each_tile(Box::whole(picked.size), Scratch::kBytes / size_of(dtype) / spread, [&](const Box& tile) {
    Box holder = picked;
    for (int axis = 0; axis < steps.rank(); ++axis) {
      holder.offset[axis] += tile.offset[axis] * steps[axis];
      holder.size[axis] = (tile.size[axis] - 1) * steps[axis] + 1;
    }
    Strided staged = Strided::dense(scratch.data(), dtype, holder.size);
    source.read(tensor, holder, staged);
    for (int axis = 0; axis < steps.rank(); ++axis) staged.strides[axis] *= steps[axis];
    copy_box(tile.size, staged, out.from(tile.offset));
  });
}

}  // namespace

MappedSource::MappedSource(std::shared_ptr<const Source> inner, std::shared_ptr<const Mapping> mapping, int to)
    : inner_(std::move(inner)), mapping_(std::move(mapping)), to_(to) {
  for (const TensorInfo& tensor : mapping_->tensors[1 - to_])
    inner_tensors_.push_back(inner_->find(tensor.name).value_or(UINT32_MAX));
  const std::deque<Piece>& pieces = mapping_->pieces;
  const std::vector<TensorInfo>& outputs = mapping_->tensors[to_];
  std::vector<std::vector<uint32_t>> ids(outputs.size());
  pieces_.reserve(outputs.size());
  for (size_t id = 0; id < pieces.size(); ++id) ids[pieces[id].views[to_].tensor].push_back(id);
  for (size_t i = 0; i < outputs.size(); ++i) {
    // A tensor with no pieces is empty, or a copy, and takes after its neighbour.
    DType dtype = i > 0 ? tensor(i - 1).dtype : DType::bf16;
    for (const uint32_t id : ids[i]) {
      const DType part = inner_->tensors().at(inner_tensors_[pieces[id].views[1 - to_].tensor]).dtype;
      dtype = id == ids[i].front() || part == dtype ? part : DType::f32;
    }
    add_tensor({outputs[i].name, outputs[i].shape, dtype});
    pieces_.emplace_back(std::move(ids[i]), [&](uint32_t id) { return pieces[id].views[to_].bounds(pieces[id].size); });
  }
}

void MappedSource::make_copy(size_t tensor, size_t original) {
  pieces_[tensor] = pieces_[original];
  set_dtype(tensor, this->tensor(original).dtype);
}

std::string MappedSource::origin(size_t tensor) const {
  const std::span<const uint32_t> ids = pieces_[tensor].ids();
  return ids.empty() ? "the checkpoint"
                     : inner_->origin(inner_tensors_[mapping_->pieces[ids[0]].views[1 - to_].tensor]);
}

void MappedSource::read(size_t tensor, const Box& box, const Strided& out) const {
  pieces_[tensor].for_each_near(box, [&](uint32_t id) {
    const Piece& piece = mapping_->pieces[id];
    if (overlaps(piece.views[to_].bounds(piece.size), box)) read_piece(piece, box, out);
  });
}

void MappedSource::read_piece(const Piece& piece, const Box& box, const Strided& out) const {
  const Box part = part_within(piece.views[to_], piece.size, box);
  if (std::any_of(part.size.begin(), part.size.end(), [](int64_t size) { return size <= 0; })) return;
  const View here = advanced(piece.views[to_], part.offset);
  const View there = advanced(piece.views[1 - to_], part.offset);

  // The same elements of `out`, along the axes of the inner tensor.
  const int rank = there.origin.rank();
  Strided target{out.from(difference(here.origin, box.offset)).data, out.dtype, Dims::filled(rank, 0)};
  Box wanted{there.origin, Dims::filled(rank, 1)};
  Dims steps = Dims::filled(rank, 1);
  for (int k = 0; k < part.size.rank(); ++k) {
    target.strides[there.axis[k]] = out.strides[here.axis[k]] * here.step[k];
    wanted.size[there.axis[k]] = part.size[k];
    steps[there.axis[k]] = part.size[k] > 1 ? there.step[k] : 1;
  }
  const size_t tensor = inner_tensors_[there.tensor];
  if (element_count(steps) == 1) return inner_->read(tensor, wanted, target);
  read_stepped(*inner_, tensor, wanted, steps, target);
}

}  // namespace mbridge
