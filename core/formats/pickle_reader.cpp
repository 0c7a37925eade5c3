#include <bit>
#include <cstring>
#include <unordered_map>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/formats/pickle.hpp"
#include "core/formats/pickle_opcodes.hpp"

namespace mbridge::pickle {
namespace {

constexpr size_t kMaxMarks = 1000;
constexpr uint64_t kMaxString = 256 << 20;

struct Instruction {
  Op op;
  uint64_t number = 0;
  std::string_view text;  // valid until the next instruction
};

// Splits a pickle into instructions, holding only a little of it in memory.
class Scanner {
 public:
  explicit Scanner(const Bytes& bytes) : bytes_(bytes) {}

  Instruction next() {
    const auto op = static_cast<Op>(number(1));
    switch (op) {
      case Op::proto:
      case Op::binint1:
      case Op::binget:
      case Op::binput: return {op, number(1)};
      case Op::binint2: return {op, number(2)};
      case Op::binint:
      case Op::long_binget:
      case Op::long_binput: return {op, number(4)};
      case Op::binfloat:
      case Op::frame: return {op, number(8)};
      case Op::short_binunicode:
      case Op::short_binstring:
      case Op::short_binbytes:
      case Op::long1: return {op, 0, take(number(1))};
      case Op::binunicode:
      case Op::binstring:
      case Op::binbytes:
      case Op::long4: return {op, 0, take(number(4))};
      case Op::binunicode8:
      case Op::binbytes8:
      case Op::bytearray8: return {op, 0, take(number(8))};
      case Op::global: return {op, 0, dotted_name()};
      default: return {op};
    }
  }

 private:
  std::string_view take(uint64_t count) {
    if (count > buffer_.size() - used_) {
      start_ += used_;
      used_ = 0;
      if (count > bytes_.size() - start_) fail("it ends too soon");
      if (count > kMaxString) fail("it holds a string past the limit of {}", format_bytes(kMaxString));
      buffer_ = bytes_.read_string(start_, std::min(std::max<uint64_t>(count, 64 << 10), bytes_.size() - start_));
    }
    used_ += count;
    return std::string_view(buffer_).substr(used_ - count, count);
  }

  uint64_t number(size_t size) {
    uint64_t value = 0;
    std::memcpy(&value, take(size).data(), size);
    return value;
  }

  std::string_view dotted_name() {
    name_.clear();
    for (int lines = 0; lines < 2 && name_.size() < 4096;) {
      const char c = take(1)[0];
      lines += c == '\n' ? 1 : 0;
      name_ += c == '\n' ? '.' : c;
    }
    name_.pop_back();
    return name_;
  }

  const Bytes& bytes_;
  std::string buffer_;
  std::string name_;
  uint64_t start_ = 0;
  size_t used_ = 0;
};

Value make(Kind kind, std::string_view text = {}, std::vector<Value> items = {}) {
  return Value(std::make_shared<Node>(kind, std::string(text), std::move(items)));
}

// One too wide for 64 bits, such as a random seed, stays as its bytes.
Value long_integer(std::string_view bytes) {
  if (bytes.size() > 8) return make(Kind::bytes, bytes);
  int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
  std::memcpy(&value, bytes.data(), bytes.size());
  return Value(value);
}

class Machine {
 public:
  Machine(const Bytes& bytes, const Condenser& condense, std::vector<std::weak_ptr<Node>>& shared)
      : bytes_(bytes), condense_(condense), shared_(shared) {}

  Value run() {
    find_fetched_slots();
    Scanner scanner(bytes_);
    for (Instruction each = scanner.next(); each.op != Op::stop; each = scanner.next()) {
      execute(each);
      if (stack_.size() + memo_.size() + held_ > kMaxLiveValues)
        fail("it holds more values than the limit of {}", kMaxLiveValues);
    }
    return pop();
  }

 private:
  // Python memoises everything. Keeping only what is fetched later lets condensed objects be freed.
  void find_fetched_slots() {
    Scanner scanner(bytes_);
    for (Instruction each = scanner.next(); each.op != Op::stop; each = scanner.next()) {
      if (each.op != Op::binget && each.op != Op::long_binget) continue;
      if (each.number >= bytes_.size()) fail("it refers to a value that it never stored");
      if (each.number >= fetched_.size()) fetched_.resize(each.number + 1);
      fetched_[each.number] = true;
    }
  }

  void execute(const Instruction& in) {
    switch (in.op) {
      case Op::proto:
      case Op::frame: return;
      case Op::none: return push(Value());
      case Op::newtrue:
      case Op::newfalse: return push(Value(in.op == Op::newtrue));
      case Op::binint1:
      case Op::binint2:
      case Op::binint: return push(Value(int64_t{static_cast<int32_t>(in.number)}));
      case Op::long1:
      case Op::long4: return push(long_integer(in.text));
      case Op::binfloat: return push(Value(std::bit_cast<double>(__builtin_bswap64(in.number))));
      case Op::short_binunicode:
      case Op::binunicode:
      case Op::binunicode8:
      case Op::short_binstring:
      case Op::binstring: return push(make(Kind::text, in.text));
      case Op::short_binbytes:
      case Op::binbytes:
      case Op::binbytes8:
      case Op::bytearray8: return push(make(Kind::bytes, in.text));
      case Op::empty_list:
      case Op::empty_set: return push(make(Kind::list));
      case Op::empty_dict: return push(make(Kind::dict));
      case Op::empty_tuple: return collect(Kind::tuple, 0);
      case Op::tuple1: return collect(Kind::tuple, 1);
      case Op::tuple2: return collect(Kind::tuple, 2);
      case Op::tuple3: return collect(Kind::tuple, 3);
      case Op::tuple:
      case Op::frozenset: return collect(Kind::tuple, count_to_mark());
      case Op::binpersid: return collect(Kind::persistent, 1);
      case Op::append: return extend(Kind::list, 1);
      case Op::appends:
      case Op::additems: return extend(Kind::list, count_to_mark());
      case Op::setitem: return extend(Kind::dict, 2);
      case Op::setitems: return extend(Kind::dict, count_to_mark());
      case Op::mark: return mark();
      case Op::pop: pop(); return;
      case Op::pop_mark: take(count_to_mark()); return;
      case Op::global: return push(make(Kind::global, in.text));
      case Op::stack_global: return stack_global();
      case Op::newobj_ex: pop(); [[fallthrough]];
      case Op::reduce:
      case Op::newobj: return instantiate();
      case Op::build: return build();
      case Op::memoize: return remember(stored_++);
      case Op::binput:
      case Op::long_binput: ++stored_; return remember(in.number);
      case Op::binget:
      case Op::long_binget: return fetch(in.number);
      default:
        fail("it has the opcode 0x{:02x}, which is not in binary pickles of protocols 2 to 5", static_cast<int>(in.op));
    }
  }

  void push(Value value) { stack_.push_back(std::move(value)); }

  Value& top() {
    if (stack_.empty()) fail("an instruction lacks its operand");
    return stack_.back();
  }

  Value pop() {
    Value value = std::move(top());
    stack_.pop_back();
    return value;
  }

  std::vector<Value> take(size_t count) {
    if (count > stack_.size()) fail("an instruction lacks its operands");
    std::vector<Value> values(std::make_move_iterator(stack_.end() - count), std::make_move_iterator(stack_.end()));
    stack_.resize(stack_.size() - count);
    return values;
  }

  void mark() {
    if (marks_.size() == kMaxMarks) fail("it is nested past the limit of {} levels", kMaxMarks);
    marks_.push_back(stack_.size());
  }

  size_t count_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) fail("an instruction lacks its mark");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void collect(Kind kind, size_t count) {
    push(make(kind, {}, take(count)));
    held_ += count;
  }

  // Items given to an instance of some container class are dropped: nothing that we read is kept in one.
  void extend(Kind kind, size_t count) {
    std::vector<Value> values = take(count);
    if (kind == Kind::dict && count % 2 != 0) fail("a key lacks its value");
    if (!top().is(kind)) return;
    for (Value& value : values) top().node()->items.push_back(std::move(value));
    held_ += count;
  }

  void stack_global() {
    const std::vector<Value> names = take(2);
    if (names[0].text().size() + names[1].text().size() > 4096) fail("a class has too long a name");
    push(make(Kind::global, names[0].text() + "." + names[1].text()));
  }

  void instantiate() {
    if (stack_.size() >= 2 && stack_[stack_.size() - 2].global_name() == "collections.OrderedDict") {
      take(2);
      return push(make(Kind::dict));
    }
    push(Value());
    collect(Kind::object, 3);
    condense_top();
  }

  void build() {
    Value state = pop();
    if (!top().is(Kind::object)) return;
    top().node()->items[2] = std::move(state);
    condense_top();
  }

  void condense_top() {
    std::optional<Value> small = condense_ ? condense_(top()) : std::nullopt;
    if (!small) return;
    const auto slot = memo_.find(top().node()->memo_slot);
    if (slot != memo_.end() && slot->second.node() == top().node()) slot->second = *small;
    release(std::exchange(top(), *small), 0);
  }

  // Takes a condensed object's parts off the count of live values.
  void release(const Value& value, int depth) {
    const auto* node = value.as<std::shared_ptr<Node>>();
    if (node == nullptr || node->use_count() != 1 || depth > 8) return;
    held_ -= std::min(held_, (*node)->items.size());
    for (const Value& item : (*node)->items) release(item, depth + 1);
  }

  void remember(uint64_t slot) {
    if (slot >= fetched_.size() || !fetched_[slot]) return;
    memo_[slot] = top();
    if (top().node() != nullptr) top().node()->memo_slot = static_cast<int64_t>(slot);
  }

  void fetch(uint64_t slot) {
    const auto found = memo_.find(slot);
    if (found == memo_.end()) fail("it refers to a value that it never stored");
    push(found->second);
    Node* node = top().node();
    if (node != nullptr && !std::exchange(node->shared, true)) shared_.emplace_back(*top().as<std::shared_ptr<Node>>());
  }

  const Bytes& bytes_;
  const Condenser& condense_;
  std::vector<std::weak_ptr<Node>>& shared_;
  std::vector<Value> stack_;
  std::vector<size_t> marks_;
  std::vector<bool> fetched_;
  std::unordered_map<uint64_t, Value> memo_;
  uint64_t stored_ = 0;
  size_t held_ = 0;  // values inside containers
};

void break_cycles(const std::vector<std::weak_ptr<Node>>& shared) {
  for (const auto& weak : shared) {
    if (const auto node = weak.lock()) node->items.clear();
  }
}

}  // namespace

Document::Document(const Bytes& bytes, const Condenser& condense) {
  try {
    if (bytes.size() > kMaxBytes) fail("it is past the limit of {}", format_bytes(kMaxBytes));
    root_ = Machine(bytes, condense, shared_).run();
  } catch (const SystemError&) {
    throw;
  } catch (const Error& error) {
    break_cycles(shared_);
    fail("{} holds a pickle that cannot be read: {}", bytes.name(), error.what());
  }
}

Document::~Document() { break_cycles(shared_); }

}  // namespace mbridge::pickle
