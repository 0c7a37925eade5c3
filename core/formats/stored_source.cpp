#include "core/formats/stored_source.hpp"

namespace mbridge {
namespace {

// How many elements lie from a box's first to its last.
int64_t footprint(const Dims& size, const Dims& strides) {
  return dot(difference(size, Dims::filled(size.rank(), 1)), strides) + 1;
}

}  // namespace

void StoredSource::add_stored(TensorInfo info, std::span<const Chunk> chunks, const std::string& origin) {
  if (const auto other = find(info.name)) {
    fail("{} is stored twice: in {} and in {}. Are files of two checkpoints mixed?", info.name, this->origin(*other),
         origin);
  }
  const int64_t elements = element_count(info.shape);
  int64_t covered = 0;
  std::vector<uint32_t> ids;
  for (const Chunk& chunk : chunks) {
    if (!lies_within(chunk.box, info.shape))
      fail("{} gives {} a chunk outside its shape {}", origin, info.name, to_string(info.shape));
    const uint64_t file_size = files_.size(chunk.file);
    if (chunk.offset > file_size || chunk.length > file_size - chunk.offset) {
      fail("{} is truncated: it ends at byte {}, but part of {} should fill {} bytes from byte {}. Copy it again.",
           files_.path(chunk.file).string(), file_size, info.name, chunk.length, chunk.offset);
    }
    covered = std::min(covered + element_count(chunk.box.size), elements + 1);
    ids.push_back(chunks_.size());
    chunks_.push_back(
        {dims_.number_of(chunk.box.offset), dims_.number_of(chunk.box.size), chunk.file, chunk.offset, chunk.length});
  }
  if (covered < elements) {
    fail("{} stores only {} of the {} elements of {}. The checkpoint is incomplete.", origin, covered, elements,
         info.name);
  }
  BoxIndex index(std::move(ids), [&](uint32_t id) { return chunk_at(id).box; });
  for (const uint32_t id : index.ids()) {
    index.for_each_near(chunk_at(id).box, [&](uint32_t other) {
      if (other != id && overlaps(chunk_at(id).box, chunk_at(other).box))
        fail("{} stores parts of {} twice", origin, info.name);
    });
  }
  add_tensor(std::move(info));
  indexes_.push_back(std::move(index));
}

StoredSource::Chunk StoredSource::chunk_at(uint32_t id) const {
  const Packed& packed = chunks_[id];
  return {{dims_[packed.box_offset], dims_[packed.box_size]}, packed.file, packed.offset, packed.length};
}

std::string StoredSource::origin(size_t tensor) const {
  const std::span<const uint32_t> ids = indexes_[tensor].ids();
  if (ids.empty()) return "the checkpoint";
  const Path& file = files_.path(chunks_[ids[0]].file);
  return (ids.size() == 1 ? file : file.parent_path()).string();
}

std::vector<Box> StoredSource::chunks_of(size_t tensor) const {
  std::vector<Box> boxes;
  for (const uint32_t id : indexes_[tensor].ids()) boxes.push_back(chunk_at(id).box);
  return boxes;
}

void StoredSource::read(size_t tensor, const Box& box, const Strided& out) const {
  indexes_[tensor].for_each_near(box, [&](uint32_t id) {
    const Chunk chunk = chunk_at(id);
    if (!overlaps(chunk.box, box)) return;
    const Box part = intersection(chunk.box, box);
    read_chunk(tensor, chunk, {difference(part.offset, chunk.box.offset), part.size},
               out.from(difference(part.offset, box.offset)));
  });
}

void StoredSource::read_chunk(size_t tensor, const Chunk& chunk, const Box& box, const Strided& out) const {
  const std::shared_ptr<const InputFile> file = files_.open(chunk.file);
  const StoredArray array = locate(tensor, chunk, *file);
  const std::shared_ptr<Check> check = check_for(tensor, chunk.file, array);
  const DType dtype = this->tensor(tensor).dtype;
  const int64_t element = size_of(dtype);
  const uint64_t start = array.offset + dot(box.offset, array.strides) * element;
  const auto read_run = [&](int64_t first, int64_t count, std::byte* to) {
    const std::span bytes(to, count * element);
    file->read(start + first * element, bytes);
    if (check) absorb(chunk.file, *check, start + first * element, bytes);
  };

  const CopyAxes axes = simplify(box.size, array.strides, out.strides);
  const Strided target{out.data, out.dtype, axes.minor};
  if (axes.size.rank() == 1 && axes.major[0] == 1 && axes.minor[0] == 1 && dtype == out.dtype) {
    // In parts that are still in cache when they are checksummed.
    const int64_t part = check ? Scratch::kBytes / element : axes.size[0];
    for (int64_t done = 0; done < axes.size[0]; done += part) {
      read_run(done, std::min(part, axes.size[0] - done), out.data + done * element);
    }
    return;
  }

  const Scratch scratch;
  for_each_tile(Box::whole(axes.size), Scratch::kBytes / element, [&](const Box& tile) {
    const int64_t first = dot(tile.offset, axes.major);
    const int64_t span = footprint(tile.size, axes.major);
    Strided staged{scratch.data(), dtype, axes.major};
    if (span * element <= Scratch::kBytes) {
      read_run(first, span, scratch.data());
    } else {
      // One pass over the chunk checks it faster than these scattered reads could, and brings it into the cache.
      if (check) absorb_rest(chunk.file, *check);
      staged.strides = dense_strides(tile.size);
      const bool has_runs = axes.major.back() == 1;
      const int64_t run = has_runs ? tile.size.back() : 1;
      for_each_position(tile.size, tile.size.rank() - (has_runs ? 1 : 0), [&](const Dims& position) {
        file->read(start + (first + dot(position, axes.major)) * element,
                   std::span(staged.from(position).data, run * element));
      });
    }
    copy_box(tile.size, staged, target.from(tile.offset));
  });
}

std::shared_ptr<StoredSource::Check> StoredSource::check_for(size_t tensor, uint32_t file,
                                                             const StoredArray& array) const {
  if (array.checked_size == 0) return nullptr;
  const CheckKey key(file, array.checked_offset);
  const std::lock_guard lock(checks_mutex_);
  if (passed_checks_.contains(key)) return nullptr;
  std::shared_ptr<Check>& check = open_checks_[key];
  if (!check) check.reset(new Check{tensor, array, PiecewiseCrc(array.checked_size)});
  return check;
}

void StoredSource::absorb(uint32_t file, Check& check, uint64_t offset, std::span<const std::byte> bytes) const {
  const std::lock_guard lock(check.mutex);
  check.crc.add(offset - check.array.checked_offset, bytes);
  if (check.crc.missing().empty()) conclude(file, check);
}

void StoredSource::absorb_rest(uint32_t file, Check& check) const {
  const std::lock_guard lock(check.mutex);
  const Scratch scratch;
  while (!check.crc.missing().empty()) {
    const auto [begin, end] = check.crc.missing().front();
    const std::span bytes(scratch.data(), std::min<uint64_t>(end - begin, Scratch::kBytes));
    files_.open(file)->read(check.array.checked_offset + begin, bytes);
    check.crc.add(begin, bytes);
  }
  conclude(file, check);
}

void StoredSource::conclude(uint32_t file, const Check& check) const {
  if (check.crc.value() != check.array.crc) {
    fail(
        "{} is damaged: part of {}, at byte {}, has CRC-32 {:08x} where {:08x} was saved. Copy the file again, or use "
        "another iteration.",
        files_.path(file).string(), tensor(check.tensor).name, check.array.checked_offset, check.crc.value(),
        check.array.crc);
  }
  const CheckKey key(file, check.array.checked_offset);
  const std::lock_guard lock(checks_mutex_);
  passed_checks_.insert(key);
  open_checks_.erase(key);
}

void StoredSource::confirm_reads() const {
  std::unique_lock lock(checks_mutex_);
  const auto unfinished = open_checks_;
  lock.unlock();
  for (const auto& [key, check] : unfinished) absorb_rest(key.first, *check);
  files_.require_unchanged();
}

}  // namespace mbridge
